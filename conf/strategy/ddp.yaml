_target_: lightning_video.engine.DDP
sequence: 1    # ranks that split each sample's tokens between them
timeout: 1800  # seconds that a rank waits for the others
