"""Large frames pass through the VAE in tiles."""

import pytest
import torch

from lightning_video import options as o
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.media.video_in import fitted, frames_at
from lightning_video.training.memory.estimate import estimating
from lightning_video.training.memory.fakes import AllocationTracker
from lightning_video.training.memory.stand_ins import Extremes
from tests.tiny import FOOTAGE

WHOLE, TILED = (FrozenCodec(o.Codec(tile=tile)) for tile in (None, 128))  # a quarter of Wan's tile, and of 720p


def psnr(found, wanted):
    return float(10 * torch.log10(4 / (found - wanted).square().mean()))


def seam(found, wanted):
    """The most that the error jumps along any row or column, in 8-bit levels."""
    return 127.5 * max((found - wanted).diff(dim=dim).abs().movedim(dim, 0).flatten(1).mean(1).max() for dim in (3, 4))


def test_tiles_leave_no_seams():
    pixels = fitted(next(frames_at(FOOTAGE / "clips" / "plain_bt709.mp4", 16)), 240, 320)[None, :, None]
    latents = WHOLE.encode(pixels, None)
    whole = WHOLE.decode(latents)
    butted = torch.cat([WHOLE.decode(half) for half in latents.chunk(2, 4)], 4)
    for tiled in (TILED.decode(latents), WHOLE.decode(TILED.encode(pixels, None))):
        assert psnr(tiled, pixels) > psnr(whole, pixels) - 0.2
        assert 0 < seam(tiled, whole) < min(2, seam(butted, whole) / 5)


def test_a_frame_that_fits_is_not_tiled_even_after_one_that_was():
    latents = torch.randn(1, 8, 1, 16, 40, generator=torch.Generator().manual_seed(0))
    TILED.decode(latents)
    small = latents[..., : 128 // TILED.stride, : 256 // TILED.stride]
    assert torch.equal(TILED.decode(small), WHOLE.decode(small))


@pytest.mark.parametrize(("tile", "low", "high"), [(None, 17e9, 20e9), (512, 4e9, 7e9)])
def test_the_predicted_memory_of_decoding_720p(tile, low, high):
    codec, tracker = FrozenCodec(o.Codec(weights="Wan-AI/Wan2.1-T2V-1.3B-Diffusers", tile=tile)), AllocationTracker({})
    with estimating(tracker, Extremes()), tracker:
        codec.decode(tracker.fake(torch.empty(1, 16, 3, 90, 160)))
    assert low < tracker.peak < high
