"""An estimate of a LoRA step of Wan 1.3B at 480x832 and 81 frames on an H100, from operations on fake tensors.

Matrix products and attention take their operations over a rate. All else takes its bytes over the memory's bandwidth.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import _headline
import _workload as w
import torch
from _measure import Flops, autocast
from _stock_wan import WanLearner
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_video import options as o
from lightning_video.backbones import recompute
from lightning_video.core.devices import HOST
from lightning_video.training.memory.fakes import AllocationTracker

# Assumed, not measured: about two thirds, one half and five sixths of the data sheet's peaks.
RATES = {"matmul": 650e12, "attention": 500e12, "pointwise": 2.8e12}
FREE = 76e9  # bytes, beside the weights
LATENTS = (_headline.MOST_FRAMES, *_headline.GRID)


class Work(Flops):
    def __init__(self) -> None:
        super().__init__()
        self.amounts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.total, super().__torch_dispatch__(func, types, args, kwargs)
        if self.total > before:
            self.amounts["attention" if "attention" in func.name() else "matmul"] += self.total - before
        elif not (func.is_view or any(word in func.name() for word in ("empty", "_unsafe_view"))):
            self.amounts["pointwise"] += sum(x.nbytes for x in tree_leaves((args, result)) if isinstance(x, Tensor))
        return result


def _counted(network: Any, velocity: Callable[..., Tensor]) -> dict[str, float]:
    """The seconds of each kind of work, and the most gigabytes of activations."""
    with AllocationTracker({}) as tracker:
        shapes = (1, w.CHANNELS, *LATENTS), (1,), (1, w.TEXT_ROWS, w.TEXT_WIDTH)
        inputs = [tracker.fake(torch.empty(shape, device="meta")) for shape in shapes]
        with Work() as work:
            with autocast("bf16-mixed", HOST):
                loss = velocity(*inputs).float().square().mean()
            torch.autograd.grad(loss, [each for each in network.parameters() if each.requires_grad])
    row = {kind: work.amounts[kind] / rate for kind, rate in RATES.items()}
    return {"seconds": sum(row.values()), **row, "activations_gb": tracker.peak / 1e9}


def estimate(weights: Path) -> dict[str, dict[str, float]]:
    """`stock` is eager. No compiler can beat `stock_bound`, which has no pointwise work and recomputes less."""
    learner = WanLearner(weights, _headline.DEFAULTS.lora.rank, "bf16-mixed", HOST)
    (regime := _headline.regime_of(weights, "bf16-mixed")).configure_model()
    networks, role = regime.networks, regime.roles["transformer"]
    for network in (learner.network, networks.network("transformer")):
        network.blocks = nn.ModuleList([*network.blocks] * (o.Wan().num_layers // len(network.blocks)))

    def ours(free: float = 0, **settings: Any) -> dict[str, float]:
        networks.plans["transformer"] = dataclasses.replace(role, **settings).plan()
        with mock.patch.object(recompute, "free_bytes", lambda _: free):
            return _counted(networks, lambda *x: networks.call("transformer", *x, text_rows=w.CAPTION_ROWS).sample)

    eager = _counted(learner.network, learner.velocity)
    rows = {"least_memory": ours(recompute=True), "same_memory": ours(), "default": ours(FREE)}
    bound = {"matmul": rows["least_memory"]["matmul"], "attention": eager["attention"]}
    return {"stock": eager, "stock_bound": {"seconds": sum(bound.values()), **bound}, **rows}
