_target_: lightning_video.engine.WandbLogger
project: lightning_video
entity: null
name: null
offline: false  # true also when there is no login
