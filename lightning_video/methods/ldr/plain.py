"""Clips from a loader that is not ours. They have no true positions, so they are scored by their pixels."""

import torch
from torch.utils.data import default_collate

from lightning_video.datasets.plain import VIDEO, Plain, Row
from lightning_video.datasets.plain_clips import check_length
from lightning_video.methods.ldr.data import PhysicsData
from lightning_video.methods.ldr.phyworld import PhysicsBatch, Truth, resized


class PlainPhysics(Plain, PhysicsData):
    form = f"frames, (frames, captions), or a mapping with video, where the frames are {VIDEO}"
    tasks = ()

    def begin(self, row: Row) -> None:
        self.size = row["video"].shape[1]

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> PhysicsBatch:
        length, nothing = self.regime.needs(self).frames, torch.zeros(len(rows))
        for row in rows:
            check_length(row["video"], length)
        frames = default_collate([resized(row["video"][:length], self.size) for row in rows])
        return PhysicsBatch(frames, Truth(nothing, nothing, nothing, nothing), nothing.bool(), nothing, nothing)
