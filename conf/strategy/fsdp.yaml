_target_: lightning_video.engine.FSDP
hybrid: false  # shard within each node, replicate across nodes
sequence: 1    # ranks that split each sample's tokens between them
timeout: 1800  # seconds that a rank waits for the others
