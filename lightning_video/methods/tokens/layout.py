"""The sequence layout and attention masks for text and frames of codes (CogVideo, arXiv 2205.15868).

Slot `f * P + p` stands for code p of frame f. That code is its label, and the code before it is its input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError

IMAGE, KEY_FRAMES, INTERPOLATION = 0, 1, 2  # the stages


class Specials(NamedTuple):
    """The ids of the special tokens."""

    pad: int
    sep: int  # between the duration and the caption
    boi: int  # begins an image


class Layout(NamedTuple):
    text_length: int
    grid: tuple[int, int]  # rows and columns of codes in a frame
    frames: int
    position_offset: int
    stage: int = KEY_FRAMES
    window: int | None = None

    @property
    def area(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def given(self) -> range:
        """The conditioning frames, from which the others are predicted."""
        return (range(0), range(1), range(0, self.frames, 2))[self.stage]

    @property
    def predicted(self) -> list[int]:
        return [frame for frame in range(self.frames) if frame not in self.given]

    def slots(self, frames: Sequence[int]) -> Tensor:
        return (torch.tensor(frames, dtype=torch.long)[:, None] * self.area + torch.arange(self.area)).flatten()

    def positions(self, slots: Tensor) -> Tensor:
        """The position id of each slot. In the image stage, every frame has the positions of a first frame."""
        return self.position_offset + (slots % self.area if self.stage == IMAGE else slots)

    def attention_mask(self, slots: Tensor) -> Tensor:
        """The `[query, key]` mask among these slots: causal, except that interpolation sees all given frames."""
        earlier = slots[None] <= slots[:, None]
        if self.stage != INTERPOLATION:
            return earlier
        odd = slots // self.area % 2 == 1
        return ~odd[None] | (odd[:, None] & earlier)

    def cells(self, slots: Tensor, layer: int) -> Tensor:
        """The window index of each slot. Odd layers shift the windows, which do not wrap around the border."""
        if self.window is None:
            return torch.zeros_like(slots)
        index, shift = slots % self.area, layer % 2 * (self.window // 2)
        row, column = ((at - shift) // self.window + 1 for at in (index // self.grid[1], index % self.grid[1]))
        return row * (self.grid[1] + 1) + column


class Inputs(NamedTuple):
    """What the transformer takes in one pass: left-padded text, then whole frames."""

    input_ids: Tensor  # [B, T + N]
    position_ids: Tensor  # [B, T + N]
    text_mask: Tensor  # [B, T], false for padding
    frames: tuple[int, ...]  # which frames follow the text


def inputs_of(
    texts: Sequence[Sequence[int]], codes: Tensor, frames: Sequence[int], layout: Layout, ids: Specials, length: int = 0
) -> Inputs:
    """Build the inputs from `codes` `[B, len(frames), P]`. Texts are padded to `length`, or to the longest text."""
    if not all(texts):
        raise UserError("a text has no token, so there is nothing to attend to; give a caption")
    length = max(length, *map(len, texts))
    text = torch.tensor([[ids.pad] * (length - len(each)) + list(each) for each in texts], device=codes.device)
    mask = text != ids.pad
    shifted = F.pad(codes[..., :-1], (1, 0), value=ids.boi).flatten(1)
    positions = layout.positions(layout.slots(frames)).to(codes.device).expand(len(codes), -1)
    counted = (mask.cumsum(1) - 1).clamp(min=0)
    return Inputs(torch.cat([text, shifted], 1), torch.cat([counted, positions], 1), mask, tuple(frames))


def split_rows(rows: Tensor, layout: Layout, ids: Specials) -> tuple[list[list[int]], Tensor]:
    """Split stored rows into unpadded texts and codes `[B, F, P]`."""
    texts = [[token for token in text if token != ids.pad] for text in rows[:, : layout.text_length].tolist()]
    return texts, rows[:, layout.text_length :].long().unflatten(1, (layout.frames, layout.area))


def split_text(text: Sequence[int], ids: Specials) -> tuple[list[int], list[int]]:
    """Split a text into its duration with the separator, which may be absent, and its caption."""
    end = text.index(ids.sep) + 1 if ids.sep in text else 0
    return list(text[:end]), list(text[end:])


def slot_losses(logits: Tensor, codes: Tensor) -> Tensor:
    """The cross-entropy of each slot, `[B, F, P]`."""
    return F.cross_entropy(logits.float().flatten(0, 1), codes.flatten(), reduction="none").view_as(codes)


def frame_losses(losses: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Each frame's loss per sample, by logged name. Interpolation's given frames see their labels, so are left out."""
    if layout.stage == INTERPOLATION:
        return {f"ITP_f{frame}_loss": losses[:, frame].mean(1) for frame in layout.predicted}
    return {f"AR_f{frame}_loss": losses[:, frame].mean(1) for frame in range(layout.frames)}
