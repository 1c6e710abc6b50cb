# Raw clips, in the size and length buckets that Helios's own encoder uses.
defaults:
  - folder
  - _self_

size: [[768, 320], [768, 384], [640, 384], [768, 512], [576, 448], [512, 512], [448, 576], [512, 768], [384, 640],
  [384, 768], [320, 768]]
lengths: [21, 41, 61, 81, 101, 121, 141, 161, 181, 193, 221, 241, 261, 281, 301, 321, 341, 361, 381, 401, 421, 441, 461,
  481, 501]
batch_size: 1
validation_batch_size: 1
