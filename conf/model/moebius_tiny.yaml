_target_: lightning_video.options.Moebius
latent_channels: 8
sample_size: 8
block_out_channels: [32, 64]
layers_per_block: 1
num_attention_heads: 4
norm_num_groups: 4
local_size: 5
cross_attention_dim: 16
embedding_dim: 16
num_embeddings: 4
open_ends: true
