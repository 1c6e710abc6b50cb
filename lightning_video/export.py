"""Write a run's result for stock diffusers: `python -m lightning_video.export run=<dir>`."""

from typing import Literal

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.files import absolute
from lightning_video.core.option import Location, option


@option
class Request:
    run: Location
    output_dir: Location | None
    format: Literal["diffusers", "lora", "comfyui"]
    ema: bool | None
    trust: bool


def task(composed: DictConfig) -> None:
    from lightning_video import config
    from lightning_video.methods import opening
    from lightning_video.training.messages import messages

    request: Request = config.build(plain(composed), "", trust=False, kind=Request)
    regime, run = opening.regime_from_run(request.run, request.trust, request.ema)
    folder = absolute(request.output_dir or run.export_dir(request.format, run.checkpoint(verify=False)["global_step"]))
    regime.result.check_export(folder, request.format)
    with messages():
        regime.result.open_for_export(run)
        print(f"Export: {regime.export(folder, request.format)}")


if __name__ == "__main__":
    main("export", task)
