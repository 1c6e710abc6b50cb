"""The shapes that benchmarks/step.py times, with the random weights and the batch that both sides get."""

from pathlib import Path
from typing import NamedTuple

import torch

from lightning_video import options as o
from lightning_video.core.batches import Chunk, History, LatentBatch, Text

CHANNELS, FRAMES, SIDE, HISTORY = 16, 9, 16, 20  # of latents; the history includes its anchor
TEXT_ROWS, CAPTION_ROWS, TEXT_WIDTH = 512, 100, 4096
RANK, RATE = 16, 1e-4
PYRAMID_ITEMS = (1, 2, 1)
RATIO, STAGE_STEPS, TEACHER_GUIDANCE = 5, (2, 2, 2), 3.0
# Where each rollout of a DMD cycle stops its stages, the student's first. Half of each stage's exits are the first.
EXITS = ((1, 1, 0), (0, 0, 1), (1, 0, 0), (0, 1, 1), (0, 1, 0), (1, 0, 1))
SAMPLED_CHUNKS, SAMPLING_STEPS, GUIDANCE = 2, 4, 5.0


class Shape(NamedTuple):
    heads: int  # of width 128
    ffn: int
    blocks: int
    batch: int
    keep_gb: float  # a budget under which a step needs no more memory than the stock loop's

    def __str__(self) -> str:
        return f"width {128 * self.heads}, FFN {self.ffn}, {self.blocks} blocks, batch {self.batch}"

    def save_weights(self, folder: Path) -> None:
        torch.manual_seed(0)
        size = o.Helios(num_layers=self.blocks, num_attention_heads=self.heads, ffn_dim=self.ffn, text_dim=TEXT_WIDTH)
        size.build().save_pretrained(folder)

    def data(self) -> LatentBatch:
        stream = torch.Generator().manual_seed(0)
        latents, past = (torch.randn(self.batch, CHANNELS, n, SIDE, SIDE, generator=stream) for n in (FRAMES, HISTORY))
        text, negative = torch.zeros(2, self.batch, TEXT_ROWS, TEXT_WIDTH)
        for each in (text, negative):
            each[:, :CAPTION_ROWS].normal_(generator=stream)
        chunk = Chunk(latents, History(past, torch.ones(self.batch, HISTORY, dtype=torch.bool)))
        places = torch.arange(self.batch)
        texts = Text(text, CAPTION_ROWS), Text(negative, CAPTION_ROWS)
        return LatentBatch([chunk, chunk], *texts, [""] * self.batch, places, places >= 0)


SHAPES = {"small": Shape(3, 1040, 4, 2, keep_gb=0.09), "wide": Shape(12, 8960, 4, 1, keep_gb=0.15)}
