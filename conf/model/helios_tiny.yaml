_target_: lightning_video.options.Helios
num_layers: 4
num_attention_heads: 4
attention_head_dim: 32
ffn_dim: 256
in_channels: 8
text_dim: 32
freq_dim: 64
rope_dim: [8, 12, 12]
# Below 1, so that every rotary frequency turns by a radian or more between the 4x4 tokens of a frame.
rope_theta: 0.5
