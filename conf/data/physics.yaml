_target_: lightning_video.data.SimulatedPhysics
tasks: [uniform]      # any of uniform, parabola, collision, bouncing, looming, billiards
size: 32
mirror: 0.5           # the share of training clips
recolour: 0.0         # the share of training clips whose balls get random colours
validation_clips: 64  # for each task, in distribution and again out of it
batch_size: 2
validation_batch_size: 8
workers: 0
