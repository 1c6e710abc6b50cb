"""Sampling a run's own prompts on fake tensors, for its memory estimate."""

import dataclasses
import gc
from typing import Any

import torch

from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.loras import patch_of
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.prompt_request import PromptRequest
from lightning_video.methods.samples import Samples, requests_of
from lightning_video.training.memory.fakes import AllocationTracker

STEPS = 3  # by then a solver holds all the earlier results that it keeps


def _plain(request: PromptRequest, regime: LatentRegime) -> PromptRequest:
    """Drop what does not change the memory, so that prompts of one shape are sampled once."""
    steps = STEPS if regime.result.sampler(request).calls > 2 * STEPS else request.steps
    kept: dict[str, Any] = {name: getattr(request, name) for name in ("size", "frames", "guidance", "loras")}
    return PromptRequest(prompt="", negative="", prefix="", steps=steps, **kept)


def sample_on_fakes(samples: Samples, regime: LatentRegime, tracker: AllocationTracker) -> None:
    text, codec, config = regime.text, regime.codec, regime.main_config()
    regime.result.rows = {"": torch.ones(text.length, text.width)}
    for request in dict.fromkeys(_plain(each, regime) for each in requests_of(samples, regime)):
        sides = (side // codec.stride for side in request.size or regime.clip_format[:2])
        latents = torch.ones(1, codec.channels, regime.latent_frames(request.frames), *sides)
        loras = sum(read().nbytes for file in request.loras for read in patch_of(file, config).stored().values())
        tracker.add("activations", loras)
        with regime.result.evaluating(), regime.result.inference():
            picture = backbone_of(config).example_picture(latents)
            list(regime.result.stream(dataclasses.replace(request, loras=()), picture))
        tracker.add("activations", -loras)
    gc.collect()  # it is off during an estimate, and the next phase must not count these frames
