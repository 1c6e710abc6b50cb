_target_: lightning_video.options.PixelPyramid
levels: 4
