_target_: lightning_video.options.Moebius
latent_channels: 4
sample_size: 64
block_out_channels: [320, 640, 1280]
layers_per_block: 2
num_attention_heads: 8
norm_num_groups: 32
local_size: 15
cross_attention_dim: 768
embedding_dim: 3072
num_embeddings: 20
open_ends: false
