_target_: lightning_video.options.TokenText
weights: ${from_weights:text.weights,starter:text}
unit: ${from_weights:text.unit,s}
generic: ${from_weights:text.generic,video}
specials: ${from_weights:text.specials,null}
