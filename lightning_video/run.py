"""Train: `python -m lightning_video.run +experiment=dmd`."""

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lightning_video.cli.command import main


def task(config: DictConfig) -> None:
    from lightning_video.cli.experiment import run_experiment

    job = HydraConfig.get()
    run_experiment(config, job.overrides.task, job.runtime.output_dir if job.mode == RunMode.MULTIRUN else None)


if __name__ == "__main__":
    main("config", task)
