_target_: lightning_video.options.VqVae
block_out_channels: [8, 8, 16, 32]
layers_per_block: 1
latent_channels: 4
num_vq_embeddings: 64
norm_num_groups: 2
mid_block_add_attention: false
