"""A token transformer's role in one stage: its config, its initial weights and which parameters train."""

import dataclasses
from typing import Any

from lightning_video.backbones.architecture import Architecture, Stock, build_on_meta, check_names
from lightning_video.backbones.stored import Stored
from lightning_video.core.option import option
from lightning_video.engine.role import Role
from lightning_video.methods.tokens.layout import IMAGE
from lightning_video.methods.tokens.transformer import is_temporal, temporal_start


@option
class StagedRole(Role):
    """A `Role` adapted to one stage. Regimes make it from the `Role` that they are given."""

    changes: dict[str, Any]  # overrides of the model's or the weights' config
    seed: int

    @classmethod
    def of(cls, role: Role, changes: dict[str, Any], seed: int) -> "StagedRole":
        return cls(**{f.name: getattr(role, f.name) for f in dataclasses.fields(Role)}, changes=changes, seed=seed)

    def architecture(self, part: str) -> Architecture:
        return Stock(super().architecture(part).config() | self.changes, part)

    def start(self, part: str) -> Stored:
        """Add a new temporal channel to an image model's weights. Weights that already have one keep it."""
        stored, config = super().start(part), self.architecture(part).config()
        if stored.config["stage"] != IMAGE or config["stage"] == IMAGE:
            return stored
        check_names(build_on_meta(Stock(stored.config, part)), stored.tensors)
        return Stored(config, {**stored.tensors, **temporal_start(config, stored.tensors, self.seed)})

    def trains(self, name: str) -> bool:
        return self.changes["stage"] == IMAGE or is_temporal(name)
