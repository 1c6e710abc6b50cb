"""Report on footage and encode it: `python -m lightning_video.prepare data=folder data.path=<folder>`."""

import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_video.cli.command import main


def task(config: DictConfig) -> None:
    from lightning_video.cli.experiment import prepare_experiment

    job = HydraConfig.get()
    prepare_experiment(config, job.overrides.task, has_model=job.job.config_name != "prepare")


if __name__ == "__main__":
    # With an experiment, the config is the very one that `run` composes.
    main("config" if any(argument.startswith("+experiment=") for argument in sys.argv) else "prepare", task)
