"""Low-rank adapters, from peft: several on one frozen base, chosen for each call."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Annotated, Any, Literal

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from pydantic import BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, option

ALL_LINEAR = "all-linear"


def belongs(name: str, endings: Iterable[str]) -> bool:
    """Whether this is a layer or tensor with one of these endings, or lies inside such a layer."""
    return any(f".{ending}." in f".{name}." for ending in endings)


def delta(down: Tensor, up: Tensor, scale: float) -> Tensor:
    return scale * (up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])


class _CausalConv(lora.Conv3d):
    """LoRA for Wan's causal convolution, which pads and caches its input, so `lora_A` must be causal too."""

    base_layer: Any

    def update_layer(self, adapter_name: str, r: int, *args: Any, **kwargs: Any) -> None:
        """Add an adapter. peft builds it from the base layer's class, so a plain convolution stands in."""
        base = self.base_layer
        self.base_layer = nn.Conv3d(base.in_channels, base.out_channels, base.kernel_size, device="meta")
        super().update_layer(adapter_name, r, *args, **kwargs)
        self.base_layer = base
        with torch.device("meta"):
            down = self.lora_A[adapter_name] = WanCausalConv3d(base.in_channels, r, base.kernel_size, base.stride)
        down.bias, down._padding = None, base._padding

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.base_layer(x, *args, **kwargs)
        for name in set(self.active_adapters) & set(self.lora_A):
            result = result + self.scaling[name] * self.lora_B[name](
                self.lora_A[name](self.lora_dropout[name](x), *args, **kwargs)
            )
        return result


@option
class LoraFile:
    """A LoRA in the layout of diffusers, ComfyUI or kohya. It may be written `<path>` or `<path>:<strength>`."""

    path: Location  # a .safetensors file, or the folder of an exported LoRA
    strength: float = 1.0  # the factor on all that it adds
    # Which of a model's two experts it is for. By default the one that the file names, with high or low.
    expert: Literal["high", "low", "both"] | None = None


def _spelt_out(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    short = re.fullmatch(r"(.+):\s*(-?\d*\.?\d+)", path := os.fspath(given))
    return {"path": short[1], "strength": short[2]} if short else {"path": path}


def _listed(given: Any) -> Any:
    return [_spelt_out(each) for each in (given if isinstance(given, list | tuple) else filter(None, [given]))]


LoraFiles = Annotated[tuple[LoraFile, ...], BeforeValidator(_listed)]


@option
class Lora:
    """Train a low-rank adapter and leave the weights themselves frozen."""

    rank: Count = 8  # the rank of each adapter
    alpha: Positive | None = None  # the adapter is scaled by alpha / rank; equal to the rank by default
    # Endings of layer names, such as "attn1.to_q". "all-linear" is the default: every linear layer, or a VAE's every
    # convolution.
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    exclude: tuple[str, ...] = ()  # endings of layer names that get no adapter after all
    full: tuple[str, ...] = ()  # endings of layer names, such as "norm_q" or "patch_mid", that are trained in full
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # dropout on the adapter's input
    # A LoRA file to go on training, or one for each expert. Its layers join the targets, and its rank holds if higher.
    weights: Location | tuple[Location, ...] | None = None

    @property
    def files(self) -> list[LoraFile]:
        return [
            LoraFile(path=path) for path in ([self.weights] if isinstance(self.weights, str) else self.weights or ())
        ]

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def layers(self, network: nn.Module, trains: Callable[[str], bool] = lambda name: True) -> list[str]:
        """List the layers to adapt in a network without adapters, ignoring those for which `trains` is false."""
        kinds = {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Conv3d)}
        kinds = {name: m for name, m in kinds.items() if "_loras." not in name and trains(name)}
        usual = [name for name, m in kinds.items() if isinstance(m, nn.Linear)] or list(kinds)
        targets = self.targets or (ALL_LINEAR,)
        weighted = [name for name, _ in network.named_parameters() if trains(name)]
        for field, endings, names in (
            ("targets", targets, kinds),
            ("exclude", self.exclude, kinds),
            ("full", self.full, weighted),
        ):
            for ending in set(endings) - {ALL_LINEAR}:
                if not any(belongs(name, [ending]) for name in names):
                    kind = "" if field == "full" else "linear or convolution "
                    raise UserError(f"lora.{field}: no {kind}layer ends in '{ending}'; remove or correct it")
        chosen = [name for name in kinds if belongs(name, targets) or (ALL_LINEAR in targets and name in usual)]
        if not (layers := [name for name in chosen if not belongs(name, self.exclude + self.full)]):
            raise UserError("lora.exclude and lora.full leave no layer for the adapter; name fewer")
        return layers

    def inject(self, network: nn.Module, name: str, layers: list[str]) -> None:
        """Add the adapter without initialising it. This freezes the network's other adapters."""
        config = LoraConfig(
            r=self.rank, lora_alpha=self.alpha or self.rank, target_modules=layers, lora_dropout=self.dropout
        )
        config._register_custom_module({WanCausalConv3d: _CausalConv})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            inject_adapter_in_model(config, network, name, low_cpu_mem_usage=True)


