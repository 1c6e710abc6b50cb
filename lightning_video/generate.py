"""Make a video: `python -m lightning_video.generate run=<dir> prompt="a red ball moves left"`."""

import itertools
from pathlib import Path

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import about
from lightning_video.core.files import absolute
from lightning_video.core.option import Location, option


@option
class Destination:
    run: Location
    output: Location | None
    trust: bool


def task(composed: DictConfig) -> None:
    from lightning_video import api, config
    from lightning_video.core.video_out import is_picture

    settings = plain(composed)
    own = {name: settings.pop(name) for name in ("run", "output", "trust")}
    where: Destination = config.build(own, "", trust=False, kind=Destination)
    regime, run = api.described_by(where.run, where.trust)
    request = regime.request(**settings)
    suffix = regime.output_suffix(request)
    names = itertools.chain([f"generated{suffix}"], (f"generated_{n}{suffix}" for n in itertools.count(2)))
    output = absolute(where.output or next(name for name in names if not Path(name).exists()))
    with about("output"):
        regime.check_output(request, output)
    regime.restore(run).write(request, output)
    print(f"{'Picture' if is_picture(output) else 'Video'}: {output}")


if __name__ == "__main__":
    main("generate", task)
