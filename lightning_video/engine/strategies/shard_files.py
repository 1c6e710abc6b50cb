"""Sharded checkpoints through `torch.distributed.checkpoint`, which saves in the background and loads each rank's rows.

Its own files have a pickled index and no verified checksums, so it gets a writer and a reader for our format.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.tensor import DTensor

from lightning_video.core.checkpoint_file import MAIN, Sharded, converted, shard_name, split, whole
from lightning_video.core.files import discard, draft_of, remove
from lightning_video.engine import checkpoint_io


def _completed(value: Any) -> torch.futures.Future[Any]:
    (future := torch.futures.Future[Any]()).set_result(value)
    return future


class _Writer(dcp.FileSystemWriter):
    """Writes a rank's shard into `draft`. When all have, rank 0 adds `main` and renames the folder to `final`."""

    def __init__(self, draft: Path, final: Path, main: dict[str, Any], own: int, writers: int) -> None:
        super().__init__(draft)
        self.draft, self.final, self.main, self.own, self.writers = draft, final, main, own, writers

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[Any]:
        if self.own < self.writers:
            items = sorted(plan.items, key=lambda item: int(item.index.fqn.rpartition("/")[2]))
            checkpoint_io.write_file(list(map(planner.resolve_data, items)), self.draft / shard_name(self.own))
        return _completed([])

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        if not all((self.draft / shard_name(rank)).exists() for rank in range(self.writers)):
            raise OSError("it does not see every rank's shard, so the folder is not shared between the nodes")
        checkpoint_io.write_file(self.main | {"shards": self.writers}, self.draft / MAIN)
        discard(self.final)
        self.draft.replace(self.final)


class Save:
    """A checkpoint folder that is being written in the background, from a copy in host memory. Make it on every rank.

    The first `writers` ranks hold one full copy between them. `group` is a gloo group that nothing else uses.
    """

    def __init__(
        self, checkpoint: dict[str, Any], path: Path, strategy: ParallelStrategy, writers: int, group: Any
    ) -> None:
        self.path, self.draft = strategy.broadcast((path, draft_of(path)))
        self.rank, (main, pieces) = strategy.global_rank, split(checkpoint)
        main = converted(main, _on_host) if self.rank == 0 else {}
        state = {f"{self.rank}/{index}": piece for index, piece in enumerate(pieces) if self.rank < writers}
        writer = _Writer(self.draft, self.path, main, self.rank, writers)
        self.future: Any = dcp.async_save(state, storage_writer=writer, process_group=group)

    def wait(self) -> None:
        """Return when the checkpoint is published. If the write failed on any rank, raise on each."""
        try:
            self.future.result()
        except dcp.CheckpointException as failed:
            rank, (error, _) = min(failed.failures.items())
            if self.rank == 0:
                remove(self.draft)
            if not isinstance(error, OSError):
                raise error from failed
            raise checkpoint_io.failure(self.path, f"rank {rank}: {error.strerror or error}") from error


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _blocks(saved: Tensor | Sharded) -> tuple[int, Callable[[int], Tensor]]:
    """View a saved tensor as blocks of rows. Return the number of rows in a full one, and their reader."""
    if isinstance(saved, Sharded) and (first := saved.piece(0)).shape[1:] == tuple(saved.shape[1:]):
        return len(first), saved.piece
    return saved.shape[0], lambda _: whole(saved)  # one tensor, or ZeRO's flat pieces


class _Reader(dcp.FileSystemReader):
    """Reads from tensors that are mapped into memory, so that only the requested rows leave the disk."""

    def __init__(self, saved: Sequence[Tensor | Sharded]) -> None:
        super().__init__("")
        self.shapes, self.blocks = [torch.Size(each.shape) for each in saved], list(map(_blocks, saved))

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described: dict[str, Any] = {}
        for index, (shape, (rows, _)) in enumerate(zip(self.shapes, self.blocks, strict=True)):
            chunks = [
                dcp.ChunkStorageMetadata(
                    torch.Size([first, *[0] * len(shape[1:])]), torch.Size([min(rows, shape[0] - first), *shape[1:]])
                )
                for first in range(0, shape[0], max(rows, 1))
            ]
            described[str(index)] = dcp.TensorStorageMetadata(TensorProperties(), shape, chunks)
        return dcp.Metadata(described, storage_data={})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        for item in plan.items:
            block = self.blocks[int(item.storage_index.fqn)][1](item.storage_index.index or 0)
            planner.resolve_tensor(item).copy_(block.narrow(0, item.storage_offsets[0], item.lengths[0]))
        return _completed(None)


@torch.no_grad()
def load_rows(pairs: Sequence[tuple[DTensor, Tensor | Sharded]]) -> None:
    """Fill this rank's rows of each target from its saved tensor, however that was split. Ranks do not communicate."""
    state = {str(index): target for index, (target, _) in enumerate(pairs)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # it says so of no_dist too
            dcp.load(state, storage_reader=_Reader([saved for _, saved in pairs]), no_dist=True)
    except dcp.CheckpointException as failed:
        raise failed.failures[0][0] from None
