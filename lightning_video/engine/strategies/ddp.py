"""Data parallelism: every rank holds everything."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_video.core.option import Count, Positive, described
from lightning_video.engine.checkpoint_io import OneFile
from lightning_video.engine.strategies.parallel import ParallelHooks
from lightning_video.engine.strategy_hooks import Buffers, Sizes, on_rank_zero


class DDP(ParallelHooks, DDPStrategy):
    """Distributed data parallel: every rank holds the whole model, and gradients are averaged.

    Args:
        sequence: Ranks that share each sample of a Wan or Helios model, and each hold a part of its tokens.
        timeout: Seconds that a rank waits for the others before the run fails.
    """

    @described
    def __init__(self, *, sequence: Count = 1, timeout: Positive = 1800) -> None:
        # Each role is unused in the other's update. Every buffer is alike on all ranks, BatchNorm's included.
        super().__init__(timeout=timedelta(seconds=timeout), find_unused_parameters=True, broadcast_buffers=False)
        self.sequence = sequence

    def setup_environment(self) -> None:
        super().setup_environment()
        self.setup_groups()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write on rank 0, and raise on every rank if that fails."""
        on_rank_zero(self, lambda: OneFile().save_checkpoint(checkpoint, filepath))

    def buffers(self, networks: Sequence[Sizes], devices: int, nodes: int) -> Buffers:
        """Count DDP's buckets, which hold a copy of the gradients."""
        return Buffers(kept=sum(network.whole.trained for network in networks))

    def phase(self, idle: Sequence[nn.Parameter]) -> Any:
        """Freeze nothing, because DDP fixes the parameters that it reduces when it wraps the model."""
        return nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.block_backward_sync()
