_target_: lightning_video.options.ResNetPyramid
weights: microsoft/resnet-50  # a Hub id or a folder
levels: 4
