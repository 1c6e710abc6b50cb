"""Report on footage and encode it: `python -m lightning_video.prepare data=folder data.path=<folder>`.

With `+experiment=<name>` it takes the settings of `run`. `recipe=<file>` instead imports a Helios recipe, or the
.toml data set of musubi-tuner or diffusion-pipe.
"""

import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute


def task(config: DictConfig) -> None:
    from lightning_video.cli.experiment import prepare_experiment

    job = HydraConfig.get()
    prepare_experiment(config, job.overrides.task, has_model=job.job.config_name != "prepare")


def recipe_task(config: DictConfig) -> None:
    from lightning_video.cli.dataset_recipe import import_dataset
    from lightning_video.cli.helios_recipe.experiment import import_recipe
    from lightning_video.cli.imported import output_of

    files = plain(config)
    recipe, overlay = absolute(files["recipe"] or ""), [absolute(files["overlay"])] if files["overlay"] else []
    output = output_of(recipe, files["output"])
    if recipe.suffix.lower() != ".toml":
        return import_recipe([recipe, *overlay], output)
    if overlay:
        raise UserError("overlay is for a Helios recipe; remove it")
    import_dataset(recipe, output)


if __name__ == "__main__":
    keys = {argument.partition("=")[0] for argument in sys.argv}
    if "recipe" in keys:
        main("recipe", recipe_task)
    else:  # with an experiment, the config is the very one that `run` composes
        main("config" if "+experiment" in keys else "prepare", task)
