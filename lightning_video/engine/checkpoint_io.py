"""Writing checkpoints: under a temporary name, then published by rename. A write that fails is an error."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from lightning_video.core.checkpoint_file import (
    MAIN,
    Sharded,
    converted,
    read_checkpoint,
    shard_name,
    split,
    whole,
    write_file,
)
from lightning_video.core.errors import UserError
from lightning_video.core.files import discard, draft_of, publishing, remove


def _failure(path: Path, cause: str) -> UserError:
    return UserError(
        f"the checkpoint {path} could not be written ({cause}); free some space or correct the folder's "
        "permissions, then resume. Earlier checkpoints are intact"
    )


class OneFile(CheckpointIO):
    """Writes a checkpoint atomically as one file. Lightning's own writer swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with publishing(Path(path)) as draft:
                write_file(checkpoint, draft)
        except OSError as error:
            raise _failure(Path(path), error.strerror or str(error)) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        def own(value: Any) -> Any:
            return whole(value).clone() if isinstance(value, Tensor | Sharded) else value

        return dict(converted(read_checkpoint(Path(path)), own))

    def remove_checkpoint(self, path: Any) -> None:
        discard(Path(path))


def write_sharded(checkpoint: dict[str, Any], path: Path, strategy: ParallelStrategy, writers: int) -> None:
    """Write a checkpoint folder, with a shard from each of the first `writers` ranks. Call it on every rank."""
    path, draft = strategy.broadcast((path, draft_of(path)))
    (main, pieces), cause = split(checkpoint), None
    try:
        if strategy.global_rank < writers:
            draft.mkdir(parents=True, exist_ok=True)
            write_file(pieces, draft / shard_name(strategy.global_rank))
        if strategy.is_global_zero:
            write_file(main | {"shards": writers}, draft / MAIN)
    except OSError as error:
        cause = f"rank {strategy.global_rank}: {error.strerror or error}"
    causes: list[str | None] = [None] * strategy.world_size
    torch.distributed.all_gather_object(causes, cause)
    cause = next(filter(None, causes), None)
    if strategy.is_global_zero:
        try:
            if cause is None and not all((draft / shard_name(rank)).exists() for rank in range(writers)):
                cause = "rank 0 does not see every rank's shard, so the folder is not shared between the nodes"
            if cause is None:
                discard(path)
                draft.replace(path)
        except OSError as error:
            cause = error.strerror or str(error)
        remove(draft)
    if (cause := strategy.broadcast(cause)) is not None:
        raise _failure(path, cause)
