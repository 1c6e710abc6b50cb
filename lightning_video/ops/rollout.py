"""Chunk after chunk, each conditioned on those before it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from lightning_video.core.batches import History
from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, Probability, option
from lightning_video.ops.corruption import mix_noise
from lightning_video.ops.history import Denoise, HistoryWindow
from lightning_video.ops.samplers import Sampler, guided

GIVEN_NOISE = (0.111, 0.135)  # the share of noise that the stock pipelines mix into a given image or clip


def rollout(
    denoise: Denoise,
    sampler: Sampler,
    window: HistoryWindow,
    history: History,
    text: Tensor | Iterable[Tensor],
    negative: Tensor,
    draws: Draws,
) -> Iterator[Tensor]:
    """Yield chunks without end, or one for each of several texts.

    Where `history` has no anchor, the first generated frame becomes it.
    """
    _, channels, _, height, width = history.frames.shape
    for own in itertools.repeat(text) if isinstance(text, Tensor) else text:
        call = partial(denoise, history=history)
        velocity = guided(partial(call, text=own), partial(call, text=negative), sampler.guidance)
        chunk = sampler.sample(velocity, (channels, window.chunk, height, width), draws)
        yield chunk
        anchor = torch.where(history.present[:, :1, None, None, None], history.frames[:, :, :1], chunk[:, :, :1])
        history = window.advance(history, chunk, anchor)


def given_history(window: HistoryWindow, anchor: Tensor, latents: Tensor, draws: Draws) -> History:
    """History that continues a given image or clip, lightly noised as in training."""
    frames = torch.cat([anchor, latents], 2)
    low, high = GIVEN_NOISE
    frames = mix_noise(frames, draws.like(frames), low + (high - low) * draws.uniform(frames.shape[2]))
    return window.advance(window.empty(frames), frames[:, :, 1:], frames[:, :, :1])


@option
class SelfRollout:
    """Distil on the student's own chunks, from no history. The teacher and critic then see no history tokens."""

    probability: Probability = 1.0  # share of iterations; the others use real history
    chunks: Count = 1
    frames: Count | None = None  # latent frames that are scored; one chunk by default
    last_chunk_only: bool = False  # when more chunks are rolled out than scored, only the last carries gradient

    def scored(self, window: HistoryWindow) -> int:
        """How many of the last chunks the scored frames come from."""
        return math.ceil((self.frames or window.chunk) / window.chunk)

    def __call__(self, simulate: Callable[[History], Tensor], window: HistoryWindow, like: Tensor) -> Tensor:
        """Roll out from empty history, which is not detached, and return the scored frames."""
        frames, scored = self.frames or window.chunk, self.scored(window)
        first_graph = self.chunks - (1 if self.last_chunk_only else scored)
        history = window.empty(like)
        chunks = []
        for k in range(self.chunks):
            with torch.set_grad_enabled(torch.is_grad_enabled() and k >= first_graph):
                chunk = simulate(history)
            chunks.append(chunk)
            history = window.advance(history, chunk, chunk[:, :, :1] if k == 0 else None)
        return torch.cat(chunks[-scored:], 2)[:, :, :frames]
