defaults:
  - _command
  - _self_

run: ???        # a run directory of the perceiver regime, or starter:perceiver
path: ???       # a folder of clips, a manifest or one clip
output: null    # a new .jsonl manifest of all clips; by default each caption goes into <clip>.json beside its clip
beam: null      # 1 is greedy; by default the run's own
dry_run: false  # print the captions, and write nothing
ema: null       # false takes the last trained weights; by default their moving average, if the run keeps one
trust: false    # let the run's config name code from outside this package
