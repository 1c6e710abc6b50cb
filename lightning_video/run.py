"""Train: `python -m lightning_video.run +experiment=dmd`."""

from omegaconf import DictConfig

from lightning_video.cli import sweep
from lightning_video.cli.command import main


def task(config: DictConfig) -> float | None:
    """Returns the score that `objective` names, for a sweeper."""
    return sweep.run_job(config)


if __name__ == "__main__":
    with sweep.reporting_sweep():
        main("config", task)
