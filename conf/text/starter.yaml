_target_: lightning_video.options.TextEncoder
weights: ${from_weights:text.weights,starter:text}
length: ${from_weights:text.length,16}
negative: ${from_weights:text.negative,''}
dropped: ${from_weights:text.dropped,''}
prefix: ${from_weights:text.prefix,''}
dtype: null   # bfloat16 on a GPU
device: null  # that of the transformer
