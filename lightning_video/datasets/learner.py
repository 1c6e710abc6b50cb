"""What a data module may ask of the regime that it serves."""

from pathlib import Path
from typing import Any, Protocol, cast

from lightning import Trainer

from lightning_video.core.batches import DataSpec


class PastScores(Protocol):
    def forget_start(self, validates: bool) -> None: ...


class Learner(Protocol):
    accumulate: int
    data: Any  # the data module that it was last checked against
    run_dir: Path | None

    @property
    def seed(self) -> int: ...
    @property
    def trainer(self) -> Trainer: ...
    @property
    def scores(self) -> PastScores: ...
    def needs(self, data: Any) -> DataSpec: ...
    def check(self, data: Any) -> None: ...
    def check_once(self, data: Any) -> None: ...
    def interrupt_validation(self) -> None: ...


def learner_of(trainer: Trainer | None) -> Learner:
    assert trainer is not None
    return cast(Learner, trainer.lightning_module)
