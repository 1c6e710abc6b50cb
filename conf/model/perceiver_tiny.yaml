_target_: lightning_video.options.Perceiver
layers: 4
width: 64
heads: 4
mlp: 192
layer_scale: 0.5
size: 32
patch: 8
frames: 3
temporal_std: 1.0
window: 12
position_scale: 1.5708  # a quarter turn for each patch, so that the fastest wave wraps round as the scenes do
text_positions: 64
# Each of these is one token. Any other text is spelt out in bytes.
words: [a, red, green, blue, yellow, purple, white, ball, ring, cross, moves, stays, left, right, up, down, still,
        small, large, what, which, colour, shape, way, is, it, does, move, the, an, and, of, in, "on", with, at, to]
experts: null
