# The published levels of rCM: the angles atan(80), 1.5, 1.4 and 1.0.
_target_: lightning_video.options.StepListSampler
timesteps: [987.654321, 933.781061, 852.895395, 608.979049]
shift: null
