"""Autoregressive sampling: each chunk is conditioned on those before it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_video.core.batches import History, Picture, Text
from lightning_video.core.draws import Draws
from lightning_video.diffusion.corruption import mix_noise
from lightning_video.diffusion.flow import is_between
from lightning_video.diffusion.history import Bind, HistoryWindow
from lightning_video.diffusion.samplers import Sampler, Scale, text_guided

GIVEN_NOISE = (0.111, 0.135)  # the share of noise that the stock pipelines mix into a given image or clip


def rollout(
    bind: Bind,
    sampler: Sampler,
    window: HistoryWindow,
    history: History,
    text: Text | Iterable[Text],
    negative: Text,
    draws: Draws,
    opening: Sampler | None = None,
) -> Iterator[Tensor]:
    """Yield chunks without end, or one for each of several texts.

    Where `history` has no anchor, the first generated frame becomes it. `opening` samples the first chunk.
    """
    _, channels, _, height, width = history.frames.shape
    projected = getattr(sampler, "zero_star", None) is not None
    for prompt in itertools.repeat(text) if isinstance(text, Text) else text:
        velocity = text_guided(bind, prompt, negative, history, sampler.guidance, projected)
        chunk, opening = (opening or sampler).sample(velocity, (channels, window.chunk, height, width), draws), None
        yield chunk
        anchor = torch.where(history.present[:, :1, None, None, None], history.frames[:, :, :1], chunk[:, :, :1])
        history = window.advance(history, chunk, anchor)


def whole_video(
    bind: Bind,
    sampler: Sampler,
    shape: Sequence[int],
    picture: Picture | None,
    texts: tuple[Text, Text],
    draws: Draws,
    boundary: float | None,
) -> Tensor:
    """Sample a model without history. `texts` are the prompt and the negative; `boundary` lies between two experts."""
    scale: Scale = sampler.guidance
    if (low := getattr(sampler, "guidance_low", None)) and boundary is not None and scale != 1:

        def scale(time: Tensor) -> Tensor:
            return torch.where(is_between(time, 0, boundary), low, sampler.guidance)

    return sampler.sample(text_guided(bind, *texts, picture, scale), shape, draws)


def given_history(window: HistoryWindow, anchor: Tensor, latents: Tensor, draws: Draws) -> History:
    """Build the history that continues a given image or clip, lightly noised as in training."""
    frames = torch.cat([anchor, latents], 2)
    low, high = GIVEN_NOISE
    frames = mix_noise(frames, draws.like(frames), low + (high - low) * draws.uniform(frames.shape[2]))
    return window.advance(window.empty(frames), frames[:, :, 1:], frames[:, :, :1])
