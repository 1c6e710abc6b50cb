# diffusers' UNet2DConditionModel. Its taps 1 and 3 have the shapes of moebius_tiny's 1 and 2.
_target_: lightning_video.options.StockUNet
latent_channels: 8
num_embeddings: 4
unet:  # its own arguments; add others with +model.unet.<name>=
  block_out_channels: [32, 64]
  down_block_types: [DownBlock2D, CrossAttnDownBlock2D]
  up_block_types: [CrossAttnUpBlock2D, UpBlock2D]
  layers_per_block: 1
  attention_head_dim: 4
  norm_num_groups: 4
  cross_attention_dim: 16
