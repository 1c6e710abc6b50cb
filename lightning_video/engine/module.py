"""A regime's Lightning hooks: the training step, and validation with the EMA weights."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.utilities import rank_zero_info

from lightning_video.core.batches import ClipFormat, slice_batch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import global_seed
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.plain import Plain
from lightning_video.datasets.ranks import Replicas
from lightning_video.engine.description import describe
from lightning_video.engine.networks import Networks
from lightning_video.engine.role import Role
from lightning_video.engine.scores import Scores
from lightning_video.engine.stepping import Figure, Losses, Stepper, set_learning_rates
from lightning_video.engine.strategy_hooks import hooks_of
from lightning_video.engine.summary import role_table


class RoleModule(LightningModule):
    """The base of `Regime`, and the whole interface that the engine and its callbacks use."""

    part: ClassVar[str] = "transformer"  # the main network's name in a diffusers folder
    baselines: ClassVar[tuple[str, ...]] = ()  # the subjects in `scores` that the model is compared with
    optional_scores: ClassVar[dict[str, str]] = {}  # scores that a run may lack, each with what it needs
    needs_fp32_weights = False  # whether it calls a network outside autocast, so that FSDP must not gather in bf16
    networks: Networks
    clip_format: ClipFormat
    trained_format: ClipFormat | None = None  # `clip_format` differs from it only while other clips are scored
    run_dir: Path | None = None  # where `fit` has trained it, or `load` found it
    _seed: int | None = None
    _fit_seed: int | None = None

    def __init__(self, roles: Mapping[str, Role], accumulate: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints leave frozen weights out; on_load_checkpoint checks the rest
        self.roles, self.accumulate = dict(roles), accumulate
        self.main_role = next(iter(roles))
        self._log_hyperparams = True
        self.data: RegimeData | None = None  # the data module that it was last checked against
        self.scores = Scores()
        self.stepper = Stepper()
        self.global_batch: int | None = None
        self._validating = ExitStack()
        if self.roles[self.main_role].optim is None:
            raise UserError(f"{self.main_role} has no optim, so nothing would train; give it one")

    @property
    def seed(self) -> int:
        """The seed of data order, noise and initial weights. Unless assigned, `seed_everything`'s at the last fit."""
        return next(seed for seed in (self._seed, self._fit_seed, global_seed()) if seed is not None)

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    def hparams(self) -> MutableMapping[str, Any]:
        """The constructor's arguments, as config.yaml has them."""
        (own := super().hparams).update(describe(getattr(self, "arguments", {})))
        return own

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers receive."""
        return dict(self.hparams)

    # What a subclass supplies.

    def losses(self, batch: Any, role: str, draws: Draws) -> Losses | Iterator[Losses]:
        """Return named batch means, which are summed and logged. Yield them in parts to free each graph early."""
        raise NotImplementedError

    def period(self, role: str) -> int:
        """Return the number of steps between two updates of the role."""
        return 1

    def updates(self, role: str, step: int) -> int:
        """Count the role's updates before `step`. Replace it where they do not come at a fixed `period`."""
        return -(-step // self.period(role))

    def is_due(self, role: str, step: int) -> bool:
        return self.updates(role, step + 1) > self.updates(role, step)

    def begin_update(self, role: str, parts: Iterable[tuple[Any, Draws]]) -> None:
        """Look at all the micro-batches of an update, each with its draws, before `losses` gets them one by one."""

    def validate(self, batch: Any, draws: Draws) -> None:
        """Add to `self.scores`: by default the main role's loss. The draws are the same at every validation."""
        # Padding comes last. A rank that has nothing else must still make its network calls.
        own = slice(0, int(batch.valid.sum()) or 1)
        draws = Draws(draws.key, draws.samples[own], draws.device)
        results = self.losses(slice_batch(batch, own), self.main_role, draws)
        terms = (term for part in ([results] if isinstance(results, Mapping) else results) for term in part.values())
        self.scores.mean("loss", sum(term for term in terms if not isinstance(term, Figure)))

    def conclude_validation(self) -> None:
        """Add the scores that follow from the others, before they are logged."""

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        """Refuse unsupported Trainer settings. This is the Trainer's first hook, so no time is lost."""
        trainer = self.trainer
        hooks_of(trainer.strategy).check(self.roles, self.part)
        if trainer.state.fn == "fit":
            self._fit_seed = global_seed()
        if trainer.state.fn == "fit" and trainer.accumulate_grad_batches != 1:
            raise UserError(
                "a regime accumulates gradients itself; in place of the Trainer's accumulate_grad_batches, give the "
                f"regime accumulate={trainer.accumulate_grad_batches}"
            )
        if trainer.state.fn == "fit" and trainer.gradient_clip_val:
            raise UserError(
                "each role clips its own gradient; in place of the Trainer's gradient_clip_val, give the role "
                f"optim=Optim(clip={trainer.gradient_clip_val})"
            )
        return []

    def on_any_rank(self, flags: torch.Tensor) -> list[bool]:
        """OR each flag over all ranks, so that a choice that depends on the data makes the same calls on each."""
        counts = self.trainer.strategy.reduce(flags.float(), reduce_op="sum") if self._trainer else flags
        return list(map(bool, counts))

    def on_fit_start(self) -> None:
        self.trained_format = getattr(self, "clip_format", None)
        if any(isinstance(each, ModelSummary) for each in self.trainer.callbacks):  # type: ignore[attr-defined]
            rank_zero_info(role_table(self.networks))

    def on_train_start(self) -> None:
        self.stepper.begin(self)
        set_learning_rates(self, (self.data.step_size if self.data else 1) * Replicas.of(self.trainer).size)

    def convert_batch(self, batch: Any, index: int | None = None) -> Any:
        """Convert any loader's batch to the regime's own type. `index` numbers a validation batch."""
        return self.data.converted(batch, index) if isinstance(self.data, Plain) else batch

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.stepper.iterate(self, batch := self.convert_batch(batch))
        self.global_batch = len(batch.sample_index) * Replicas.of(self.trainer).size
        set_learning_rates(self, self.global_batch)
        self.log_dict({**self.stepper.latest, "step": float(self.global_step)}, batch_size=len(batch.sample_index))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.networks.hooks.clip(self)

    # Validation.

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":  # the run's scores are of other data, or of other weights
            self.scores.clear()

    def on_validation_epoch_start(self) -> None:
        self._validating.enter_context(self.networks.averaged())
        self.scores.begin(
            at_start=self.global_step == 0 and self.trainer.sanity_checking, group=self.networks.hooks.replica_group
        )

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        batch = self.convert_batch(batch, batch_idx)
        self.scores.batch(batch.sample_index, batch.valid)
        self.validate(batch, Draws((self.seed, "validation"), batch.sample_index.tolist(), self.device))

    def on_validation_epoch_end(self) -> None:
        self._validating.close()
        if not self.scores.interrupted:
            self.scores.end()
            self.conclude_validation()
            prefix = "test" if self.trainer.testing else "val"
            named = {prefix + name.removeprefix("val"): value for name, value in self.scores.values.items()}
            self.log_dict(named | ({"step": float(self.global_step)} if self.trainer.state.fn == "fit" else {}))

    def on_validation_end(self) -> None:
        """Drop the scores of a partial sanity check, so that they do not pass for the whole validation set's."""
        is_plain_check = self.run_dir is None and self.scores.at_start
        if is_plain_check and self.trainer.num_sanity_val_steps < sum(self.trainer.num_val_batches):
            self.scores.clear()

    def teardown(self, stage: str) -> None:
        if self.trained_format is not None and self.clip_format != self.trained_format:
            self.clip_format, self.data = self.trained_format, None

    def interrupt_validation(self) -> None:
        """Put the trained weights back in place of their average, and drop the unfinished scores."""
        self._validating.close()
        self.scores.interrupt()

    # A test is a validation whose scores are named test/.

    def on_test_start(self) -> None:
        self.on_validation_start()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()
