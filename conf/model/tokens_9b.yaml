_target_: lightning_video.options.TokenTransformer
layers: 48
width: 3072
heads: 48
text_length: 64
position_offset: 512
grid: [20, 20]
vocabulary: 150010
