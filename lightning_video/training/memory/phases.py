"""The predicted memory of what comes before and after training: encoding the data, and `generate`."""

import math

import torch
from torch import nn

from lightning_video.backbones.architecture import build_on_meta
from lightning_video.backbones.codec import PIXELS_AT_ONCE, FrozenCodec
from lightning_video.backbones.text import FrozenText
from lightning_video.datasets.buckets import largest
from lightning_video.datasets.cache import CHUNKS_AT_ONCE
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.engine.strategy_hooks import Sizes
from lightning_video.methods.tokens.tokenizers import FrameTokenizer
from lightning_video.training.memory.estimate import Plan, Prediction, estimating, rebuilt
from lightning_video.training.memory.fakes import AllocationTracker
from lightning_video.training.memory.stand_ins import Extremes


def _text_encoder(plan: Plan, on_gpu: bool) -> float:
    """Predict the text encoder's peak on a full-length caption. It is 0 if that runs on the CPU beside a GPU."""
    text = getattr(plan.regime, "text", None)
    if not isinstance(text, FrozenText) or (on_gpu and text.option.device == "cpu"):
        return 0.0
    model, tracker = text.kind.on_meta(), AllocationTracker({})
    dtype = text.dtype(on_gpu) or model.config.dtype or torch.float32
    fakes = {id(like): nn.Parameter(tracker.fake(like.to(dtype)), False) for like in model.parameters()}
    model.load_state_dict({key: fakes[id(like)] for key, like in model.state_dict(keep_vars=True).items()}, assign=True)
    with tracker, torch.no_grad():
        text.kind.rows(model, torch.zeros(1, text.length, dtype=torch.long), text.length)
    return tracker.peak


def _codec(plan: Plan) -> tuple[float, float]:
    """Predict the codec's peak on the largest frames, and the size of its weights, which stay on the device."""
    regime, data, tracker = rebuilt(plan.regime), plan.data, AllocationTracker({})
    codec, window = getattr(regime, "codec", None), getattr(regime, "window", None)
    if not (
        isinstance(codec, FrozenCodec | FrameTokenizer) and hasattr(data, "cache") and getattr(data, "has_clips", True)
    ):
        return 0.0, 0.0
    frames = (
        codec.pixel_frames(window.chunk) if isinstance(codec, FrozenCodec) and isinstance(window, HistoryWindow) else 1
    )
    shapes = data.shapes(plan.regime.needs(data)) if isinstance(data, ClipData) else []
    with estimating(tracker, Extremes()), tracker:
        for length, height, width in largest(shapes or [(frames, *plan.regime.clip_format[:2])]):
            shape = min(length, frames), height, width
            count = min(max(PIXELS_AT_ONCE // math.prod(shape), 1), CHUNKS_AT_ONCE)
            codec.encode(tracker.fake(torch.empty(count, 3, *shape, device="meta")), None)
        return tracker.peak, tracker.live["encoders"]


def _result(plan: Plan) -> float:
    """Return the size of the weights that `generate` keeps on the device."""
    role = plan.regime.roles[plan.regime.main_role]
    sizes, loaded = Sizes.of(build_on_meta(role.architecture(plan.regime.part))), role.for_inference("result")
    held = sizes.rest.all + 2 * sizes.block.all if loaded.offload else sizes.whole.all
    return held / (1 if loaded.frozen_dtype == "float32" else 2)


def phases(plan: Plan, prediction: Prediction, on_gpu: bool) -> dict[str, float]:
    """Return each phase's predicted peak, in order. That of `generate` is derived from validation's."""
    text, (codec, kept) = _text_encoder(plan, on_gpu), _codec(plan)
    found = {"encoding": max(codec, kept + text)} if codec or text else {}
    found |= {name: sum(parts.values()) for name, parts in prediction.phases.items()}
    if validation := prediction.phases.get("validation"):
        found["generate"] = max(text, _result(plan) + validation.get("encoders", 0) + validation["activations"])
    return found
