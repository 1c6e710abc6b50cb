# @package _global_
# Distil any Wan model to four steps from prompts, or captioned pictures, for one GPU. All three roles share one base.
# conf/published/helios.yaml gives the batch size, precision and intervals.
defaults: [dmd, /published: helios, override /data: prompts, override /regime/sampler: step_list, _self_]

name: wan_dmd
steps: 5000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
teacher: ${from_weights:teacher.weights,${weights}}  # a distilled run keeps its own teacher
lora: {rank: 64, targets: [blocks]}
trainer: {limit_val_batches: 4}  # the teacher samples from each held-out prompt
data:
  size: ${from_weights:model.one_size,[480,832]}
  fps: ${from_weights:model.fps,16}
regime:
  history: false
  student: {optim: {lr: 1e-5, decay: null}, ema: {decay: 0.99, start: 200}, recompute: true, frozen_dtype: bfloat16, offload: '${offloads:}'}
  critic: {optim: {lr: 2e-6}, recompute: true, frozen_dtype: bfloat16, offload: '${offloads:}'}
  teacher: {frozen_dtype: bfloat16, offload: '${offloads:}'}
  teacher_sampler:
    steps: ${from_weights:model.steps,30}
    guidance: ${from_weights:model.guidance,5.0}
    guidance_low: ${from_weights:model.guidance_low,null}
    solver: ${from_weights:scheduler.solver,unipc}
    shift: ${from_weights:scheduler.shift,3.0}
    solver_settings: ${from_weights:scheduler.solver_settings,null}
  teacher_guidance: 3.0
  dropout: null
  corruption: null
  saturation: null
  gan: null
