_target_: lightning_video.engine.DeepSpeed
stage: 2       # of ZeRO: 1, 2 or 3
offload: false  # optimizer states on the CPU
sequence: 1    # ranks that split each sample's tokens between them
timeout: 1800  # seconds that a rank waits for the others
