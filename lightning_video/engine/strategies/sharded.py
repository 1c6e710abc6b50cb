"""The base of the two sharding strategies: each rank saves and loads its own part of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy

from lightning_video.core.checkpoint_file import read_checkpoint
from lightning_video.core.errors import UserError
from lightning_video.core.files import discard
from lightning_video.engine.role import Role
from lightning_video.engine.strategies.parallel import ParallelHooks
from lightning_video.engine.strategies.shard_files import Save
from lightning_video.engine.strategy_hooks import IN_BACKGROUND


class ShardingHooks(ParallelHooks):
    shards = True
    lightning_module: Any
    lightning_restore_optimizer = True
    _saving: Save | None = None

    def check(self, roles: Mapping[str, Role], part: str) -> None:
        super().check(roles, part)
        for name, role in roles.items():
            if role.offload:
                raise UserError(f"regime.{name}.offload keeps whole blocks on the host; remove it, or use strategy=ddp")
            if role.is_quantised:
                raise UserError(
                    f"{role.frozen_dtype} weights cannot be sharded; set regime.{name}.frozen_dtype=bfloat16 or use ddp"
                )
            if role.optim and (role.optim.kind == "prodigy" or role.optim.kind.endswith("8bit")):
                raise UserError(f"{role.optim.kind} cannot step sharded weights; set regime.{name}.optim.kind=adamw")

    def setup_groups(self) -> None:
        """Also connect the group for saving, so that nodes which gloo cannot join fail before they have trained."""
        super().setup_groups()
        self._savers = self.own_group([range(self.world_size)], "gloo")

    @property
    def writers(self) -> int:
        """The number of ranks, from rank 0 on, that hold one full copy between them."""
        raise NotImplementedError

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the state of all but the networks, which the regime saves shard by shard."""
        children = ((name, child) for name, child in self.lightning_module.named_children() if name != "networks")
        return {key: value for name, child in children for key, value in child.state_dict(prefix=f"{name}.").items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if checkpoint["state_dict"]:
            self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=False)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        assert isinstance(self, ParallelStrategy)
        self.finish_saving()
        self._saving = Save(checkpoint, Path(filepath), self, self.writers, self._savers)
        if storage_options != IN_BACKGROUND:
            self.finish_saving()

    def is_saving(self) -> bool:
        assert isinstance(self, ParallelStrategy)
        if self._saving is None:
            return False
        writing = torch.tensor(int(not self._saving.future.done()), device=self.root_device)
        return bool(self.reduce(writing, reduce_op="max"))

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(checkpoint_path))

    def remove_checkpoint(self, filepath: Any) -> None:
        assert isinstance(self, ParallelStrategy)
        if self.is_global_zero:
            discard(Path(filepath))
