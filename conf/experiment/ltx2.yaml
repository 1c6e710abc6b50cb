# @package _global_
# Fine-tune LTX-2's video with LoRA on your own clips, from text and from a picture. Its sound layers stay as they are.
defaults: [wan, _self_]

name: ltx2
weights: Lightricks/LTX-2
lora: {rank: 32}
