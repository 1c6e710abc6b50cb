_target_: lightning_video.options.Codec
weights: ${from_weights:codec.weights,starter:tokens_tokenizer}
