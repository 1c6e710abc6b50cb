"""The hooks through which each strategy places weights and steps optimizers, so that regimes need not know it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from lightning_video.backbones.base import kind_of
from lightning_video.core.checkpoint_file import Piece, Sharded, whole
from lightning_video.core.errors import UserError, about
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role

T = TypeVar("T")
Read = Callable[[str, torch.Size], Tensor]  # a parameter's name and shape -> its starting value
IN_BACKGROUND = {"background": True}  # `storage_options` with which a sharded save returns before it is written


class Restored(NamedTuple):
    """A rank's shard, the parameter that it is sharded like, and the full tensor to fill it from."""

    local: Tensor
    like: nn.Parameter
    saved: Tensor | Sharded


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
        """Return the optimizer's parameter groups, each tagged with its role and the step at which it starts."""
        parts = ((self.network, 0), (self.heads, self.heads_start))
        return [
            g | {"role": self.name, "start": start} for part, start in parts if part for g in self.optim.groups(part)
        ]


def fill(network: nn.Module, read: Read, prefix: str = "") -> None:
    """Materialise the parameters that are still on the meta device, with values from `read`."""
    for name, on_meta in list(network.named_parameters()):
        if on_meta.is_meta:
            owner, _, attribute = name.rpartition(".")
            value = read(prefix + name, on_meta.shape).to(on_meta.dtype, copy=True)
            setattr(network.get_submodule(owner), attribute, nn.Parameter(value, on_meta.requires_grad))


def blocks_of(network: nn.Module) -> dict[str, nn.Module]:
    """Return the repeated blocks of a diffusers model by name. They are sharded one by one."""
    kinds = getattr(network, "_repeated_blocks", None) or ()
    return {name: module for name, module in network.named_modules() if type(module).__name__ in kinds}


class Weights(NamedTuple):
    """The size of some parameters in bytes: all of them, and those that train."""

    all: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> "Weights":
        sizes = [(p.nbytes, p.requires_grad) for p in parameters]
        return cls(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


class Sizes(NamedTuple):
    """A network's weights, in the units that strategies gather."""

    whole: Weights
    block: Weights  # the largest block
    rest: Weights  # outside the blocks
    layer: Weights  # the largest layer

    @classmethod
    def of(cls, network: nn.Module) -> "Sizes":
        blocks = [Weights.of(block.parameters()) for block in blocks_of(network).values()]
        total = Weights.of(network.parameters())
        rest = Weights(total.all - sum(b.all for b in blocks), total.trained - sum(b.trained for b in blocks))
        layer = max(Weights.of(module.parameters(recurse=False)) for module in network.modules())
        return cls(total, max(blocks, default=Weights(0, 0)), rest, layer)


class Buffers(NamedTuple):
    """Bytes that a strategy adds for each device."""

    kept: float = 0
    passing: float = 0  # only during forward and backward passes
    host: float = 0


class StrategyHooks:
    """The single-device hooks, which each of our strategies inherits and overrides."""

    shards = False  # whether a rank holds only part of the weights or the optimizer
    reads_rows = False  # whether `place` wants its values on the host, and moves only this rank's rows
    sequence = 1  # the ranks of a replica, which read the same batch and split its tokens
    replica_group: Any = None  # a process group with one rank of each replica; None is all ranks

    @property
    def ranks(self) -> int:
        return int(getattr(self, "world_size", 1))

    def of_rank_zero(self, value: T) -> T:
        return self.broadcast(value) if isinstance(self, Strategy) and self.ranks > 1 else value

    def replicas(self, ranks: int) -> int:
        """Return the number of different batches that `ranks` ranks read in a step."""
        if ranks % self.sequence:
            raise UserError(
                f"strategy.sequence={self.sequence} does not divide the number of devices, which is {ranks}; "
                f"set trainer.devices to a multiple of {self.sequence}, or lower strategy.sequence"
            )
        return ranks // self.sequence

    def check(self, roles: Mapping[str, Role], part: str) -> None:
        """Refuse what this strategy cannot train. `part` is the networks' folder in a diffusers pipeline."""
        for name, role in roles.items() if self.sequence > 1 else ():
            with about(f"regime.{name}"):
                if role.own or not kind_of(role.architecture(part).config()).has_lean_pass:
                    raise UserError("only a Wan or Helios transformer can split its tokens; set strategy.sequence=1")
                if not role.lean:
                    raise UserError("strategy.sequence splits tokens in the lean pass; remove lean=false")

    def layout(self, ranks: int) -> str:
        """Name the optimizer state's layout. A run can be resumed under any strategy with the same one."""
        return "one device, ddp or fsdp"

    def shares(self, devices: int, nodes: int) -> dict[str, float]:
        """Return the fraction of each sharded kind of memory that one device holds, for the memory estimate."""
        return {}

    def buffers(self, networks: Sequence[Sizes], devices: int, nodes: int) -> Buffers:
        """Return the memory that the strategy needs beyond those fractions, for the memory estimate."""
        return Buffers()

    def place(self, network: nn.Module, read: Read) -> None:
        """Give a network on the meta device its weights."""
        fill(network, read)

    def local(self, parameter: nn.Parameter) -> Tensor:
        """Return this rank's shard of a parameter."""
        return parameter.detach()

    def stored(self, local: Tensor, like: nn.Parameter) -> Tensor | Piece:
        """Return the checkpoint entry for a local tensor that is sharded `like` this parameter."""
        return local

    def restore(self, entries: Iterable[Restored]) -> None:
        """Fill each shard with its part of the saved tensor."""
        for local, _, saved in entries:
            local.copy_(whole(saved))

    def is_saving(self) -> bool:
        """Whether any rank is still writing a checkpoint in the background. Every rank must ask at the same point."""
        return False

    def finish_saving(self) -> None:
        """Wait for that checkpoint, and raise if it could not be written."""

    def release(self) -> None:
        """Drop gathered copies of parameters, before their shards are changed."""

    def make_optimizers(self, trainees: Sequence[Trainee]) -> list[torch.optim.Optimizer]:
        return [trainee.optim.build(trainee.groups()) for trainee in trainees]

    @contextmanager
    def phase(self, idle: Sequence[nn.Parameter]) -> Iterator[None]:
        """Freeze the other roles' parameters, `idle`, during one role's update."""
        for parameter in idle:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in idle:
                parameter.requires_grad = True

    def split_tokens(self) -> AbstractContextManager[Any]:
        """Wrap network calls that all ranks of a replica make together, each on its part of the tokens."""
        return nullcontext()

    def probing(self, network: nn.Module) -> AbstractContextManager[Any]:
        """Wrap an extra backward pass through part of `network`, whose graph is kept for the real one."""
        return nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Skip gradient sync. It wraps all but the last micro-batch."""
        return nullcontext()

    def update(self, module: LightningModule, trainee: Trainee, rate: float, counted: bool) -> float:
        """Clip the gradient, step the optimizer unless the gradient is not finite, and return its norm.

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
        """Clip the gradient and record its norm. This runs inside the step, after any loss scale is undone."""
        norm: Any = torch.nn.utils.clip_grad_norm_(self._clipped, self._limit)
        self._norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        if not self._norm < float("inf"):
            module.zero_grad()


def on_rank_zero(strategy: Strategy, decide: Callable[[], T]) -> T:
    """Run `decide` on rank 0, and broadcast its result or its `UserError` to every rank."""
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
