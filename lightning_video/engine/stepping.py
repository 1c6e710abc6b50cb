"""One training step: backward passes, a clipped optimizer step and an EMA update for each role that is due."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import slice_batch
from lightning_video.core.draws import Draws, seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.order import parts_of
from lightning_video.engine.strategy_hooks import Trainee
from lightning_video.engine.terms import check_untrained, no_gradient, outside_roles

if TYPE_CHECKING:
    from lightning_video.engine.module import RoleModule

MAX_SKIPS = 5  # non-finite updates in a row before the run stops
MAX_SKIPS_FP16 = 25  # an fp16 loss scale finds its level by overflowing

log = logging.getLogger(__name__)


@contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """Disable autocast's weight cache, whose casts would outlive an update or come from a no-grad pass."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextmanager
def _seeded_dropout(regime: "RoleModule", role: str, sample_index: int) -> Iterator[None]:
    """Seed torch's global generator, which dropout in peft or in a user's module draws from.

    A resumed run then repeats the same dropout, unless its batch is split over ranks differently.
    """
    wanted = any(each.own or (each.lora and each.lora.dropout) for each in regime.roles.values())
    with torch.random.fork_rng([regime.device] if regime.device.type == "cuda" else [], enabled=wanted):
        if wanted:
            torch.manual_seed(seed_of(regime.seed, role, sample_index))
        yield


class Figure(NamedTuple):
    """A batch mean that is logged with the losses, and is not one.

    Args:
        value: A tensor with one element.
    """

    value: Tensor


Losses = Mapping[str, Tensor | Figure]


def _means(regime: "RoleModule", role: str, sums: Mapping[str, Tensor], figures: set[str]) -> dict[str, float]:
    """Return the total loss, then each term's mean over the global batch."""
    means = dict(zip(sums, regime.trainer.strategy.reduce(torch.stack(list(sums.values()))).tolist(), strict=True))
    loss = sum(value for name, value in means.items() if name not in figures)
    return {"loss" if role == regime.main_role else f"{role}_loss": loss, **means}


def _rate(trainee: Trainee, updates: int, batch: int) -> float:
    return trainee.optim.rate(updates) * (batch if trainee.optim.scale_by_batch else 1)


def set_learning_rates(regime: "RoleModule", batch: int) -> None:
    """Write the next step's learning rates into the optimizers, where callbacks read them before it begins."""
    trainees, ahead = regime.networks.trainees(), regime.global_step + 1
    rates = {each.name: _rate(each, max(regime.updates(each.name, ahead) - 1, 0), batch) for each in trainees}
    for group in (group for optimizer in regime.trainer.optimizers for group in optimizer.param_groups):
        group["lr"] = rates[group["role"]] * group.get("lr_factor", 1)


class Stepper:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}  # the values of each role's last update, by logged name
        self.skips: dict[str, int] = {}  # each role's non-finite updates since its last good one
        self._untrained: list[tuple[str, torch.nn.Parameter]] = []

    def begin(self, regime: "RoleModule") -> None:
        held = {**getattr(regime, "arguments", {}), **regime._parameters, **dict(regime.named_children())}
        self._untrained = list(outside_roles(held))
        for _, parameter in self._untrained:
            parameter.grad = None

    def iterate(self, regime: "RoleModule", batch: Any) -> None:
        step, trainees, hooks = regime.global_step, regime.networks.trainees(), regime.networks.hooks
        due = [trainee for trainee in trainees if regime.is_due(trainee.name, step)]
        if not due:  # Lightning counts steps by those of the optimizers, and would stay at this one for ever
            steps = regime.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            steps.increment_ready()
            steps.increment_completed()
        # The host waits for the device here and at each update's norm, and not between.
        sample_indices = batch.sample_index.tolist()
        for trainee in due:
            role, updates = trainee.name, regime.updates(trainee.name, step)
            idle = [p for other in trainees if other is not trainee for p in other.parameters()]
            with hooks.phase(idle), _no_autocast_cache(), _seeded_dropout(regime, role, sample_indices[0]):
                sums, figures, learning = self._backward(regime, batch, sample_indices, role, step)
                check_untrained(self._untrained)
                rate = _rate(trainee, updates, len(sample_indices) * hooks.replicas(hooks.ranks))
                norm = hooks.update(regime, trainee, rate, counted=trainee is due[-1])
            regime.zero_grad()
            regime.networks.commit_batch_norm(role, keep=norm < float("inf"))
            means = _means(regime, role, sums, figures)
            # A term may be a constant zero at the steps at which it does not apply.
            if constant := [name for name in sums if name not in figures | learning and means[name]]:
                raise no_gradient(constant, role)
            logged = means | {f"{role}_grad_norm": norm, f"{role}_lr": rate}
            self.latest |= {f"train/{name}": value for name, value in logged.items()}
            if not norm < float("inf"):
                self._skipped(regime, trainee, step)
                continue
            self.skips[role] = 0
            if (ema := regime.roles[role].ema) is not None:
                regime.networks.update_average(role, ema.rate(updates - regime.updates(role, ema.start)))

    def _backward(
        self, regime: "RoleModule", batch: Any, sample_indices: list[int], role: str, step: int
    ) -> tuple[dict[str, Tensor], set[str], set[str]]:
        """Run a role's backward passes. Return each term's mean, the figures' names, and the names with gradient."""
        sums: dict[str, Any] = defaultdict(float)
        figures, learning = set[str](), set[str]()

        def part(own: slice) -> tuple[Any, Draws]:
            return slice_batch(batch, own), Draws((regime.seed, step, role), sample_indices[own], regime.device)

        slices = parts_of(len(sample_indices), regime.accumulate)
        regime.begin_update(role, map(part, slices))
        for own in slices:
            parts = len(sample_indices) / len(sample_indices[own])  # a plain loader's last batch may be uneven
            with regime.networks.hooks.accumulating() if own.stop < len(sample_indices) else nullcontext():
                samples, draws = part(own)
                results = regime.losses(samples, role, draws)
                for losses in [results] if isinstance(results, Mapping) else results:
                    total = torch.as_tensor(sum(v for v in losses.values() if not isinstance(v, Figure))) / parts
                    if not total.requires_grad:
                        raise no_gradient(losses, role)
                    # A loss that is not finite spoils the gradient, through which every rank learns of it.
                    with torch.autocast(regime.device.type, enabled=False):
                        regime.manual_backward(total * torch.where(total.isfinite(), 1.0, torch.nan))
                    for name, value in losses.items():
                        if isinstance(value, Figure):
                            value = value.value
                            figures.add(name)
                        elif value.requires_grad:
                            learning.add(name)
                        sums[name] += value.detach().float() / parts
        return sums, figures, learning

    def _skipped(self, regime: "RoleModule", trainee: Trainee, step: int) -> None:
        role = trainee.name
        self.skips[role] = self.skips.get(role, 0) + 1
        log.warning("Step %d: the loss or gradient of %s is not finite, so its update is skipped.", step + 1, role)
        if self.skips[role] >= (MAX_SKIPS_FP16 if regime.trainer.precision == "16-mixed" else MAX_SKIPS):
            raise UserError(
                f"the loss or gradient of {role} was not finite in {self.skips[role]} updates in a row. The last "
                f"checkpoint is from before them; check the data, or start from it with a lower regime.{role}.optim.lr"
            )
