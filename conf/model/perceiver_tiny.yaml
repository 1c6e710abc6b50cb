_target_: lightning_video.options.Perceiver
layers: 3
width: 96
heads: 4
mlp: 256
layer_scale: 0.5
size: 32
patch: 16
frames: 3
temporal_std: 1.0
window: 12
position_scale: 100.0  # or the four patches of a frame would get nearly the same position
text_positions: 64
# Each of these is one token. Any other text is spelt out in bytes.
words: [a, red, green, blue, yellow, purple, white, ball, ring, cross, moves, stays, left, right, up, down, still,
        b, c, d, e, f, g, h, i, j, k, l, m, "n", o, p, q,
        small, large, what, which, colour, shape, way, is, it, does, move, the, an, and, of, in, "on", with, at, to]
experts: null
