"""How weights are placed and an update is made. Strategies differ here, so that regimes need not know them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from lightning_video.core.checkpoint_file import Piece
from lightning_video.core.errors import UserError
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role

T = TypeVar("T")
Read = Callable[[str, torch.Size], Tensor]  # a parameter's name and shape -> its starting value


class Trainee(NamedTuple):
    """A role that trains."""

    name: str
    optim: Optim
    network: dict[str, nn.Parameter]
    heads: dict[str, nn.Parameter]
    heads_start: int

    def parameters(self) -> list[nn.Parameter]:
        return [*self.network.values(), *self.heads.values()]

    def groups(self) -> list[dict[str, Any]]:
        """Optimizer groups, each with the role and the step from which it is updated."""
        parts = ((self.network, 0), (self.heads, self.heads_start))
        return [
            g | {"role": self.name, "start": start} for part, start in parts if part for g in self.optim.groups(part)
        ]


def fill(network: nn.Module, read: Read, prefix: str = "") -> None:
    """Give the parameters that are still on the meta device their values."""
    for name, on_meta in list(network.named_parameters()):
        if on_meta.is_meta:
            owner, _, attribute = name.rpartition(".")
            value = read(prefix + name, on_meta.shape).to(on_meta.dtype, copy=True)
            setattr(network.get_submodule(owner), attribute, nn.Parameter(value, on_meta.requires_grad))


def blocks_of(network: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks of a diffusers model, which are sharded one by one."""
    kinds = getattr(network, "_repeated_blocks", None) or ()
    return {name: module for name, module in network.named_modules() if type(module).__name__ in kinds}


class Weights(NamedTuple):
    """Bytes of parameters."""

    all: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> "Weights":
        sizes = [(p.nbytes, p.requires_grad) for p in parameters]
        return cls(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


class Sizes(NamedTuple):
    """A network's weights, in the units that strategies gather."""

    whole: Weights
    block: Weights  # the largest
    rest: Weights  # outside the blocks
    layer: Weights  # the largest

    @classmethod
    def of(cls, network: nn.Module) -> "Sizes":
        blocks = [Weights.of(block.parameters()) for block in blocks_of(network).values()]
        whole = Weights.of(network.parameters())
        rest = Weights(whole.all - sum(b.all for b in blocks), whole.trained - sum(b.trained for b in blocks))
        layer = max(Weights.of(module.parameters(recurse=False)) for module in network.modules())
        return cls(whole, max(blocks, default=Weights(0, 0)), rest, layer)


class Buffers(NamedTuple):
    """Bytes that a strategy adds for each device."""

    kept: float = 0
    passing: float = 0  # only during forward and backward passes
    host: float = 0


class StrategyHooks:
    """The hooks of one device, which our strategies inherit and vary."""

    shards = False  # whether a rank holds only part of the weights or the optimizer

    @property
    def ranks(self) -> int:
        return int(getattr(self, "world_size", 1))

    def of_rank_zero(self, value: T) -> T:
        return self.broadcast(value) if isinstance(self, Strategy) and self.ranks > 1 else value

    def check(self, roles: Mapping[str, Role]) -> None:
        """Refuse what this strategy cannot train."""

    def layout(self, ranks: int) -> str:
        """Optimizer states can be resumed under any strategy that gives the same answer."""
        return "one device, ddp or fsdp"

    def shares(self, devices: int, nodes: int) -> dict[str, float]:
        """For predicting memory: the part that one device holds of each kind that is split."""
        return {}

    def buffers(self, networks: Sequence[Sizes], devices: int, nodes: int) -> Buffers:
        """For predicting memory: what the strategy holds beyond those shares."""
        return Buffers()

    def place(self, network: nn.Module, read: Read) -> None:
        """Give a network on the meta device its weights."""
        fill(network, read)

    def local(self, parameter: nn.Parameter) -> Tensor:
        """The part of a parameter that this rank holds."""
        return parameter.detach()

    def stored(self, local: Tensor, like: nn.Parameter) -> Tensor | Piece:
        """What goes into a checkpoint for a tensor that is sharded `like` this parameter."""
        return local

    def share(self, whole: Tensor, like: nn.Parameter) -> Tensor:
        """This rank's part of a tensor that is sharded `like` this parameter."""
        return whole

    def release(self) -> None:
        """Drop gathered copies of parameters, before their shards are changed."""

    def make_optimizers(self, trainees: Sequence[Trainee]) -> list[torch.optim.Optimizer]:
        return [trainee.optim.build(trainee.groups()) for trainee in trainees]

    @contextmanager
    def phase(self, idle: Sequence[nn.Parameter]) -> Iterator[None]:
        """Surrounds one role's update. The other roles' parameters need no gradient."""
        for parameter in idle:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in idle:
                parameter.requires_grad = True

    def probing(self, network: nn.Module) -> AbstractContextManager[Any]:
        """Surrounds a backward pass through part of `network`, whose graph is kept for the real one."""
        return nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Skips gradient sync on all but the last micro-batch."""
        return nullcontext()

    def update(self, module: LightningModule, trainee: Trainee, rate: float, counted: bool) -> float:
        """Clip, step unless the gradient is not finite, and return its norm.

        Lightning's `global_step` counts only the steps that are `counted`, so that it counts iterations.
        """
        listed: Any = module.optimizers()
        optimizers = listed if isinstance(listed, list) else [listed]
        optimizer = next(each for each in optimizers if each.param_groups[0]["role"] == trainee.name)
        self._clipped, self._limit = [], trainee.optim.clip or float("inf")
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("lr_factor", 1)
            if module.global_step >= group["start"]:
                self._clipped += group["params"]
        # Some strategies give an unused parameter a zero gradient and others none. Adam tells the two apart.
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._clipped]
        module.zero_grad()
        for parameter, gradient in zip(self._clipped, gradients, strict=True):
            parameter.grad = gradient
        self._step(module, optimizer, counted)
        return self._norm

    def _step(self, module: LightningModule, optimizer: Any, counted: bool) -> None:
        with torch.autocast(module.device.type, enabled=False):
            if counted:
                optimizer.step()
            else:
                module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)

    def clip(self, module: LightningModule) -> None:
        """Called inside the step, once any loss scale is undone."""
        norm: Any = torch.nn.utils.clip_grad_norm_(self._clipped, self._limit)
        self._norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        if not self._norm < float("inf"):
            module.zero_grad()


def on_rank_zero(strategy: Strategy, decide: Callable[[], T]) -> T:
    """Run `decide` on rank 0, and give every rank its result, or its refusal."""
    try:
        outcome: Any = decide() if strategy.is_global_zero else None
    except UserError as error:
        outcome = UserError(str(error))
    if isinstance(outcome := strategy.broadcast(outcome), UserError):
        raise outcome
    return outcome


def hooks_of(strategy: Strategy) -> StrategyHooks:
    if isinstance(strategy, StrategyHooks):
        return strategy
    if isinstance(strategy, SingleDeviceStrategy):
        return StrategyHooks()
    name = type(strategy).__name__
    ours = "DeepSpeed" if "DeepSpeed" in name else "DDP" if "DDP" in name else "FSDP"
    raise UserError(f"Lightning's {name} cannot train a regime correctly; use strategy=lightning_video.engine.{ours}()")
