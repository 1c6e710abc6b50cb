"""The half of a regime that Lightning calls: one iteration of updates, and validation under the averaged weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import Timer

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.engine.networks import Networks
from lightning_video.engine.role import Role
from lightning_video.engine.scores import Scores
from lightning_video.engine.stepping import Losses, Stepper
from lightning_video.engine.strategy_hooks import hooks_of


class RoleModule(LightningModule):
    """All that the engine and its callbacks know of a regime."""

    baselines: ClassVar[tuple[str, ...]] = ()  # the subjects of `scores` that its own are shown beside
    optional_scores: ClassVar[dict[str, str]] = {}  # those that a run may lack, each with what it needs
    networks: Networks
    clip_format: ClipFormat

    def __init__(self, roles: Mapping[str, Role], accumulate: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints leave frozen weights out; on_load_checkpoint checks the rest
        self.roles, self.accumulate = dict(roles), accumulate
        self.main_role = next(iter(roles))
        self.seed = 0
        self.scores = Scores()
        self.stepper = Stepper()
        self.global_batch: int | None = None
        self._validating = ExitStack()
        if self.roles[self.main_role].optim is None:
            raise UserError(f"{self.main_role} has no optim, so nothing would train; give it one")

    # What a subclass supplies.

    def losses(self, batch: Any, role: str, draws: Draws) -> Losses | Iterator[Losses]:
        """Named batch means, which are summed and logged. Yield them in parts to free each part's graph early."""
        raise NotImplementedError

    def period(self, role: str) -> int:
        """The role is updated at every step that is a multiple of this."""
        return 1

    def validate(self, batch: Any, draws: Draws) -> None:
        """Add to `self.scores`. The draws are the same at every validation."""

    def conclude_validation(self) -> None:
        """Add the scores that follow from the others, before they are logged."""

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        """The first hook of a Trainer, so what it refuses costs no time."""
        trainer = self.trainer
        hooks_of(trainer.strategy).check(self.roles)
        timed = any(isinstance(each, Timer) for each in trainer.callbacks)  # type: ignore[attr-defined]
        bounded = trainer.max_steps >= 0 or isinstance(trainer.limit_train_batches, int) or timed
        if trainer.state.fn == "fit" and not bounded:
            raise UserError("training data has no end, and so no epochs; give the Trainer max_steps")
        return []

    def on_any_rank(self, flags: torch.Tensor) -> list[bool]:
        """For a choice that depends on the data, and changes which network calls are made."""
        counts = self.trainer.strategy.reduce(flags.float(), reduce_op="sum") if self._trainer else flags
        return list(map(bool, counts))

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.stepper.iterate(self, batch)
        self.global_batch = len(batch.sample_index) * self.trainer.world_size
        self.log_dict({**self.stepper.latest, "step": float(self.global_step)}, batch_size=len(batch.sample_index))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.networks.hooks.clip(self)

    # Validation.

    def on_validation_epoch_start(self) -> None:
        self._validating.enter_context(self.networks.averaged())
        self.scores.begin(at_start=self.global_step == 0 and self.trainer.sanity_checking)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.scores.batch(batch.sample_index, batch.valid)
        self.validate(batch, Draws((self.seed, "validation"), batch.sample_index.tolist(), self.device))

    def on_validation_epoch_end(self) -> None:
        self._validating.close()
        if not self.scores.interrupted:
            self.scores.end()
            self.conclude_validation()
            self.log_dict({**self.scores.values, "step": float(self.global_step)})

    def interrupt_validation(self) -> None:
        """Put the trained weights back in place of their average, and drop the unfinished scores."""
        self._validating.close()
        self.scores.interrupt()
