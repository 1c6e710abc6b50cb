"""Predicting a run's memory, by taking the regime's own steps on fake tensors."""

import copy
import gc
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from diffusers.models.attention import AttentionModuleMixin
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from lightning_video.backbones.sequence import SequenceRanks, splitting
from lightning_video.core.batches import slice_batch
from lightning_video.core.devices import HOST
from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.engine.scores import Scores
from lightning_video.engine.strategy_hooks import Read, Sizes, StrategyHooks, Trainee
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.samples import Samples
from lightning_video.regimes import Regime
from lightning_video.training.memory.examples import examples
from lightning_video.training.memory.fakes import AllocationTracker, Fake, NeedsValuesError, replay_without_gradient
from lightning_video.training.memory.samples import sample_on_fakes
from lightning_video.training.memory.stand_ins import Extremes, stand_ins
from lightning_video.weights.four_bits import weights_in


class Plan(NamedTuple):
    """All that a run's memory depends on."""

    regime: Regime
    data: RegimeData
    hooks: StrategyHooks
    devices: int
    nodes: int
    precision: str
    steps: int
    samples: Samples | None = None


class Prediction(NamedTuple):
    """A run's parameter counts, and its predicted memory in bytes on each device."""

    parameters: int
    trainable: int
    phases: dict[str, dict[str, float]]  # bytes by kind, at the peaks of training, validation and sampling
    host: float  # bytes that are offloaded to host memory
    unvalidated: str | None  # why validation is left out

    @property
    def highest(self) -> str:
        return max(self.phases, key=lambda name: sum(self.phases[name].values()))

    @property
    def parts(self) -> dict[str, float]:
        return self.phases[self.highest]

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


class UnpredictableError(Exception):
    """The run's memory cannot be predicted. The message says why."""


def rebuilt(regime: Regime, **changes: Any) -> Regime:
    twin = type(regime)(**regime.arguments | changes)
    twin.seed = regime.seed
    return twin


