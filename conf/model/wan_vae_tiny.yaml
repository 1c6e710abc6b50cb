_target_: lightning_video.options.WanVae
base_dim: 16
z_dim: 8
dim_mult: [1, 1, 1]
num_res_blocks: 1
is_residual: true
patch_size: 2
