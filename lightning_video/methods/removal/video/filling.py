"""Filling the holes of clips of any length, one chunk after another, in constant memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.backbones.codec import TIME_STRIDE, FrozenCodec, pixel_frames
from lightning_video.core.batches import History
from lightning_video.core.draws import Draws
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.methods.removal.paste import Paste, from_pixels, resized_mask, to_pixels
from lightning_video.methods.removal.video.holes import MASK_CHANNELS, latent_mask

# (condition, history, a way to get the source's own latents) -> filled latents
Sample = Callable[[Tensor, History | None, Callable[[], Tensor]], Tensor]


class Conditioner:
    """Encodes chunks `[B, 4, T, H, W]`: the pixels that the network may see, then 1 in holes and 0 elsewhere."""

    def __init__(self, codec: FrozenCodec) -> None:
        self.codec = codec
        self.channels, self.stride = TIME_STRIDE + codec.channels, codec.stride

    @property
    def fingerprint(self) -> str:
        return self.codec.fingerprint

    def encode(self, pixels: Tensor, draws: Draws | None = None) -> Tensor:
        """The mask channels, then the posterior's mode."""
        latents = self.codec.encode(pixels[:, :3], None)
        return torch.cat([latent_mask(pixels[:, 3], self.codec.stride).to(latents), latents], 1)


class Filler(NamedTuple):
    """Works on batches: frames are uint8 `[B, H, W, 3]` of any size, and masks bool `[B, H, W]`."""

    codec: FrozenCodec
    size: tuple[int, int]  # what the network is shown
    window: HistoryWindow
    overlap: int | None  # filled frames that a chunk begins with, in place of history
    paste: Paste
    sees_source: bool
    skips: bool  # whether a chunk without a hole spares the network. Ranks in step cannot.

    def seams(self, frames: int) -> list[int]:
        """The frames with which a later chunk takes over."""
        length = pixel_frames(self.window.chunk)
        return list(range(length, frames, length - (self.overlap or 0)))

    def _condition(self, sources: Tensor, regions: Tensor) -> Tensor:
        shown = []
        for source, region in zip(sources, regions, strict=True):
            pixels = to_pixels(source, *self.size, None if self.sees_source else region)
            shown.append(torch.cat([pixels, resized_mask(region, *self.size)[None]]))
        return Conditioner(self.codec).encode(torch.stack(shown))

    def _chunk(self, sample: Sample, sources: Tensor, masks: Tensor, history: History | None) -> tuple[Tensor, Tensor]:
        """The result, and the filled latents."""
        condition, holed = self._condition(sources, self.paste.region(masks)), masks.flatten(1).any(1)
        latents = condition[:, MASK_CHANNELS:]
        if self.skips and not holed.any():
            return sources, latents

        def own() -> Tensor:
            return self.codec.encode(torch.stack([to_pixels(source, *self.size) for source in sources]), None)

        latents = torch.where(holed.view(-1, 1, 1, 1, 1).to(latents.device), sample(condition, history, own), latents)
        results = [
            self.paste(source, from_pixels(pixels, *source.shape[1:3]), mask) if mask.any() else source
            for source, mask, pixels in zip(sources, masks, self.codec.decode(latents), strict=True)
        ]
        return torch.stack(results), latents

    def __call__(self, sample: Sample, frames: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        """A result for each frame with its mask. Later chunks see only what is already filled, never the object."""
        length, frames = pixel_frames(self.window.chunk), iter(frames)
        history: History | None = None
        known: list[tuple[Tensor, Tensor]] = []
        while new := list(itertools.islice(frames, length - len(known))):
            chunk = [*known, *new, *new[-1:] * (length - len(known) - len(new))]
            sources, masks = (torch.stack(parts, 1) for parts in zip(*chunk, strict=True))
            if first := (history is None and self.overlap is None):
                sides = (side // self.codec.stride for side in self.size)
                like = torch.empty(len(sources), self.codec.channels, 1, *sides, device=self.codec.device)
                history = self.window.empty(like)
            results, latents = self._chunk(sample, sources, masks, history)
            yield from results.unbind(1)[len(known) : len(known) + len(new)]
            if self.overlap is not None:
                known = [(frame, torch.zeros_like(masks[:, 0])) for frame in results.unbind(1)[-self.overlap :]]
            elif history is not None:
                history = self.window.advance(history, latents, latents[:, :, :1] if first else None)
