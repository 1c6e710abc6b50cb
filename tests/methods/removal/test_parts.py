"""The parts of video removal, against closed forms."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional as F

from lightning_video.backbones.codec import FrozenCodec
from lightning_video.core.batches import History
from lightning_video.media.video_out import to_frames
from lightning_video.methods.removal import baselines
from lightning_video.methods.removal.baselines import mean_fill
from lightning_video.methods.removal.metrics import simple_fills
from lightning_video.methods.removal.paste import bounds, close, focus, to_pixels
from lightning_video.methods.removal.video.data import MaskVariant, RemovalDataSpec
from lightning_video.methods.removal.video.filling import Filler
from lightning_video.methods.removal.video.holes import hole_emphasis, latent_mask
from lightning_video.methods.removal.video.scenes import scene
from lightning_video.methods.removal.video.sources import Scene
from lightning_video.metrics import Flicker, HolePsnr, OutsideChange, SeamError
from lightning_video.options import Codec, HistoryWindow, MovingMasks, Optim, Paste, Role
from lightning_video.regimes import RemovalRegime
from tests.lean import denoiser_for

WINDOW = HistoryWindow(chunk=3, long=4, mid=2, short=1)


@pytest.mark.parametrize("frame", range(9))
def test_one_pixel_of_one_frame_reaches_the_latent_frame_that_it_can_change(frame):
    mask = torch.zeros(1, 9, 16, 24, dtype=torch.bool)
    mask[0, frame, 15, 9] = True
    channels, latent = [(frame - 1) % 4] if frame else range(4), math.ceil(frame / 4)
    assert latent_mask(mask, 8)[0].nonzero().tolist() == [[channel, latent, 1, 1] for channel in channels]
    codec, pixels = FrozenCodec(Codec()), mask[:, None].expand(-1, 3, -1, -1, -1).float()
    changed = (codec.encode(pixels, None) != codec.encode(0 * pixels, None)).any((0, 1, 3, 4))
    assert changed.nonzero()[0] == latent


def test_holes_count_more_and_the_mean_weight_is_one():
    condition = torch.zeros(1, 6, 1, 2, 2)
    condition[0, 2, 0, 0, 0], condition[0, 4:] = 1, 7
    assert hole_emphasis(condition, 4).flatten().tolist() == [2.5, 0.5, 0.5, 0.5]
    assert (hole_emphasis(condition, 0) == 1).all()


def test_masks_stand_still_half_the_time_and_else_move_within_the_frame():
    dot, speeds = torch.zeros(120, 160, dtype=torch.bool), []
    dot[58:62, 78:82] = True
    for seed in range(60):
        boxes = [bounds(mask) for mask in itertools.islice(MovingMasks().moved([dot], random.Random(seed)), 100)]
        corners = torch.tensor([(box.top, box.left) for box in boxes]).float()
        speeds.append(float((corners[5:] - corners[:-5]).norm(dim=1).mean()) / 5)
    moving = [speed for speed in speeds if speed]
    assert 20 <= len(moving) <= 40
    assert sum(moving) / len(moving) == pytest.approx(0.75, abs=0.2)  # half of 3 pixels for each 240


def test_scenes_are_exact_pairs_that_no_one_colour_fills():
    source, target, mask = (torch.stack(parts) for parts in zip(*(scene("test", n, 5) for n in range(12)), strict=True))
    assert torch.equal((source != target).any(1), mask)
    assert (mask[:, 0] != mask[:, 4]).flatten(1).any(1).all()
    spreads = [clip[:, 0][:, hole[0]].std(1).mean() for clip, hole in zip(target, mask, strict=True)]
    assert sum(spreads) / len(spreads) > 0.08  # some ten 8-bit levels, within one hole


def test_metrics():
    target, mask = torch.full((2, 4, 2, 2, 3), 100, dtype=torch.uint8), torch.zeros(2, 4, 2, 2, dtype=torch.bool)
    mask[0, :, 0] = True  # the second clip has no hole, and counts for nothing
    result = target.clone()
    result[0, :, 0] = torch.tensor([110, 110, 80, 80]).view(4, 1, 1)
    result[1, 3, 1, 1, 2] = 93
    assert HolePsnr()(result, target, mask) == pytest.approx(10 * math.log10(255**2 / 250), abs=1e-4)
    assert Flicker()(result, target, mask) == pytest.approx(10)
    assert [SeamError([frame])(result, target, mask) for frame in (1, 2)] == [0, 30]
    assert OutsideChange()(result, target, mask) == 7
    assert OutsideChange()(result, target, torch.ones_like(mask)) == 0
    assert torch.equal(mean_fill(result, mask)[0], target[0])
    fills = simple_fills(result, mask)
    assert list(fills) == ["input", "grey", "mean_fill", "interpolated", "nearest_frame"]
    assert HolePsnr()(fills["grey"], target, mask) == pytest.approx(20 * math.log10(255 / 28), abs=1e-4)
    assert all(torch.equal(fill[~mask], result[~mask]) for fill in fills.values())


def test_the_paste_falls_evenly_from_the_mask_to_the_edge_of_the_edit_region():
    mask, black = torch.zeros(1, 1, 9, dtype=torch.bool), torch.zeros(1, 1, 9, 3, dtype=torch.uint8)
    mask[..., 4] = True
    assert Paste(dilation=3)(black, black + 200, mask)[0, 0, :, 0].tolist() == [0, 50, 100, 150, 200, 150, 100, 50, 0]
    assert Paste(dilation=0, compensate=True)(black + 100, black + 90, mask)[0, 0, 3:6, 0].tolist() == [100, 101, 100]
    assert (Paste(compensate=True)(black, black + 90, mask | True) == 90).all()  # there is no ring
    assert (Paste(kind="none")(black, black + 90, mask) == 90).all()


@pytest.mark.parametrize("side", [2, 3, 4])
def test_closing_loses_no_hole(side):
    mask = torch.rand(20, 9, 11, generator=torch.Generator().manual_seed(0)) < 0.2
    assert (close(mask, side) >= mask).all()
    assert torch.equal(close(close(mask, side), side), close(mask, side))


def test_a_small_hole_in_a_large_frame_is_shown_unscaled():
    mask = torch.zeros(720, 1280, dtype=torch.bool)
    mask[700:710, 600:620] = True
    assert focus(mask, 64, 96) == (656, 720, 562, 658)
    assert focus(mask | True, 64, 96) == (0, 720, 0, 1280)


def test_hidden_pixels_leave_no_trace_in_a_resize():
    frames, mask = torch.full((1, 50, 70, 3), 255, dtype=torch.uint8), torch.zeros(1, 50, 70, dtype=torch.bool)
    mask[:, 11:23, 30:37] = True
    frames[mask] = 7
    for size in (16, 128):
        assert to_pixels(frames, size, size, mask).round(decimals=4).unique().tolist() == [0, 1]


def test_the_condition_starts_at_nothing_and_then_equals_a_wider_patch_embedding():
    regime = RemovalRegime(transformer=Role(weights="starter:history", optim=Optim()), codec=Codec(), window=WINDOW)
    regime.configure_model()
    torch.manual_seed(0)
    noisy, condition, sigma = torch.randn(2, 8, 3, 4, 4), torch.randn(2, 12, 3, 4, 4), torch.tensor([0.3, 0.8])
    history = History(torch.randn(2, 8, 8, 4, 4), torch.ones(2, 8, dtype=torch.bool))
    ours, stock, task = regime.condition("transformer"), regime.result.stock_network(), torch.tensor([False, True])
    tokens, base = ours.embedding_layer.weight.view(2, 10, -1), denoiser_for(stock, WINDOW)
    unconditioned = denoiser_for(regime.networks.network("transformer"), WINDOW)
    assert torch.equal(
        regime.predict("transformer", noisy, sigma, condition, task, history)[0],
        unconditioned(noisy, sigma, tokens, history),
    )

    torch.nn.init.normal_(ours.patch_embedding.weight, std=0.1)
    stock.patch_embedding.weight.data = torch.cat([stock.patch_embedding.weight, ours.patch_embedding.weight], 1)
    wide = base(torch.cat([noisy, condition], 1), sigma, tokens, history)[:, :8]
    torch.testing.assert_close(
        regime.predict("transformer", noisy, sigma, condition, task, history)[0], wide, atol=1e-4, rtol=0
    )


def version(kind, number=0, overlap=None, sees_source=False, lenders=()):
    order = RemovalDataSpec(9, None, None, WINDOW, 0, overlap, sees_source)
    return MaskVariant(Scene("test", 1, 6, kind), number, (64, 64), order, MovingMasks(borrowed=1, still=1), lenders)


def test_what_each_kind_of_row_shows_and_teaches():
    source, target, mask = scene("test", 1, 9)
    for kind, sees_source, number in itertools.product(("paired", "foreground", "background"), (False, True), (0, 1)):
        row = version(kind, number, sees_source=sees_source)
        shown, taught = (next(chunks(9)).flip([-1] * number) for chunks in (row.conditions, row.targets))
        holes, given = shown[3] > 0, target if kind == "background" else source
        assert torch.equal(holes, mask) == (kind != "background")
        hidden = holes & (not (sees_source and kind == "paired"))
        torch.testing.assert_close(shown[:3], given.masked_fill(hidden, 0), atol=0.004, rtol=0)
        torch.testing.assert_close(taught, source if kind == "foreground" else target, atol=0.004, rtol=0)


def test_borrowed_masks_and_known_overlaps():
    borrowed = next(version("background", lenders=[Scene("test", 2, 9)]).conditions(9))[3] > 0
    assert torch.equal(borrowed, scene("test", 2, 9).mask)
    row, patterns = version("paired", overlap=2), set()
    for shown, taught in zip(row.conditions(9), row.targets(9), strict=True):
        patterns.add(tuple(holed := shown[3].flatten(1).any(1).tolist()))
        assert torch.equal(shown[:3, :2], taught[:, :2]) == (not holed[0])
    assert patterns == {(True,) * 9, (False,) * 2 + (True,) * 7}


@pytest.mark.parametrize("overlap", [None, 4])
def test_later_chunks_see_what_is_filled_and_frames_are_read_as_needed(overlap):
    codec, calls, read = FrozenCodec(Codec()), [], []
    frame, hole = torch.full((1, 16, 16, 3), 200, dtype=torch.uint8), torch.ones(1, 16, 16, dtype=torch.bool)

    def sample(condition, history, source):
        calls.append((condition, history))
        return torch.full_like(condition[:, 4:], len(calls))

    def frames():
        for index in range(29):
            read.append(index)
            yield frame, hole & (index < 9 or index >= 18 or overlap is not None)

    filler, results = Filler(codec, (16, 16), WINDOW, overlap, Paste(dilation=0), False, True), []
    for result in filler(sample, frames()):
        assert len(read) - len(results) <= 9
        results.append(result)
    assert len(results) == 29
    if overlap is None:
        assert filler.seams(29) == [9, 18, 27]
        assert len(calls) == 3  # the second chunk has no hole
        assert all(torch.equal(result, frame) for result in results[9:18])
        assert not calls[0][1].present.any()
        copied = codec.encode(torch.full((1, 3, 9, 16, 16), 200 / 127.5 - 1), None)
        expected = torch.cat(
            [F.pad(torch.ones_like(copied[:, :, :1]), (0, 0, 0, 0, 0, 1)), torch.ones_like(copied), copied], 2
        )
        torch.testing.assert_close(calls[1][1].frames, expected)
    else:
        assert filler.seams(29) == [9, 14, 19, 24]
        condition, history = calls[1]
        assert history is None
        assert condition[0, :4, :, 0, 0].T.flatten().tolist() == [0] * 7 + [1] * 5
        known = F.pad(torch.stack(results[5:9], 1).movedim(-1, 1) / 127.5 - 1, (0, 0, 0, 0, 0, 5))
        torch.testing.assert_close(condition[:, 4:], codec.encode(known, None))


def hole_psnr(fill, world, number):
    source, target, mask = scene("validation", number, 9, world)
    return HolePsnr()(fill(to_frames(source), mask)[None], to_frames(target)[None], mask[None])


@pytest.mark.parametrize("side", [32, 200])  # the larger hole is solved at a lower resolution
def test_interpolation_continues_a_ramp_and_reads_nothing_in_the_hole(side):
    ramp = torch.linspace(20, 230, side).round().byte().expand(1, 3, side, side).movedim(1, -1)
    mask = torch.zeros(1, side, side, dtype=torch.bool)
    mask[:, side // 4 : -side // 4, side // 4 : -side // 4] = True
    filled = baselines.interpolated(ramp.masked_fill(mask[..., None], 255), mask)
    assert (filled.float() - ramp).abs().max() <= 4
    assert torch.equal(filled[~mask], ramp[~mask])
    assert (baselines.interpolated(ramp, mask | True) == 128).all()


def test_the_nearest_frame_is_found_behind_a_still_hole_in_a_pan():
    wide = to_frames(scene("validation", 0).target)[0]
    clip = torch.stack([wide[:40, 2 * frame : 2 * frame + 40] for frame in range(9)])
    mask = torch.zeros(9, 40, 40, dtype=torch.bool)
    mask[:, 10:30, 18:24] = True
    assert (baselines.nearest_frame(clip.masked_fill(mask[..., None], 255), mask).float() - clip).abs().max() <= 1


def test_baselines_solve_the_waves_but_not_the_discs():
    for number in range(3):
        assert hole_psnr(baselines.nearest_frame, "waves", number) > 40
        assert hole_psnr(baselines.interpolated, "waves", number) > 28
        assert max(hole_psnr(fill, "discs", number) for fill in (baselines.nearest_frame, baselines.interpolated)) < 13
