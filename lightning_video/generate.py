"""Make a video: `python -m lightning_video.generate run=<dir> prompt="a red ball moves left"`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, unused, write_text
from lightning_video.core.option import Location, explained, option

if TYPE_CHECKING:
    from lightning_video.regimes import Regime


@option
class Destination:
    run: Location
    prompts: Location | None
    output: Location | None
    device: str | None
    codec: dict[str, Any]
    text: dict[str, Any]
    ema: bool | None
    trust: bool


def _output(given: str | None, suffix: str) -> Path:
    return absolute(given or unused(Path(f"generated{suffix}")))


def _jobs(where: Destination, path: str, settings: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """The file to write, without its suffix, for each prompt in `path`, with its settings."""
    from lightning_video.datasets.prompt_lines import read_requests
    from lightning_video.media.video_out import check_output

    output = _output(where.output, "")
    with about("output"):
        check_output(output)
    if output.suffix and not output.is_dir():
        raise UserError(f"output: prompts= makes several videos, so {output.name} cannot hold them; give a folder")
    if settings["prompt"] is not None:
        raise UserError("prompt and prompts exclude each other; remove one")
    with about("prompts"):
        lines = [settings | own for own in read_requests(absolute(path), columns=False).values()]
    return {output / f"{n:04d}": each for n, each in enumerate(lines, 1)}


def _change_text(regime: "Regime", changes: dict[str, Any]) -> None:
    from lightning_video.backbones.text import FrozenText
    from lightning_video.methods.latent import LatentRegime

    if not changes:
        return
    if not isinstance(regime, LatentRegime):
        raise UserError(f"text.{next(iter(changes))} has no effect, as this run has no text encoder; remove it")
    for name in changes.keys() - {"dtype", "device"}:
        raise UserError(f"text.{name} is the run's own; generate takes text.dtype and text.device")
    with explained("text", changes):
        regime.text = FrozenText(dataclasses.replace(regime.text.option, **changes))


def task(composed: DictConfig) -> None:
    from lightning_video import config
    from lightning_video.api import regime_at
    from lightning_video.datasets.own_output import GENERATED
    from lightning_video.media.video_out import is_picture
    from lightning_video.methods.opening import open_run

    settings = plain(composed)
    own = {field.name: settings.pop(field.name) for field in dataclasses.fields(Destination)}
    where: Destination = config.build(own, "", trust=False, kind=Destination)
    jobs = {} if where.prompts is None else _jobs(where, where.prompts, settings)
    given = {"codec": where.codec.pop("weights"), "text": where.text.pop("weights")}
    for name in where.codec:
        raise UserError(f"codec.{name} is the model's own; remove it")
    regime, run = regime_at(where.run, where.trust, where.ema, **{k: str(v) for k, v in given.items() if v})
    _change_text(regime, {name: value for name, value in where.text.items() if value is not None})
    requests: dict[Path, Any] = {}
    for stem, each in jobs.items():
        request = regime.request(**each)
        requests[stem.with_suffix(regime.result.output_suffix(request))] = request
    if where.prompts is None:
        request = regime.request(**settings)
        requests = {(output := _output(where.output, regime.result.output_suffix(request))): request}
        with about("output"):
            regime.result.check_output(request, output)
    open_run(regime, run, where.device, requests.values())
    for output, request in requests.items():
        regime.result.write(request, output)
        if where.prompts is not None:
            write_text(output.with_name(GENERATED), "")
            write_text(output.with_suffix(".txt"), jobs[output.with_suffix("")]["prompt"] + "\n")
        print(f"{'Picture' if is_picture(output) else 'Video'}: {output}")


if __name__ == "__main__":
    main("generate", task)