def _added(up: Any, low: Tensor, onto: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Run `lora_B`, adding the scaled result to `onto` in the same matmul."""
    return F.linear(low, up.weight) if onto is None else torch.addmm(onto, low, up.weight.T, alpha=scale)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """Replace peft's forward for a linear layer. It names no adapter, so one compiled graph serves every role."""
    if layer.chosen is None:
        return torch.as_tensor(layer.base_layer(x))
    (dropout, down, up, scale), rows = layer.chosen, x.flatten(0, -2)
    return torch.as_tensor(up(down(dropout(rows)), layer.base_layer(rows), scale).unflatten(0, x.shape[:-1]))


def _chosen(layer: Any, name: str) -> tuple[nn.Module, nn.Module, nn.Module, float] | None:
    if name not in layer.lora_A:
        return None
    return layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]


class Adapters:
    """Selects a network's active adapter.

    peft's own `set_adapter` also flips `requires_grad`, which silently zeroes the gradient of a role whose backward
    pass is still to come, and breaks DDP and FSDP.
    """

    def __init__(self, network: nn.Module) -> None:
        self.layers = [module for module in network.modules() if isinstance(module, BaseTunerLayer)]
        for layer in self.layers:
            if type(layer) is lora.Linear:
                layer.forward = MethodType(_adapted, layer)
                for up in layer.lora_B.values():
                    up.forward = MethodType(_added, up)
        names = {"", *(name for layer in self.layers for name in layer.lora_A)}
        self._choices = {name: [_chosen(layer, name) for layer in self.layers] for name in names}
        self.active = [""]
        self._set([])

    def _set(self, names: list[str]) -> None:
        """Activate the one adapter in `names`, or none if it is empty."""
        if names != self.active:
            self.active, (name,) = names, names or [""]
            for layer, chosen in zip(self.layers, self._choices[name], strict=True):
                vars(layer).update(_active_adapter=names, chosen=chosen)

    @contextmanager
    def use(self, names: list[str]) -> Iterator[None]:
        before = self.active
        self._set(names)
        try:
            yield
        finally:
            self._set(before)

    @contextmanager
    def scaled(self, name: str, strength: float) -> Iterator[None]:
        """Multiply all that one adapter adds by `strength`."""
        before = [(layer, layer.scaling[name]) for layer in self.layers if name in layer.lora_A]

        def set_strength(factor: float) -> None:
            for layer, scale in before:
                layer.scaling[name] = factor * scale
            self._choices[name] = [_chosen(layer, name) for layer in self.layers]

        set_strength(strength)
        try:
            yield
        finally:
            set_strength(1.0)

    def checkpointed(self, block: nn.Module, *args: Any) -> Any:
        """Run a block with gradient checkpointing, so that it is recomputed with the adapter that is active now."""
        names = self.active

        def run(*inputs: Any) -> Any:
            with self.use(names):
                return block(*inputs)

        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)


def merged(
    base: Mapping[str, Callable[[], Tensor]], adapter: Mapping[str, Callable[[], Tensor]], scale: float
) -> dict[str, Callable[[], Tensor]]:
    """Return readers of `base` with an adapter's `<layer>.lora_A.weight` and `<layer>.lora_B.weight` merged in.

    Its other tensors were trained in full, and replace the base's.
    """
    base = {**base, **{name: read for name, read in adapter.items() if ".lora_" not in name}}

    def read(layer: str) -> Tensor:
        down, up = (adapter[f"{layer}.lora_{side}.weight"]().float() for side in "AB")
        return base[f"{layer}.weight"]().float() + delta(down, up, scale)

    layers = [name.removesuffix(".lora_A.weight") for name in adapter if name.endswith(".lora_A.weight")]
    return {**base, **{f"{layer}.weight": partial(read, layer) for layer in layers}}


def folded(adapters: Sequence[tuple[Mapping[str, Callable[[], Tensor]], float]]) -> dict[str, Tensor]:
    """Combine (adapter, scale) pairs into one adapter of scale 1. Zero padding gives all layers one rank."""
    result, ranks = {}, [max(len(read()) for name, read in each.items() if ".lora_A." in name) for each, _ in adapters]
    for index, (tensors, scale) in enumerate(adapters):
        for name, read in tensors.items():
            value, dim = (read().float(), 0) if ".lora_A." in name else (scale * read().float(), 1)
            if name not in result:
                result[name] = value.new_zeros(*value.shape[:dim], sum(ranks), *value.shape[dim + 1 :])
            result[name].narrow(dim, sum(ranks[:index]), value.shape[dim]).copy_(value)
    return result
