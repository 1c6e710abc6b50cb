"""Converting Wan to AnyFlow. The second time embedder starts as a copy of the first, so both times equal gives Wan."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_video.backbones.architecture import Architecture, Stock
from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.stored import Readers, read_config
from lightning_video.backbones.wan.architecture import WAN
from lightning_video.core.errors import UserError

ANYFLOW = "AnyFlowTransformer3DModel"


def anyflow_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the AnyFlow model that a Wan or AnyFlow one becomes."""
    if (name := config.get("_class_name")) not in (WAN, ANYFLOW):
        raise UserError(f"AnyFlow starts from a Wan model without history, and this is a {name}; use +experiment=rcm")
    if (backbone := backbone_of(config)).experts or "picture" in backbone.takes:
        raise UserError("AnyFlow's network has one expert and takes no picture; give Wan 2.1 T2V, or +experiment=rcm")
    return Stock({**config, "_class_name": ANYFLOW}, "transformer").config()


def _copy(read: Callable[[], Tensor]) -> Tensor:
    return read().clone()  # safetensors refuses to save tensors that share memory


def anyflow_tensors(wan: Readers) -> Readers:
    first = {name: read for name, read in wan.items() if ".time_embedder." in name}
    return {**wan, **{name.replace(".time_", ".delta_"): partial(_copy, read) for name, read in first.items()}}


class WithSecondTime(NamedTuple):
    """The AnyFlow architecture of a model, or else of some weights, which are read only when it is asked for."""

    model: Architecture | None
    weights: str | None

    def config(self) -> dict[str, Any]:
        return anyflow_config(self.model.config() if self.model else read_config(self.weights or "", "transformer"))

    def build(self) -> nn.Module:
        return Stock(self.config(), "transformer").build()