class _FakeStrategy(StrategyHooks, SingleDeviceStrategy):
    """A single-CPU strategy that places fake weights, whatever device the real run uses."""

    root_device = HOST

    def __init__(self, tracker: AllocationTracker, planned: StrategyHooks) -> None:
        super().__init__()
        self.tracker, self.phase = tracker, planned.phase  # type: ignore[method-assign]
        self.placed: list[nn.Module] = []
        self.sizes: list[Sizes] = []
        self.parameters = self.trainable = self.passing = 0

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    all_gather = reduce

    def place(self, network: nn.Module, read: Read) -> None:
        self.placed.append(network)
        self.sizes.append(Sizes.of(network))
        for name, like in list(network.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            fake = self.tracker.fake(like, "trained" if like.requires_grad else "frozen")
            setattr(network.get_submodule(owner), attribute, parameter := nn.Parameter(fake, like.requires_grad))
            self.parameters += weights_in(like)
            if like.requires_grad:
                self.trainable += like.numel()
                parameter.register_post_accumulate_grad_hook(lambda p: self.tracker.relabel(p.grad, "gradients"))

    def update(self, module: LightningModule, trainee: Trainee, *args: Any, **kwargs: Any) -> Any:
        self.tracker.add("buffers", -self.passing)
        with self.tracker.counting("optimizer"):
            norm = super().update(module, trainee, *args, **kwargs)
        module.zero_grad()
        self.tracker.add("buffers", self.passing)
        return norm


class _FakeRanks(SequenceRanks):
    def exchanged(self, x: Tensor, scatter: int, gather: int) -> Tensor:
        return torch.cat(x.chunk(self.size, scatter), gather)


class _Ignored:
    """A stand-in for the cache and for metrics, whose methods all do nothing and return None."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _NoScores(Scores):
    def metric(self, *args: Any, **kwargs: Any) -> Any:
        return _Ignored()

    trait = metric


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence warnings, which the real regime has given already, and preserve the global RNG state."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(before)


@contextmanager
def estimating(tracker: AllocationTracker, choices: Extremes) -> Iterator[None]:
    """Install the stand-ins, and turn off compilation and garbage collection so that the peak is repeatable."""
    with ExitStack() as held, stand_ins(tracker, choices), torch.compiler.set_stance("force_eager"):
        if gc.isenabled():
            held.callback(gc.enable)
            gc.disable()
        yield


def _copied(plan: Plan) -> Plan:
    """Return the plan with copies of its regime and data, which neither write the cache nor compute metrics."""
    regime, data = rebuilt(plan.regime), copy.copy(plan.data)
    vars(data)["cache"] = _Ignored()
    regime.check_once(data)
    regime.scores = _NoScores()
    return plan._replace(regime=regime, data=data)


def _set_up(plan: Plan, strategy: _FakeStrategy) -> None:
    """Give the regime fake weights."""
    regime, data, tracker = plan.regime, plan.data, strategy.tracker
    if plan.devices * plan.nodes * data.batch_size > 1:  # some sample may need each kind of call
        vars(regime)["on_any_rank"] = lambda flags: [True] * len(flags)
    precision: Any = "32-true" if plan.precision == "32-true" else "bf16-mixed"  # fp16 is as large
    trainer = Trainer(accelerator="cpu", strategy=strategy, precision=precision, barebones=True)
    strategy.connect(regime)
    regime.trainer = trainer
    Regime.configure_model(regime)
    regime.networks.fingerprints = dict.fromkeys(regime.roles, "")
    strategy.setup_optimizers(trainer)

    for average in regime.networks.averages.buffers():
        tracker.relabel(average, "averages")
    for network in strategy.placed:
        replay_without_gradient(network, tracker)
        for layer in network.modules():
            if isinstance(layer, AttentionModuleMixin):
                layer.set_attention_backend("native")  # the others need a GPU, and none keeps the scores either
            for value in vars(layer).values():
                if isinstance(value, Fake):
                    tracker.relabel(value, "offloaded")


def _last_steps(plan: Plan) -> list[int]:
    """Return the last step in which every role is due, or if they take turns the last one of each."""
    regime, steps = plan.regime, range(max(plan.steps, 1))[::-1]
    roles = [name for name, role in regime.roles.items() if role.optim and regime.updates(name, len(steps))]
    together = next(([n] for n in steps if all(regime.is_due(role, n) for role in roles)), None)
    return together or [next(n for n in steps if regime.is_due(role, n)) for role in roles]


def _validate(regime: Regime, strategy: _FakeStrategy, batch: Any) -> None:
    with torch.no_grad(), strategy.precision_plugin.val_step_context(), regime._validating:
        with strategy.tracker.counting("averages"):
            regime.eval().on_validation_epoch_start()
        regime.scores.at_start = True  # which also samples from a teacher
        regime.validation_step(batch, 0)


def _train(regime: Regime, strategy: _FakeStrategy, batch: Any, choices: Extremes) -> None:
    """Run a step for each extreme of its random choices. Two micro-batches are enough to reach the peak."""
    size = len(batch.sample_index) // regime.arguments.get("accumulate", 1)
    regime.accumulate = min(regime.accumulate, 2)
    batch = slice_batch(batch, slice(0, size * regime.accumulate))
    regime.train()
    choices.asked.clear()
    for highs in ((), ("chance",), ("pick",), ("chance", "pick")):
        if choices.asked.issuperset(highs):
            choices.high = dict.fromkeys(highs, True)
            with strategy.precision_plugin.train_step_context():
                regime.stepper.iterate(regime, batch)


def _reason(error: Exception) -> str:
    known = isinstance(error, NeedsValuesError | UserError)
    return str(error) if known else f"it does not run on fake tensors ({type(error).__name__}: {error})".split("\n")[0]


def _estimated(plan: Plan, tracker: AllocationTracker, choices: Extremes) -> Prediction:
    regime, data = plan.regime, plan.data
    _set_up(plan, strategy := _FakeStrategy(tracker, plan.hooks))
    buffers = plan.hooks.buffers(strategy.sizes, plan.devices, plan.nodes)
    strategy.passing = round(buffers.passing)
    tracker.add("buffers", round(buffers.kept) + strategy.passing)
    with tracker:
        for trainee in regime.networks.trainees():  # for the optimizers' states
            strategy.update(regime, trainee, 0.0, counted=False)
        (training, validation, unvalidated), peaks = examples(data, regime), {}
        tracker.restart()
        if plan.samples is not None and isinstance(regime, LatentRegime):
            sample_on_fakes(plan.samples, regime, tracker)
            peaks["sampling"] = tracker.at_peak
            tracker.restart()
        try:
            while validation:
                _validate(regime, strategy, validation.pop())
            peaks["validation"] = tracker.at_peak
        except Exception as error:
            unvalidated = _reason(error)
        tracker.restart()
        for batch, step in itertools.product(training, _last_steps(plan)):
            regime.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
            _train(regime, strategy, batch, choices)
        peaks = {"training": tracker.at_peak, **peaks}
    phases = {n: {kind: size * tracker.shares.get(kind, 1) for kind, size in held.items()} for n, held in peaks.items()}
    host = buffers.host + max(tracker.live["offloaded"], tracker.most_offloaded)
    return Prediction(strategy.parameters, strategy.trainable, phases, host, unvalidated)


def predict(plan: Plan) -> Prediction:
    """Predict a plan's memory without reading weights, writing files, or changing its regime and data."""
    tracker, choices = AllocationTracker({"offloaded": 0, **plan.hooks.shares(plan.devices, plan.nodes)}), Extremes()
    try:
        with _quietly():
            copied = _copied(plan)
            with estimating(tracker, choices), splitting(_FakeRanks(plan.hooks.sequence)):
                return _estimated(copied, tracker, choices)
    except Exception as error:  # a regime may hold any code
        raise UnpredictableError(_reason(error)) from error
