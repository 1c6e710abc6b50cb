"""What a LoRA file adds to a model: merged into weights as they are read, or added while a network runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.weights.lora import LoraFile, delta

Read = Callable[[], Tensor]


class Factors(NamedTuple):
    """A layer's weight gains scale * up @ down."""

    down: Read
    up: Read
    scale: float
    rank: int

    def change(self) -> Tensor:
        return delta(self.down().float(), self.up().float(), self.scale)

    def scaled_up(self) -> Tensor:
        return self.scale * self.up().float()


class Difference(NamedTuple):
    """A plain addition to a tensor."""

    read: Read
    scale: float
    key: str  # its name in a file for ComfyUI

    def change(self) -> Tensor:
        return self.scale * self.read().float()


def _plus(read: Read, change: Read) -> Tensor:
    return read().float() + change()


class Patch(NamedTuple):
    """A LoRA file under a network's own names, with its alpha and strength in the scales."""

    file: LoraFile
    factors: Mapping[str, Factors]  # by layer
    differences: Mapping[str, Difference]  # by tensor
    continued: bool = False  # whether it is the part that stays frozen of a LoRA that a run goes on training

    def scaled(self, strength: float) -> "Patch":
        return self._replace(
            factors={name: each._replace(scale=strength * each.scale) for name, each in self.factors.items()},
            differences={name: each._replace(scale=strength * each.scale) for name, each in self.differences.items()},
        )

    def inside(self, prefix: str) -> "Patch":
        """Return the part whose names begin with `prefix`, without that prefix."""
        factors, differences = (
            {name.removeprefix(prefix): each for name, each in part.items() if name.startswith(prefix)}
            for part in (self.factors, self.differences)
        )
        return self._replace(factors=factors, differences=differences)  # type: ignore[arg-type]

    def changes(self) -> Iterator[tuple[str, Factors | Difference]]:
        """Yield each change with the name of the tensor that it is added to."""
        yield from ((f"{layer}.weight", each) for layer, each in self.factors.items())
        yield from self.differences.items()

    def stored(self) -> dict[str, Read]:
        """Return the file's own tensors, under names that also tell their scales."""
        found = {f"{each.scale}.{name}": each.read for name, each in self.differences.items()}
        for layer, (down, up, scale, _) in self.factors.items():
            found |= {f"{layer}.lora_A": down, f"{scale}.{layer}.lora_B": up}
        return found

    def adapter(self) -> dict[str, Read]:
        """Return the factors as an adapter of scale 1."""
        sides = ((layer, {"A": each.down, "B": each.scaled_up}) for layer, each in self.factors.items())
        return {f"{layer}.lora_{side}.weight": read for layer, reads in sides for side, read in reads.items()}

    def merged(self, tensors: Mapping[str, Read]) -> dict[str, Read]:
        result = dict(tensors)
        for name, each in self.changes():
            result[name] = partial(_plus, result[name], each.change)
        return result


def _add_to_output(term: Callable[[Tensor], Tensor], _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + term(inputs[0]).to(output.dtype)


def _term(name: str, change: Factors | Difference, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return what a change to a linear layer adds to its output. The tensors keep the type that they are stored in."""
    if isinstance(change, Factors):
        down, up = change.down().to(device), change.up().to(device)
        return lambda x: F.linear(change.scale * F.linear(x, down.to(x.dtype)), up.to(x.dtype))
    value = change.read().to(device)
    return lambda x: change.scale * (value.to(x.dtype) if name == "bias" else F.linear(x, value.to(x.dtype)))


def _cover(name: str, change: Tensor, module: nn.Module, _: Any) -> None:
    """Hide a parameter behind its changed value. An entry of `vars` is found before a parameter of the same name."""
    vars(module)[name] = (getattr(module, name).float() + change).to(getattr(module, name).dtype)


def _uncover(name: str, module: nn.Module, *_: Any) -> None:
    vars(module).pop(name, None)


@contextmanager
def applied(network: nn.Module, patch: Patch, device: torch.device) -> Iterator[None]:
    """Add a patch through hooks. No weight is written, so the weights may be sharded, offloaded or quantised."""
    with ExitStack() as hooks:
        for tensor, change in patch.changes():
            path, _, name = tensor.rpartition(".")
            module = network.get_submodule(path)
            if isinstance(plain := getattr(module, "base_layer", module), nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(_add_to_output, _term(name, change, device))))
            else:
                hooks.enter_context(plain.register_forward_pre_hook(partial(_cover, name, change.change().to(device))))
                hooks.enter_context(
                    plain.register_forward_hook(partial(_uncover, name), prepend=True, always_call=True)
                )
        yield
