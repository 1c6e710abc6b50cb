_target_: lightning_video.options.Wan
num_layers: 4
# Many narrow heads, since only the first rotary frequency of each turns much between the 4x4 tokens of a frame.
num_attention_heads: 8
attention_head_dim: 16
ffn_dim: 256
in_channels: 8
out_channels: 8
text_dim: 32
freq_dim: 64
expand_timesteps: false
boundary_ratio: null
