defaults:
  - _command
  - _self_

run: null         # a run directory, <run>@best, or starter:<name>
videos: null      # instead, a folder of videos, a manifest or one video
reference: null   # real videos to compare with; for a run, its held-out clips by default
backbone: null    # a folder or Hub id such as facebook/dinov2-small, for the distances between features
judge: null       # a CLIP-class folder or Hub id, or a perceiver run, export or starter, for the similarity to captions
frames: null      # a run generates so many, and of videos no more are read
size: null        # larger videos are scored at this short side; 256 by default
output_dir: null  # <run>/eval; for a starter or videos, evaluations/<name>
trust: false      # let a run's config name code from outside this package

# For videos.
chunk: null       # frames in a chunk, to score the seams

# For a run.
prompts: null     # a text file with one on each line; by default the first 12 held-out captions
seeds: null       # videos for each prompt; 2 by default
seed: null        # of the first video, counting up; 0 by default
held_out: null    # false scores only the videos of prompts, and needs neither the run's data nor its teacher
ema: null         # false takes the last trained weights; by default their moving average, if the run keeps one
