defaults:
  - _command
  - _self_

run: ???      # a run directory or starter:<name>; or a base model or an export
prompt: null
prompts: null # a text file: one video for each line, in the folder `output`
script: null  # a text file: one video, whose prompt moves to the next line as the chunks go
hold: null    # chunks for each line of the script; 1 by default
input: null   # a picture, clip or frame folder to start from; for an autoencoder, to reconstruct
last: null    # a picture to end on, for Wan's FLF2V and 2.2 I2V
mask: null    # for removal: a picture, frame folder or video in which the object is white
frames: null  # four chunks
seed: 0
shard: null   # for ldr: with row, the clip of a PhyWorld file
row: null
view: null    # for ldr: comparison gives truth | error | prediction
keypoints: null  # for ldr: true draws them
resolution: null  # for ldr: the side at which the network runs; by default as trained
size: null    # [height,width], or a square's side; by default as trained
output: null  # a video file, a picture for frames=1, or a folder for PNG frames; generated.mp4 by default
device: null  # such as cpu or cuda:1; by default a GPU if there is one
codec:
  weights: null # the VAE, for a base model that has none beside it
text:
  weights: null # and its text encoder
  dtype: null   # of the text encoder: float32 or bfloat16; by default the run's
  device: null  # of the text encoder; by default the run's
ema: null     # false takes the last trained weights; by default their moving average, if the run keeps one
trust: false  # let the run's config name code from outside this package

# How a prompt is sampled; see docs/wan.md. What is null takes the model's own value.
steps: null          # denoising steps; also for removal
guidance: null       # 1 is none; also for removal
shift: null          # of the noise levels
negative: null       # the prompt that guidance steers away from
prefix: null         # in place of the run's text.prefix; '' leaves out the trigger word
loras: null          # LoRA files to sample through, such as [style.safetensors:0.8,fast.safetensors]
lora_strength: null  # the factor on the run's LoRA, or without one on loras; a list gives a grid
checkpoints: null    # the run's steps, such as [250,500] or all, or LoRA files; several give a grid

# For removal; see docs/removal.md. What is null takes the run's own value.
invert: null      # true if the hole is black, or erased
labels: null      # the palette indices or grey levels that make the hole
paste: null       # feather, blur or none
dilation: null    # pixels by which the edit region exceeds the mask
closing: null     # fill gaps in the mask that are narrower than this
compensate: null  # shift the fill's colour to that of its surroundings
strength: null    # 1; below that, sampling starts from the source with its object

# For the token regimes, besides guidance; see docs/tokens.md. What is null takes the run's own value.
rounds: null       # of interpolation; each doubles the frame rate
duration: null     # the seconds that one set of key frames spans
top_k: null        # 1 is greedy
temperature: null
clusters: null     # draw from so many clusters of codes
