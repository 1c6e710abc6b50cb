blocks: [2]
final: true
width: 64
start: 300
generator_weight: 0.05
critic_weight: 0.01
r1: {weight: 100.0, sigma: 0.1}
r2: null
crop: false
heads_only: false
