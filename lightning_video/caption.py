"""Caption the clips that have no caption: `python -m lightning_video.caption run=<dir> path=<folder>`."""

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, option


@option
class Request:
    run: Location
    path: Location
    output: Location | None
    beam: Count | None
    dry_run: bool
    ema: bool | None
    trust: bool


def task(composed: DictConfig) -> None:
    import dataclasses

    from lightning_video import config
    from lightning_video.backbones.export.card import public_name
    from lightning_video.methods import opening
    from lightning_video.methods.perceiver.captioning import Captioning
    from lightning_video.regimes import PerceiverRegime
    from lightning_video.training.messages import log, messages

    request: Request = config.build(plain(composed), "", trust=False, kind=Request)
    regime, run = opening.regime_from_run(request.run, request.trust, request.ema)
    if not isinstance(regime, PerceiverRegime):
        raise UserError(f"run: {type(regime).__name__} writes no captions; give a perceiver run, or starter:perceiver")
    with messages():
        work = Captioning(absolute(request.path), None if request.output is None else absolute(request.output))
        regime.search = dataclasses.replace(regime.search, beam=request.beam or regime.search.beam)
        opening.open_run(regime, run)
        if not any(name.endswith("_bleu4") for name in regime.scores.values):
            log.warning("%s has not been validated on captions, so check what it writes.", request.run)
        label = f"{public_name(request.run)} at step {run.checkpoint()['global_step']}"
        work.run(regime.caption_files, label, request.dry_run)


if __name__ == "__main__":
    main("caption", task)
