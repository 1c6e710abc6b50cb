"""The Helios transformer as the engine runs it."""

from typing import Any

from torch import nn

from lightning_video.backbones.base import Backbone
from lightning_video.backbones.helios.lean import make_lean
from lightning_video.backbones.helios.trainer_files import read_helios_checkpoint
from lightning_video.core.files import absolute


class HeliosBackbone(Backbone):
    takes_plan = True

    def prepare(self, network: nn.Module) -> None:
        make_lean(network)

    def trainer_config(self, checkpoint_path: str) -> dict[str, Any]:
        return read_helios_checkpoint(absolute(checkpoint_path)).config
