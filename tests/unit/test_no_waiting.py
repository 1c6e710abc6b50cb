"""Between the start of an update and its gradient norm, the host never waits for the device.

The meta device stands in for a GPU: a value that is read from it raises an error.
"""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_video import options as o
from lightning_video import regimes
from lightning_video.core.batches import Chunk, ClipFormat, LatentBatch, Text, slice_batch
from lightning_video.core.draws import Draws
from lightning_video.data import DemoWorld
from tests.lean import SIZE, rows_seen, stock_network

WINDOW = o.HistoryWindow(chunk=4, long=4, mid=2, short=1)
DAMAGE = {"dropout": o.HistoryDropout(), "corruption": o.Corruption(blur=o.Blur()), "saturation": o.Saturation()}


class NoBlockingCopies(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        from_host = any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves(args))
        if from_host and isinstance(result, torch.Tensor) and result.is_meta:
            assert kwargs.get("non_blocking"), func
        return result


def regime_of(name, weights):
    role, frozen = o.Role(model=SIZE, optim=o.Optim()), {"codec": o.Codec(), "text": o.TextEncoder(), "window": WINDOW}
    if name != "dmd":
        kind = regimes.HistoryRegime if name == "history" else regimes.PyramidRegime
        return kind(transformer=role, caption_dropout=0.1, input_corruption=o.InputCorruption(), **frozen, **DAMAGE)
    stock_network().save_pretrained(weights)
    return regimes.DMDRegime(
        **{"student": role, "critic": role, "teacher": o.Role(weights=weights), **frozen, **DAMAGE},
        sampler=o.FewStepSampler(steps=(1, 1, 1)),
        student_time=o.ScoreTime(beta=o.AnnealedBeta()),
        gan=o.Gan(crop=True, width=64),
    )


@pytest.mark.parametrize("name", ["history", "pyramid", "dmd"])
def test_losses_read_nothing_from_the_device(name, tmp_path, monkeypatch):
    regime, latents = regime_of(name, tmp_path), torch.randn(2, 4, 4, 8, 8)
    regime.clip_format, regime.sizes = ClipFormat(64, 64, 16), [(64, 64)]
    monkeypatch.setattr(type(regime), "shape", latents.shape[1:])
    regime.codec.__dict__["stride"] = 8
    regime.configure_model()
    regime.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())  # it knows no meta device
    text = Text.padded(torch.randn(2, 5, 8), 12)
    batch = LatentBatch(
        [Chunk(latents, WINDOW.empty(latents))] * 2, text, Text.padded(0 * text.rows, 12), ["a"] * 2, *torch.ones(2, 2)
    )
    batch = slice_batch(DemoWorld().transfer_batch_to_device(batch, torch.device("meta"), 0), slice(2))
    (seen,) = rows_seen(regime.networks.network(regime.main_role), "condition_embedder.text_embedder").values()

    with NoBlockingCopies():
        for trainee in regime.networks.trainees():
            results = regime.losses(batch, trainee.name, Draws((0,), [0, 1], "meta"))
            for losses in [results] if isinstance(results, dict) else results:
                assert all(loss.is_meta and loss.requires_grad for loss in losses.values())
    assert set(seen) == {(2, 6)}


def test_draws_on_the_host_continue_the_same_streams():
    moved, plain = Draws((0,), [3, 4], "meta"), Draws((0,), [3, 4])
    for draws in (moved, plain):
        draws.normal(5)
    assert torch.equal(moved.on_host().uniform(2), plain.uniform(2))
    assert torch.equal(moved.on_host().uniform(2), plain.uniform(2))
