# @package _global_
# Let Optuna choose the learning rate and the latent weight of +experiment=ldr_uniform.
defaults:
  - override /hydra/sweeper: optuna

objective: val/id_pos_centred

hydra:
  sweeper:
    direction: minimize
    n_trials: 8
    n_jobs: 1
    storage: null          # in memory
    max_failure_rate: 1.0  # a failed trial is listed, and the search goes on
    sampler: {seed: 0, n_startup_trials: 4}
    params:
      regime.predictor.optim.lr: tag(log, interval(1e-4, 1e-2))
      regime.latent_weight: choice(0.1, 0.5, 2.0)
