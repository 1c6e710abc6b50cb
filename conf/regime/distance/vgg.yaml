_target_: lightning_video.options.VggPyramid
weights: timm/vgg19.tv_in1k  # a Hub id, or a .safetensors or .pth file
levels: 4                    # the coarsest needs 16 px
