# The consistency methods that leave the network as it is, and so take history and pictures too.
defaults:
  - _consistency
  - sampler: step_list
  - _self_

history: ${from_weights:model.has_history,false}
dropout: ${if_set:${from_weights:model.has_history,null},{t2v:0.5}}  # starting from text alone is the hard part
image_encoder: ${from_weights:image_encoder,null}
text_only: null
