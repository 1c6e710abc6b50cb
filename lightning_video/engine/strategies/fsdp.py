"""FSDP2: weights, gradients and optimizer states are split over the ranks, and gathered a block at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, cast

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightning_video.core.checkpoint_file import Piece, converted
from lightning_video.core.option import Count, Positive, described
from lightning_video.engine.strategies.shard_files import load_rows
from lightning_video.engine.strategies.sharded import ShardingHooks
from lightning_video.engine.strategy_hooks import Buffers, Read, Restored, Sizes, blocks_of

_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _unrounded(network: nn.Module) -> list[nn.Parameter]:
    """List the blocks' parameters that autocast leaves as they are, such as norms and modulation tables."""
    precise = set(getattr(network, "_keep_in_fp32_modules", None) or ())
    return [
        parameter
        for block in blocks_of(network).values()
        for name, layer in block.named_modules()
        if type(layer) not in _AUTOCAST or precise & set(name.split("."))
        for parameter in layer.parameters(recurse=False)
    ]


class FSDP(ShardingHooks, ModelParallelStrategy):
    """FSDP2. In bf16 it gathers the blocks' matrices in bf16. All that autocast would not round stays in fp32.

    Args:
        hybrid: Shard within each node and replicate across nodes, so that only gradients cross the network.
        sequence: Ranks that share each sample of a Wan or Helios model, and each hold a part of its tokens.
        timeout: Seconds that a rank waits for the others before the run fails.
    """

    reads_rows = True

    @described
    def __init__(self, *, hybrid: bool = False, sequence: Count = 1, timeout: Positive = 1800) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timedelta(seconds=timeout))
        self.hybrid, self.sequence = hybrid, sequence

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes  # by default a node would share its data
        super().setup_environment()
        self.setup_groups()
        # A mesh that makes its own groups gives them torch's default timeout.
        kind, names = self.root_device.type, ("replicate", "shard")
        if self.hybrid:
            node, across = self.rows_and_columns(self.num_processes)
            grid = torch.arange(self.world_size, device="cpu").view(self.num_nodes, -1)
            self.mesh = DeviceMesh.from_group([across, node], kind, grid, mesh_dim_names=names)
        else:
            self.mesh = DeviceMesh.from_group(cast(Any, torch.distributed.group.WORLD), kind, mesh_dim_names=names[1:])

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
        self._shard(network)
        placed = {}
        for name, like in network.named_parameters():
            placed[name] = cast(DTensor, torch.empty_like(like, device=self.root_device))
            load_rows([(placed[name], read(name, like.shape))])
        network.load_state_dict(placed, assign=True, strict=False)

    def _shard(self, network: nn.Module) -> None:
        """Make each block a unit, and the rest one more. A unit is gathered in one dtype."""
        rounds = self.precision_plugin.precision == "bf16-mixed" and not self.lightning_module.needs_fp32_weights
        policy = MixedPrecisionPolicy(torch.bfloat16 if rounds else None, torch.float32, cast_forward_inputs=False)
        unrounded = _unrounded(network) if rounds else []
        # A root that stayed gathered after a pass without gradient would silently train on stale weights.
        settings: dict[str, Any] = {"mesh": self.mesh, "reshard_after_forward": True}
        for block in blocks_of(network).values():
            fully_shard(block, mp_policy=policy, ignored_params=set(unrounded), **settings)
        # The root takes them as parameters that it shares with the blocks, and then needs no name for them.
        network.add_module("_unrounded", nn.ParameterList(unrounded))
        sharded = fully_shard(network, **settings)
        delattr(network, "_unrounded")
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # not in every supported torch
            sharded.set_reduce_scatter_unused_params(True)

    def local(self, parameter: Any) -> Tensor:
        return torch.as_tensor(parameter.detach().to_local())

    def stored(self, local: Tensor, like: nn.Parameter) -> Piece:
        return Piece(local, like.shape)

    def restore(self, entries: Iterable[Restored]) -> None:
        def viewed(local: Tensor, like: Any) -> DTensor:
            return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

        load_rows([(viewed(local, like), saved) for local, like, saved in entries])

    def phase(self, idle: Sequence[nn.Parameter]) -> Any:
        """Freeze nothing, because FSDP fixes a unit's gradient dtypes at its first pass."""
        return nullcontext()

    @contextmanager
    def probing(self, network: Any) -> Iterator[None]:
        """Gather the root, which holds the blocks' norms. Only a pass through the network's output would do so."""
        network.unshard()
        yield

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return the state in a plain optimizer's layout. torch's helper would step an unused optimizer."""
        return dict(
            converted(optimizer.state_dict(), lambda v: Piece(v.to_local(), v.shape) if isinstance(v, DTensor) else v)
        )

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs: list[tuple[Any, Any]] = []
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                like = parameters[index]
                optimizer.state[like] = own = {
                    k: v.to(like.device, copy=True) if k == "step" else torch.empty_like(like) for k, v in state.items()
                }
                pairs += [(own[key], state[key]) for key in state.keys() - {"step"}]
        load_rows(pairs)
