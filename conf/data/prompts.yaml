_target_: lightning_video.data.Prompts
path: ???  # a text file with a prompt on each line, or a folder of Helios's encoded prompts or ODE pairs
size: [64, 64]
fps: null  # that which the weights were trained at, or else 16
validation_prompts: 4
batch_size: 8
validation_batch_size: 4
workers: 0
cache: null
