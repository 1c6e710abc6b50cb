"""Architectures: options that describe a network and build it, without weights."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from accelerate import init_empty_weights
from torch import Tensor, nn

from lightning_video.backbones.base import BACKBONES, VAES, kind_of
from lightning_video.core.errors import UserError

# The classes that each part of a diffusers folder may be. Ours are diffusers models too: ModelMixin with ConfigMixin.
_CLASSES = {
    "transformer": [f"diffusers.{name}" for name in BACKBONES],
    "predictor": ["lightning_video.methods.ldr.network.LDRModel"],
    "token_transformer": ["lightning_video.methods.tokens.transformer.TokenTransformerModel"],
    "vae": [f"diffusers.{name}" for name in VAES],
    "connectors": ["diffusers.LTX2TextConnectors"],
    "perceiver": ["lightning_video.methods.perceiver.encoder.PerceiverModel"],
    "still_vae": ["diffusers.AutoencoderKL", "diffusers.AutoencoderKLWan"],
    "unet": [
        "lightning_video.methods.removal.image.unets.MoebiusModel",
        "lightning_video.methods.removal.image.unets.TokenUNetModel",
    ],
}


@runtime_checkable
class Architecture(Protocol):
    def config(self) -> dict[str, Any]:
        """Return the network's diffusers config."""

    def build(self) -> nn.Module:
        """Build the network with freshly initialised weights."""


def class_of(config: Mapping[str, Any], part: str) -> Any:
    paths = {path.rpartition(".")[2]: path for path in _CLASSES[part]}
    if (found := config.get("_class_name")) not in paths:
        needed = " or ".join(paths)
        raise UserError(f"this holds a {found}, but a {needed} is needed; give another model or other weights")
    return pkgutil.resolve_name(paths[found])


class Stock:
    """The architecture that a diffusers config describes."""

    def __init__(self, config: Mapping[str, Any], part: str) -> None:
        self.kind = class_of(config, part)
        defaults = {name: p.default for name, p in inspect.signature(self.kind).parameters.items()}
        values = {name: config.get(name, default) for name, default in defaults.items()}
        self.values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        self.extra = kind_of(config).extra_config()

    def config(self) -> dict[str, Any]:
        return {"_class_name": self.kind.__name__, **self.values, **self.extra}

    def build(self) -> nn.Module:
        return kind_of(self.config()).build(lambda: self.kind(**self.values))

    def filled(self, tensors: Mapping[str, Callable[[], Tensor]]) -> nn.Module:
        """Build the network with these weights, frozen and in fp32."""
        network = build_on_meta(self)
        check_names(network, tensors)
        state = {name: tensors[name]().to(like.dtype) for name, like in network.state_dict().items()}
        network.load_state_dict(state, assign=True)
        return network.requires_grad_(False).eval()


class NetworkSize(Architecture):
    """The base of options that give a network's size. A subclass supplies `config`."""

    def build(self) -> nn.Module:
        name = f".{self.config()['_class_name']}"
        part = next(part for part, paths in _CLASSES.items() if any(path.endswith(name) for path in paths))
        return Stock(self.config(), part).build()


def build_on_meta(architecture: Architecture) -> nn.Module:
    """Build the network with its parameters on the meta device, and with real buffers."""
    with init_empty_weights(include_buffers=False):
        return architecture.build()


def check_names(network: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Refuse missing or surplus tensors, for which diffusers would only warn."""
    names = set(network.state_dict())
    for problem, found in (("lack", names - set(tensors)), ("have surplus", set(tensors) - names)):
        if found:
            listed = ", ".join(sorted(found)[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
            raise UserError(f"the weights {problem} tensors for their own config: {listed}; give a complete model")
