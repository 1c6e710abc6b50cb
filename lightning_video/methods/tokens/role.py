"""A token transformer's role in one stage: the config that the stage gives it, how it starts and what trains."""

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
    """Regimes make one from the `Role` that they are given."""

    changes: dict[str, Any]  # to the config of the model or the weights
    seed: int

    @classmethod
    def of(cls, role: Role, changes: dict[str, Any], seed: int) -> "StagedRole":
        return cls(**{f.name: getattr(role, f.name) for f in dataclasses.fields(Role)}, changes=changes, seed=seed)

    def architecture(self, part: str) -> Architecture:
        return Stock(super().architecture(part).config() | self.changes, part)

    def start(self, part: str) -> Stored:
        """Only an image model gets a new temporal channel. One that is there is kept."""
        stored, config = super().start(part), self.architecture(part).config()
        if stored.config["stage"] != IMAGE or config["stage"] == IMAGE:
            return stored
        check_names(build_on_meta(Stock(stored.config, part)), stored.tensors)
        return Stored(config, {**stored.tensors, **temporal_start(config, stored.tensors, self.seed)})

    def trains(self, name: str) -> bool:
        return self.changes["stage"] == IMAGE or is_temporal(name)
