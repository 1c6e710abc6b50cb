"""FSDP2: weights, gradients and optimizer states are split over the ranks, and gathered a block at a time."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_video.core.checkpoint_file import Piece, converted, whole
from lightning_video.core.option import Count, Positive, described
from lightning_video.engine.strategies.sharded import ShardingHooks
from lightning_video.engine.strategy_hooks import Buffers, Read, Sizes, blocks_of


def _distributed(value: Tensor, like: Any) -> DTensor:
    """Shard `value` like a parameter, without communication, since every rank has read all of it."""
    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


class FSDP(ShardingHooks, ModelParallelStrategy):
    """FSDP2. Mixed precision is autocast, since FSDP's own policy would round timesteps and rotary tables.

    Args:
        hybrid: Shard within each node and replicate across nodes, so that only gradients cross the network.
        sequence: Ranks that share each sample of a Wan or Helios model, and each hold a part of its tokens.
        timeout: Seconds that a rank waits for the others before the run fails.
    """

    @described
    def __init__(self, *, hybrid: bool = False, sequence: Count = 1, timeout: Positive = 1800) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timedelta(seconds=timeout))
        self.hybrid, self.sequence = hybrid, sequence

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes  # by default a node would share its data
        super().setup_environment()
        self.setup_groups()
        # A mesh that makes its own groups gives them torch's default timeout.
        kind, ranks = self.root_device.type, torch.arange(self.world_size, device="cpu")
        if self.hybrid:
            node, across = self.rows_and_columns(self.num_processes)
            grid, names = ranks.view(self.num_nodes, -1), ("replicate", "shard")
            self.mesh = DeviceMesh.from_group([across, node], kind, grid, mesh_dim_names=names)
        else:
            self.mesh = DeviceMesh.from_group(self.own_group([ranks.tolist()]), kind, mesh_dim_names=("shard",))

    @property
    def writers(self) -> int:
        return self.mesh.shape[-1]

    def shares(self, devices: int, nodes: int) -> dict[str, float]:
        ranks = devices if self.hybrid else devices * nodes
        return dict.fromkeys(("frozen", "trained", "gradients", "optimizer", "averages"), 1 / ranks)

    def buffers(self, networks: Sequence[Sizes], devices: int, nodes: int) -> Buffers:
        """Count the gathered weights and unscattered gradients of two blocks, and of all outside the blocks."""
        return Buffers(passing=max(sum(network.rest) + 2 * sum(network.block) for network in networks))

    def place(self, network: nn.Module, read: Read) -> None:
        for unit in (*blocks_of(network).values(), network):
            # A root that stayed gathered after a pass without gradient would silently train on stale weights.
            sharded = fully_shard(unit, mesh=self.mesh, reshard_after_forward=True)
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # not in every supported torch
            sharded.set_reduce_scatter_unused_params(True)
        on_meta = network.named_parameters()
        network.load_state_dict(
            {n: _distributed(read(n, p.shape).to(p.dtype), p) for n, p in on_meta}, assign=True, strict=False
        )

    def local(self, parameter: Any) -> Tensor:
        return torch.as_tensor(parameter.detach().to_local())

    def stored(self, local: Tensor, like: nn.Parameter) -> Piece:
        return Piece(local, like.shape)

    def share(self, whole: Tensor, like: nn.Parameter) -> Tensor:
        return _distributed(whole, like).to_local()

    def phase(self, idle: Sequence[nn.Parameter]) -> Any:
        """Freeze nothing, because FSDP fixes a unit's gradient dtypes at its first pass."""
        return nullcontext()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return the state in a plain optimizer's layout. torch's helper would step an unused optimizer."""
        return dict(
            converted(optimizer.state_dict(), lambda v: Piece(v.to_local(), v.shape) if isinstance(v, DTensor) else v)
        )

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                like = parameters[index]
                optimizer.state[like] = {
                    k: v.to(like.device, copy=True) if k == "step" else _distributed(whole(v).clone(), like)
                    for k, v in state.items()
                }
