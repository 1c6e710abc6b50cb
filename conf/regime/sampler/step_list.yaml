_target_: lightning_video.options.StepListSampler
timesteps: [1000, 750, 500, 250]
shift: 5.0
