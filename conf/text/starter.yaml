_target_: lightning_video.options.TextEncoder
weights: starter:text
length: 16
negative: ""
