"""The base of the strategies with several ranks: which of them share a sample, and which hold different ones."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from lightning import Trainer

from lightning_video.backbones.sequence import SequenceRanks, splitting
from lightning_video.core.errors import UserError
from lightning_video.core.option import global_seed
from lightning_video.engine.strategy_hooks import StrategyHooks, T


@cache
def _own_group(world: Any, groups: tuple[tuple[int, ...], ...], timeout: timedelta | None, backend: str | None) -> Any:
    """It is cached for each `world`, since a group holds sockets or GPU memory, and a sweep makes many runs."""
    return torch.distributed.new_subgroups_by_enumeration(list(map(list, groups)), timeout, backend)[0]


class ParallelHooks(StrategyHooks):
    """Each run of `sequence` consecutive ranks is one replica: it reads one batch, and splits its tokens."""

    global_rank: Any
    world_size: Any
    _timeout: timedelta | None
    _sharing = SequenceRanks()

    def own_group(self, groups: Iterable[Iterable[int]], backend: str | None = None) -> Any:
        """Make process groups with this strategy's timeout, on every rank, and return this rank's."""
        return _own_group(torch.distributed.group.WORLD, tuple(map(tuple, groups)), self._timeout, backend)

    def rows_and_columns(self, width: int) -> tuple[Any, Any]:
        """Return this rank's two groups, where all ranks stand in rows of `width`."""
        grid = torch.arange(self.world_size, device="cpu").view(-1, width)
        return self.own_group(grid.tolist()), self.own_group(grid.T.tolist())

    def setup_groups(self) -> None:
        self.replicas(self.world_size)
        if self.sequence > 1:
            group, self.replica_group = self.rows_and_columns(self.sequence)
            self._sharing = SequenceRanks(self.sequence, self.global_rank % self.sequence, group)

    def setup(self, trainer: Trainer) -> None:
        if self.sequence > 1:
            predicts = trainer.state.fn == "predict"
            self._check_seed(global_seed() if predicts else getattr(trainer.lightning_module, "seed", None))
        super().setup(trainer)  # type: ignore[misc]

    def _check_seed(self, seed: int | None) -> None:
        """Raise on all ranks or on none, since the others would wait for one that had left."""
        torch.distributed.all_gather_object(seeds := [None] * self.world_size, seed)
        if any(each != seeds[rank - rank % self.sequence] for rank, each in enumerate(seeds)):
            raise UserError("the ranks that split a sample would draw different noise; give every rank the same seed")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.replicas(self.world_size), "rank": self.global_rank // self.sequence}

    def of_replica(self, value: T) -> T:
        """Return the value that the first rank of this replica has."""
        torch.distributed.broadcast_object_list(values := [value], group=self._sharing.group, group_src=0)
        return values[0]

    def split_tokens(self) -> Any:
        return splitting(self._sharing)

    # Tokens are split only inside the steps, so that a callback or a script may still call a network on one rank.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.split_tokens():
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.split_tokens():
            return super().validation_step(*args, **kwargs)  # type: ignore[misc]

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.split_tokens():
            return super().test_step(*args, **kwargs)  # type: ignore[misc]

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.split_tokens():
            return super().predict_step(*args, **kwargs)  # type: ignore[misc]
