"""The package's regimes under `lv.fit`, on a ready batch, taking turns with the baselines."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import _workload as w
import torch
from _measure import DEVICE, PRECISION, Flops, Profile, autocast, now, seconds
from lightning import Callback

import lightning_video as lv
from lightning_video import options as o
from lightning_video import regimes
from lightning_video.backbones import recompute
from lightning_video.core.batches import ClipFormat, LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.datasets.clips import ClipData

Settings = Mapping[str, Any]  # of each role that trains


class OneBatch(ClipData):
    """Both sides get their batch from memory, so loading is timed on neither."""

    def __init__(self, batch: LatentBatch) -> None:
        super().__init__(len(batch.sample_index), 1, 0, None)
        self.batch = batch

    def setup(self, stage: str) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def train_dataloader(self) -> Iterator[LatentBatch]:
        return itertools.repeat(self.batch)

    def val_dataloader(self) -> list[LatentBatch]:
        return []


def _regime(kind: type[regimes.Regime], **arguments: Any) -> Any:
    """The batch is latents and embeddings already, so there are no encoders to check."""
    regime = kind(codec=o.Codec(), text=o.TextEncoder(length=w.TEXT_ROWS), **arguments)
    regime.check, regime.fingerprints = lambda data: None, dict
    regime.check_once, regime.clip_format = regime.check, ClipFormat(8 * w.SIDE, 8 * w.SIDE, 16)
    return regime


def _role(weights: Path, settings: Settings) -> o.Role:
    return o.Role(weights=weights, lora=o.Lora(rank=w.RANK), optim=o.Optim(lr=w.RATE), **settings)


def history(weights: Path, **settings: Any) -> Any:
    return _regime(regimes.HistoryRegime, transformer=_role(weights, settings))


def plain_wan(role: o.Role, frames: int) -> Any:
    return _regime(regimes.HistoryRegime, transformer=role, history=False, window=o.HistoryWindow(chunk=frames))


def without_spare_memory() -> contextlib.AbstractContextManager[Any]:
    """Run `recompute=auto` as on a full GPU, which is how it always runs on a CPU."""
    return mock.patch.object(recompute, "free_bytes", lambda _: 0)


def pyramid(weights: Path, **settings: Any) -> Any:
    return _regime(regimes.PyramidRegime, transformer=_role(weights, settings), items=w.PYRAMID_ITEMS)


def dmd(weights: Path, **settings: Any) -> Any:
    roles = {
        "student": _role(weights, settings),
        "critic": _role(weights, settings),
        "teacher": o.Role(weights=weights),
    }
    exits = itertools.cycle(w.EXITS)

    class FixedExits(o.FewStepSampler):
        """So that every cycle, on both sides, makes the same calls."""

        def simulate(self, velocity: Any, shape: Any, draws: Draws, drawn: Any, *rest: Any) -> Any:
            return super().simulate(velocity, shape, draws, next(exits), *rest)

    sampler = FixedExits(steps=w.STAGE_STEPS)
    return _regime(regimes.DMDRegime, **roles, sampler=sampler, ratio=w.RATIO, teacher_guidance=w.TEACHER_GUIDANCE)


def fit(regime: Any, batch: LatentBatch, steps: int, *callbacks: Callback, precision: str = PRECISION) -> None:
    """A whole run, with its progress bar, metrics file and callbacks, but no validation."""
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        settings = {"precision": precision, "limit_val_batches": 0, "callbacks": list(callbacks)}
        lv.fit(regime, OneBatch(batch), steps=steps, output_dir=folder, **settings)


class Turns(Callback):
    """In each round the regime takes `length` steps under each of `ours`, and then each of `others` runs once.

    A turn of ours lasts from the end of one call of this callback to the start of another, so it holds all that
    Lightning does. The first round warms up and counts operations; compiled variants are given their twins' count.
    If `profiled`, the second round is.
    """

    def __init__(
        self,
        ours: Mapping[str, Settings],
        others: Mapping[str, Callable[[], None]],
        length: int = 1,
        profiled: bool = False,
    ) -> None:
        self.ours, self.others, self.length, self.profiled = ours, others, length, profiled
        self.profiles: dict[str, Profile] = {}
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.flops: dict[str, int] = {}
        self._order, self._counting = itertools.cycle(ours), contextlib.ExitStack()

    def run(self, regime: Any, batch: LatentBatch, rounds: int, precision: str = PRECISION) -> dict[str, list[float]]:
        """The seconds of each variant in each round."""
        steps = (1 + rounds) * len(self.ours) * self.length + 1  # the last step saves
        fit(regime, batch, steps, self, precision=precision)
        return {name: times[1 : 1 + rounds] for name, times in self.seconds.items()}

    @contextlib.contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        if self.profiled and len(self.seconds[name]) == 1:
            with Profile() as self.profiles[name]:
                yield
        elif name in self.flops or name.endswith("compiled"):
            yield
        else:
            with Flops() as counter:
                yield
            self.flops[name] = counter.total

    def _begin(self, regime: Any) -> None:
        self._name = next(self._order)
        for name, role in regime.roles.items():
            if role.optim is not None:
                regime.networks.plans[name] = dataclasses.replace(role, **self.ours[self._name]).plan()
        self._counting.enter_context(self._counted(self._name))
        self._start = now()

    def on_train_start(self, trainer: Any, regime: Any) -> None:
        self._begin(regime)

    def on_train_batch_end(self, trainer: Any, regime: Any, *_: Any) -> None:
        if trainer.global_step % self.length or trainer.global_step == trainer.max_steps:
            return
        self.seconds[self._name].append(now() - self._start)
        self._counting.close()
        for name, work in self.others.items() if self._name == list(self.ours)[-1] else ():
            with self._counted(name):
                self.seconds[name].append(seconds(work))
        self._begin(regime)


class Overhead(Callback):
    """The share of each step that is spent outside the network's passes, the clipping and the optimizer's step."""

    def __init__(self) -> None:
        self.shares: list[float] = []
        self._work = 0.0

    def _timed(self, owner: Any, name: str) -> None:
        work = getattr(owner, name)

        @functools.wraps(work)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), work(*args, **kwargs)
            self._work += now() - start
            return result

        setattr(owner, name, timed)

    def on_train_start(self, trainer: Any, regime: Any) -> None:
        self._timed(regime.networks.network(regime.main_role), "forward")
        self._timed(trainer.strategy.precision_plugin, "backward")
        self._timed(trainer.optimizers[0], "step")  # which also clips
        self._start = now()

    def on_train_batch_end(self, *_: Any) -> None:
        end = now()
        self.shares.append(1 - self._work / (end - self._start))
        self._start, self._work = end, 0.0


def sampler(weights: Path) -> Callable[[LatentBatch], None]:
    """Samples as `generate` does, from weights that have no adapter."""
    regime = _regime(regimes.HistoryRegime, transformer=o.Role(weights=weights, optim=o.Optim()))
    regime.configure_model()
    regime.to(DEVICE).eval()
    flow = o.FlowSampler(steps=w.SAMPLING_STEPS, guidance=w.GUIDANCE)

    @torch.no_grad()
    def sample(batch: LatentBatch) -> None:
        latents = batch.chunks[0].latents[:1].to(DEVICE)
        text, negative = (each.sliced(slice(1)).on(DEVICE) for each in (batch.text, batch.negative))
        chunks = regime.chunks(
            "transformer", flow, regime.window.empty(latents), text, negative, Draws((0,), [0], DEVICE)
        )
        with autocast():
            list(itertools.islice(chunks, w.SAMPLED_CHUNKS))

    return sample
