"""How weights are placed and an update is made. Strategies differ here, so that regimes need not know them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from lightning_video.core.errors import UserError
from lightning_video.engine.optim import Optim

Read = Callable[[str, torch.Size], Tensor]  # a parameter's name and shape -> its starting value


class Trainee(NamedTuple):
    """A role that trains."""

    name: str
    optim: Optim
    parameters: dict[str, nn.Parameter]


class Mechanics:
    """The mechanics of one device."""

    def place(self, network: nn.Module, read: Read) -> None:
        """Give a hollow network its weights."""
        values = {name: read(name, p.shape).to(p.dtype, copy=True) for name, p in network.named_parameters()}
        network.load_state_dict(values, assign=True, strict=False)

    def local(self, parameter: nn.Parameter) -> Tensor:
        """The part of a parameter that this rank holds."""
        return parameter

    def optimizers(self, trainees: Sequence[Trainee]) -> list[torch.optim.Optimizer]:
        return [trainee.optim.build(trainee.parameters) for trainee in trainees]

    @contextmanager
    def phase(self, idle: Sequence[nn.Parameter]) -> Iterator[None]:
        """Surrounds one role's forward and backward passes. The other roles' parameters need no gradient."""
        for parameter in idle:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in idle:
                parameter.requires_grad = True

    def step(self, module: LightningModule, index: int, trainee: Trainee, rate: float, counted: bool) -> float:
        """Clip, step unless the gradient is not finite, and return its norm.

        Lightning's `global_step` counts only the steps that are `counted`, so that it counts iterations.
        """
        optimizers: Any = module.optimizers()
        optimizer = optimizers[index] if isinstance(optimizers, list) else optimizers
        for group in optimizer.param_groups:
            group["lr"] = rate
        norm = torch.nn.utils.clip_grad_norm_(trainee.parameters.values(), trainee.optim.clip or float("inf"))
        if not norm.isfinite():
            optimizer.zero_grad()
        with torch.autocast(module.device.type, enabled=False):
            if counted:
                optimizer.step()
            else:
                module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        return float(norm)


def mechanics_of(strategy: Strategy) -> Mechanics:
    if isinstance(strategy, SingleDeviceStrategy):
        return Mechanics()
    raise UserError(f"{type(strategy).__name__} is not supported: regimes train on one device; set trainer.devices=1")
