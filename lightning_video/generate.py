"""Make a video: `python -m lightning_video.generate run=<dir> prompt="a red ball moves left"`."""

import itertools
from pathlib import Path

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, option


@option
class Request:
    run: Location
    prompt: str | None
    input: Location | None
    frames: Count | None
    seed: Whole
    output: Location | None
    trust: bool


def task(composed: DictConfig) -> None:
    from lightning_video import api, config
    from lightning_video.core.video_out import check_output, write_video

    request: Request = config.build(plain(composed), "", trust=False, kind=Request)
    names = itertools.chain(["generated.mp4"], (f"generated_{n}.mp4" for n in itertools.count(2)))
    output = absolute(request.output or next(name for name in names if not Path(name).exists()))
    with about("output"):
        check_output(output)
    regime, run = api.described_by(request.run, request.trust)
    regime.check_request(request.prompt, request.input)
    regime.restore(run)
    write_video(
        output, regime.frames(request.prompt, request.frames, request.seed, request.input), regime.clip_format.fps
    )
    print(f"Video: {output}")


if __name__ == "__main__":
    main("generate", task)
