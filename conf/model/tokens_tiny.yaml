_target_: lightning_video.options.TokenTransformer
layers: 3
width: 96
heads: 4
text_length: 32
position_offset: 32
grid: null
vocabulary: null
