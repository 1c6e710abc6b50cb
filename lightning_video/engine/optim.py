"""Optimizers and their learning rate, which is a pure function of the number of updates made."""

import dataclasses
import functools
import importlib.util
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import torch
from diffusers.optimization import get_scheduler
from pydantic import Field
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, Whole, option

Beta = Annotated[float, Field(ge=0, lt=1)]
_LIBRARIES = {
    "adamw_8bit": "bitsandbytes.optim.AdamW8bit",
    "adam_8bit": "bitsandbytes.optim.Adam8bit",
    "prodigy": "prodigyopt.Prodigy",
}
_ENDS = frozenset({"embedding_layer", "conv_in", "conv_out"})


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Orthogonalise a matrix with five Newton-Schulz steps, in bf16 only on a GPU, where that is fast."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


def _muon_update(direction: Tensor, unflattened: bool) -> Tensor:
    if isinstance(direction, DTensor):  # orthogonalising needs the whole matrix
        update = _muon_update(direction.full_tensor(), unflattened)
        return distribute_tensor(update, direction.device_mesh, direction.placements, src_data_rank=None)
    matrix = _orthogonalised(direction.flatten(1)).to(direction.dtype)
    return 0.2 * math.sqrt(max(direction.shape[:2] if unflattened else matrix.shape)) * matrix.reshape(direction.shape)


