"""Score a run or any videos: `python -m lightning_video.evaluate run=<dir>`, or `videos=<folder>`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig

from lightning_video.cli.command import main, plain
from lightning_video.core.errors import UserError, about


def _from_folder(source: str) -> Any:
    """Load a judge from an exported Perceiver, or else from a CLIP-class model."""
    import torch

    from lightning_video.backbones.stored import read_config
    from lightning_video.methods.perceiver.options import PART
    from lightning_video.methods.perceiver.reader import stored_reader
    from lightning_video.metrics import ClipJudge

    kind = None
    with suppress(UserError):  # ClipJudge reports the error
        kind = read_config(source, PART).get("_class_name")
    if kind != "PerceiverModel":
        return ClipJudge(source)
    return stored_reader(source, torch.device("cuda" if torch.cuda.is_available() else "cpu")).similarity


def _judge(source: str | None, trust: bool) -> Callable[[], Any]:
    """Return a function that loads the judge. A run that cannot serve as one is refused at once."""
    from lightning_video import api
    from lightning_video.core.run_dir import RunDir, locate
    from lightning_video.methods import opening

    with about("judge"):
        is_run = source is not None and RunDir(locate(source)).exists()
        if source and is_run and not hasattr(regime := opening.regime_from_run(source, trust, None)[0], "similarity"):
            raise UserError(
                f"{source} is a run of {type(regime).__name__}, which does not compare text with video; "
                "give starter:perceiver, or a CLIP-class model"
            )

    def load() -> Any:
        if source is None:
            return None
        with about("judge"):
            return api.load(source, trust=trust).similarity if is_run else _from_folder(source)

    return load


def task(composed: DictConfig) -> None:
    from lightning_video import config
    from lightning_video.methods import opening
    from lightning_video.reports.run import write_run_report
    from lightning_video.training.evaluation import Evaluation, Evaluator
    from lightning_video.training.messages import log, messages

    settings: Evaluation = config.build(plain(composed), "", trust=False, kind=Evaluation)
    settings.check()
    with messages():
        regime, run = (
            (None, None)
            if settings.run is None
            else opening.regime_from_run(settings.run, settings.trust, settings.ema)
        )
        folder = Evaluator(settings, regime, run)(_judge(settings.judge, settings.trust))
        if run is not None and folder == run.path / "eval":
            log.info("Report:  %s", write_run_report(run))


if __name__ == "__main__":
    main("evaluate", task)
