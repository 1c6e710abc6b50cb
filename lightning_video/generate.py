"""Make a video: `python -m lightning_video.generate run=<dir> prompt="a red ball moves left"`."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, write_text
from lightning_video.core.option import Location, option


@option
class Destination:
    run: Location
    prompts: Location | None
    output: Location | None
    ema: bool | None
    trust: bool


def _output(given: str | None, suffix: str) -> Path:
    names = itertools.chain([f"generated{suffix}"], (f"generated_{n}{suffix}" for n in itertools.count(2)))
    return absolute(given or next(name for name in names if not Path(name).exists()))


def _jobs(where: Destination, settings: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """Each file to write, with its settings."""
    from lightning_video.core.video_out import check_output
    from lightning_video.data.prompts import read_prompts

    output = _output(where.output, "" if where.prompts else ".mp4")
    with about("output"):
        check_output(output)
    if where.prompts is None:
        return {output: settings}
    if output.suffix and not output.is_dir():
        raise UserError(f"output: prompts= makes several videos, so {output.name} cannot hold them; give a folder")
    if settings["prompt"] is not None:
        raise UserError("prompt and prompts exclude each other; remove one")
    with about("prompts"):
        prompts = read_prompts(absolute(where.prompts))
    return {output / f"{n:04d}.mp4": settings | {"prompt": prompt} for n, prompt in enumerate(prompts, 1)}


def task(composed: DictConfig) -> None:
    from lightning_video import api, config

    settings = plain(composed)
    own = {field.name: settings.pop(field.name) for field in dataclasses.fields(Destination)}
    where: Destination = config.build(own, "", trust=False, kind=Destination)
    jobs = _jobs(where, settings)
    regime, run = api.described_by(where.run, where.trust, where.ema)
    requests = {output: regime.request(**each) for output, each in jobs.items()}
    regime.restore(run).on_best_device()
    for output, request in requests.items():
        regime.write(request, output)
        if where.prompts is not None:
            write_text(output.with_suffix(".txt"), jobs[output]["prompt"] + "\n")
        print(f"Video: {output}")


if __name__ == "__main__":
    main("generate", task)
