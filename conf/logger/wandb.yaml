_target_: lightning_video.engine.WandbLogger
project: lightning_video
entity: null
name: null
group: null     # the jobs of a sweep are one group by default
offline: false  # true also when there is no login
