"""What the engine asks of a kind of network. It knows no concrete one."""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from lightning_video.backbones.recompute import Budget
from lightning_video.core.errors import UserError

# By the name of the network's class, which is `_class_name` in its config. Any other runs as it is.
_BACKBONES = {
    "HeliosTransformer3DModel": "lightning_video.backbones.helios.backbone.HeliosBackbone",
    "AutoencoderKLWan": "lightning_video.backbones.codec.VaeBackbone",
    "VQModel": "lightning_video.backbones.codec.VaeBackbone",
}


class Plan:
    """How one role runs the blocks."""

    def __init__(self, budget: Budget, compiled: bool, exact_padding: bool) -> None:
        self.budget, self.compiled = budget, compiled
        self.exact_padding = exact_padding  # false where dropout makes the text's padding rows differ


class Backbone:
    takes_plan: ClassVar[bool] = False  # whether its calls take a `Plan`, and so can be compiled or partly recomputed

    def prepare(self, network: nn.Module) -> None:
        """Change how the network runs, but none of its modules or weights."""

    def trainer_config(self, checkpoint_path: str) -> dict[str, Any]:
        """What a checkpoint of the model's own trainer changes in its config."""
        raise UserError("checkpoint_path is for Helios transformers; remove it")


def backbone_of(config: Mapping[str, Any]) -> Backbone:
    path = _BACKBONES.get(config.get("_class_name", ""))
    return Backbone() if path is None else pkgutil.resolve_name(path)()
