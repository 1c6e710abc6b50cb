_target_: lightning_video.options.Codec
weights: starter:autoencoder
