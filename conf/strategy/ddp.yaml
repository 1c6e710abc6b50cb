_target_: lightning_video.engine.DDP
timeout: 1800  # seconds that a rank waits for the others