@contextmanager
def stepping_only(optimizer: torch.optim.Optimizer, flag: str, value: bool = True) -> Iterator[None]:
    """Hide from `optimizer` the groups in which `flag` has another value."""
    groups = optimizer.param_groups
    optimizer.param_groups = [group for group in groups if group[flag] == value]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def fused(kind: type[torch.optim.Adam], groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    optimizer = kind(groups, fused=True)
    # Otherwise it would undo an fp16 loss scale itself, after the gradient has been clipped.
    vars(optimizer)["_step_supports_amp_scaling"] = False
    return optimizer


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `muon`, scaled to AdamW's step size, and AdamW for the others.

    `torch.optim.Muon` takes only matrices, so it can train neither convolutions nor a whole network.
    """

    MOMENTUM = 0.95

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with stepping_only(self, "muon", False):
            loss = super().step(closure)
        for group in self.param_groups:
            for p in group["params"]:
                if group["muon"] and p.grad is not None:
                    if not self.state[p]:
                        self.state[p] = {"step": torch.zeros(()), "momentum": torch.zeros_like(p)}
                    momentum = self.state[p]["momentum"].mul_(self.MOMENTUM).add_(p.grad)
                    update = _muon_update(p.grad.add(momentum, alpha=self.MOMENTUM), group.get("unflattened", False))
                    p.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])
        return loss


@option
class Decay:
    """A linear decay of the learning rate. It has its own `end`, so that a longer run repeats a shorter one."""

    start: Whole = 0  # the last step at the full rate
    end: Count  # the step at which the fall ends
    floor: Probability = 0.02  # the share of the rate that is left from `end` on

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise UserError(f"end={self.end} must come after start={self.start}")


@option
class Schedule:
    """One of diffusers' decaying schedules, after the optimizer's `warmup`. A constant rate needs none."""

    kind: Literal["linear", "cosine", "cosine_with_restarts", "polynomial"] = "cosine"  # the shape of the curve
    steps: Count  # the schedule's length, including the warm-up
    cycles: Count = 1  # the number of cycles of cosine_with_restarts
    power: Positive = 1.0  # the exponent of polynomial

    def __post_init__(self) -> None:
        for name, kind in (("cycles", "cosine_with_restarts"), ("power", "polynomial")):
            if getattr(self, name) != 1 and self.kind != kind:
                raise UserError(f"{name} has no effect on kind={self.kind}; set kind={kind}, or remove it")

    def share(self, updates: int, warmup: int, lr: float) -> float:
        return _curve(self, warmup, lr)(min(updates, self.steps))


@functools.cache
def _curve(schedule: Schedule, warmup: int, lr: float) -> Callable[[int], float]:
    optimizer = torch.optim.SGD([torch.zeros(())], lr=lr)
    settings = {"num_training_steps": schedule.steps, "num_cycles": schedule.cycles, "power": schedule.power}
    curve: Callable[[int], float] = get_scheduler(
        schedule.kind, optimizer, num_warmup_steps=warmup, **settings
    ).lr_lambdas[0]
    return curve


@option
class Prodigy:
    """Further settings of Prodigy, under its own names. It wants a rate near 1."""

    beta3: Beta | None = None  # the decay of its step estimate; the root of the second beta by default
    decouple: bool = True  # apply weight decay as AdamW does
    use_bias_correction: bool = True  # as in Adam
    safeguard_warmup: bool = True  # keep a warm-up out of the step estimate


@option
class Optim:
    """How one role is trained. Its steps are the role's own updates."""

    lr: Positive = 1e-4  # the learning rate
    # muon_moebius leaves a kernel's size out of the step's scale, and gives a U-Net's two ends and tokens to AdamW.
    kind: Literal["adamw", "adam", "adamw_8bit", "adam_8bit", "prodigy", "muon", "muon_moebius"] = "adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.999)  # the decay of the first and second moments
    eps: Positive = 1e-8  # added to the denominator
    weight_decay: NonNegative = 1e-4  # pulls weights towards zero
    clip: Positive | None = 1.0  # the largest gradient norm
    warmup: Whole = 0  # updates over which the rate rises
    decay: Decay | None = None
    schedule: Schedule | None = None  # in place of `decay`
    adamw_lr_factor: Positive = 1.0  # times the rate, for what Muon leaves to AdamW: tables, biases and norms
    scale_by_batch: bool = False  # multiply the rate by the size of the global batch
    prodigy: Prodigy | None = None

    def __post_init__(self) -> None:
        if self.schedule and self.decay:
            raise UserError("schedule and decay exclude each other; set decay=null")
        if self.schedule and self.schedule.steps <= self.warmup:
            raise UserError(f"schedule.steps={self.schedule.steps} must exceed warmup={self.warmup}")
        if self.schedule and self.schedule.kind == "polynomial" and self.lr <= 1e-7:
            raise UserError(f"a polynomial schedule falls to 1e-7, and lr={self.lr} is not above that; raise it")
        if self.adamw_lr_factor != 1 and not self.kind.startswith("muon"):
            raise UserError(f"adamw_lr_factor has no effect on kind={self.kind}; set adamw_lr_factor=1")
        if self.prodigy and self.kind != "prodigy":
            raise UserError(f"prodigy has no effect on kind={self.kind}; set kind=prodigy, or remove it")
        if (
            self.kind in _LIBRARIES
            and importlib.util.find_spec(library := _LIBRARIES[self.kind].partition(".")[0]) is None
        ):
            raise UserError(f"kind={self.kind} needs {library}; run pip install {library}")

    def rate(self, updates: int) -> float:
        """Return the learning rate after this many updates."""
        if self.schedule is not None:
            return self.lr * self.schedule.share(updates, self.warmup, self.lr)
        rate = self.lr * min((updates + 1) / max(self.warmup, 1), 1)
        if self.decay is None:
            return rate
        done = min(max((updates - self.decay.start) / (self.decay.end - self.decay.start), 0), 1)
        return rate * (1 - done * (1 - self.decay.floor))

    def groups(self, parameters: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
        settings = {"lr": self.lr, "betas": self.betas, "eps": self.eps, "weight_decay": self.weight_decay}
        if not self.kind.startswith("muon"):
            return [{"params": list(parameters.values()), **settings}]
        matrix = {name: p.ndim >= 2 and name.endswith(".weight") for name, p in parameters.items()}
        if self.kind == "muon_moebius":
            matrix = {name: p.ndim >= 2 and _ENDS.isdisjoint(name.split(".")) for name, p in parameters.items()}
            settings["unflattened"] = True
        rest, matrices = (
            {"params": [p for name, p in parameters.items() if matrix[name] == muon], "muon": muon, **settings}
            for muon in (False, True)
        )
        return [rest | {"lr_factor": self.adamw_lr_factor}, matrices]

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        if self.kind not in _LIBRARIES:
            return fused({"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}.get(self.kind, Muon), groups)
        settings = dataclasses.asdict(self.prodigy or Prodigy()) if self.kind == "prodigy" else {}
        optimizer: torch.optim.Optimizer = pkgutil.resolve_name(_LIBRARIES[self.kind])(groups, **settings)
        return optimizer
