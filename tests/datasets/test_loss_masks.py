"""A mask beside a clip: which file it is, how it lines up with the clip, and what it does to the loss."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_video import data
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.flow import FlowSchedule
from lightning_video.reports.reading import curves_of
from tests import variants
from tests.datasets.fine_tuning import still, surveyed, tuned
from tests.made_footage import captioned, pattern, patterns, write_clip
from tests.tiny import assert_same_weights, command, summary, train


def paint(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def flat(level):
    return np.full((48, 64, 3), level)


def first_loss(run):
    return curves_of(RunDir(run))["train/loss"][0][1]


def misfit(clip):
    """How far the mask's frames are from the clip's, where the mask shows the same picture."""
    own, mask = (torch.stack(list(each.chunks(clip.length))) for each in (clip, clip.mask))
    return (own - mask).abs().mean((1, 3, 4)).max()


def test_masks_are_found_by_name_and_never_trained_on(tmp_path):
    for name in ("a", "b", "c", "d", "two"):
        captioned(tmp_path / f"{name}.mp4", 5)
    for name in ("e.png", "e_mask.png", "gas_mask.png", "lost.mask.png"):  # a captioner has seen them all
        still(tmp_path / name)
    for name in ("a.mask.png", "B-MaskLabel.PNG", "two_mask.png", "two.mask.jpg", "d_mask/1.png"):
        paint(tmp_path / name, flat(255))
    write_clip(tmp_path / "c_mask.mp4", patterns(5))
    samples, skipped = data.scan(tmp_path)
    found = {sample.path.name: sample.mask and sample.mask.name for sample in samples}
    expected = {"a.mp4": "a.mask.png", "b.mp4": "B-MaskLabel.PNG", "c.mp4": "c_mask.mp4", "d.mp4": "d_mask"}
    assert found == expected | {"e.png": "e_mask.png", "gas_mask.png": None}
    assert {each.path.name for each in skipped} == {"two.mp4", "e_mask.png", "lost.mask.png"}
    (tmp_path / "list.csv").write_text("path,caption\nc.mp4,one\nc_mask.mp4,two\n")
    assert [(s.path.name, s.mask.name) for s in data.scan(tmp_path / "list.csv").samples] == [("c.mp4", "c_mask.mp4")]


def test_masks_among_a_folder_of_frames_are_not_its_frames(tmp_path):
    for name in (*(f"{number}.png" for number in range(5)), "0_mask.png"):
        paint(tmp_path / "walk" / name, flat(9))
    (tmp_path / "walk.txt").write_text("a walk")
    samples, (skipped,) = data.scan(tmp_path)
    assert not samples
    assert "move them to a folder walk_mask" in skipped.reason


@pytest.mark.parametrize("kind", ["same", "mislabelled", "faster", "frames"])
def test_a_moving_mask_follows_the_cut_crop_and_rate(kind, tmp_path):
    write_clip(tmp_path / "a.mp4", patterns(30), rate=24)
    (tmp_path / "clips.csv").write_text('path,caption,cut,crop\na.mp4,a,"[4,26]","[8,64,4,40]"\n')
    large = patterns(30, 96, 128)
    if kind == "frames":
        for number, frame in enumerate(large):
            paint(tmp_path / "a_mask" / f"{number}.png", frame)
    else:
        frames = [frame for frame in large for _ in range(1 + (kind == "faster"))]
        write_clip(tmp_path / "a_mask.mp4", frames, rate={"same": 24, "mislabelled": 30, "faster": 48}[kind])
    (clip,) = surveyed(tmp_path).clips
    assert clip.tail
    assert misfit(clip) < 0.03  # one frame off gives 0.04 or more


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_mask_of_a_turned_clip_may_be_drawn_either_way_up(is_stored, tmp_path):
    write_clip(tmp_path / "a.mp4", [pattern()] * 5, edit=lambda stream: stream.set_display_rotation(90))
    (tmp_path / "a.txt").write_text("a")
    shown = data.read_video(tmp_path / "a.mp4").frames[0].numpy()
    assert shown.shape == (64, 48, 3)
    paint(tmp_path / "a_mask.png", pattern() if is_stored else shown)
    assert misfit(surveyed(tmp_path).clips[0]) < 0.03


def test_a_clip_whose_mask_does_not_fit_is_skipped(tmp_path):
    for name in ("good", "shape", "short", "damaged"):
        captioned(tmp_path / f"{name}.mp4", 12)
    paint(tmp_path / "shape_mask.png", np.zeros((64, 48)))
    write_clip(tmp_path / "short_mask.mp4", patterns(6))
    (tmp_path / "damaged_mask.png").write_text("no picture")
    folder = surveyed(tmp_path)
    assert [clip.short_name for clip in folder.clips] == ["good.mp4"]
    causes = ["cannot be read", "give it the clip's shape", "it has 6 frames, and its clip 12"]
    assert [cause in each.reason for cause, each in zip(causes, folder.skipped, strict=True)] == [True] * 3


def test_weights_are_the_red_channel_over_each_latent_and_follow_an_edit(tmp_path):
    captioned(tmp_path / "a.mp4", 9, 32, 32)
    for shown in ([0, 5, 6], [1]):
        for number in range(9):
            frame = np.full((32, 32, 3), (0, 255, 255))
            frame[:, :20, 0] = 255 * (number in shown)
            paint(tmp_path / "a_mask" / f"{number}.png", frame)
        folder = surveyed(tmp_path, encoded=True)
        (item,) = folder.splits.training
        stride = 32 // item.entry.shape[-1]
        across = ((20 - torch.arange(0, 32, stride)) / stride).clamp(0, 1)
        by_frame = torch.tensor([1, 0, 0.5] if 0 in shown else [0, 0.25, 0])
        torch.testing.assert_close(item.mask.read(0)[0, :, 0], by_frame[:, None] * across)
    assert (folder.cache.made["latents"], folder.cache.made["masks"]) == (0, 1)


def test_the_loss_is_the_mean_of_weighted_errors_at_any_stage():
    mask, error = torch.zeros(1, 1, 1, 4, 4), torch.tensor([[1.0, 2.0], [3.0, 4.0]]).expand(1, 3, 1, 2, 2)
    mask[..., :2, :3] = 1
    assert FlowSchedule().loss(error, 0 * error, torch.ones(1), mask) == (1 + 0.5 * 4) / 4


def test_a_mask_scales_the_losses_of_training_and_validation(tmp_path, caplog):
    losses = {}
    for level in (None, 51, 0):
        still(tmp_path / "clips" / "a.png")
        if level is not None:
            paint(tmp_path / "clips" / "a_mask.png", flat(level))
        run = tuned(tmp_path / f"{level}", f"data.path={tmp_path}/clips", "steps=1")
        losses[level] = first_loss(run), summary(run)["val/training_set_loss_before"]
    assert losses[51] == pytest.approx([0.2 * loss for loss in losses[None]], rel=1e-4)
    assert losses[0] == (0, 0)
    assert summary(run)["val/training_set_loss"] == 0
    assert "a.png is black" in caplog.text
    command("run", f"resume={tmp_path}/51", "steps=2")
    assert "1 replaced (a.png)" in caplog.text
    assert "val/training_set_loss_before" not in summary(tmp_path / "51")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*variants.LAYOUTS, "history", "pyramid"])
def test_every_backbone_is_weighted_and_a_white_mask_changes_nothing(name, tmp_path):
    def run(label, level):
        folder = tmp_path / f"clips_{label}"
        shutil.copytree(tmp_path / "original", folder)
        for clip in folder.glob("*.mp4") if level else ():
            paint(clip.with_name(f"{clip.stem}_mask.png"), flat(level))
        own = [f"data.path={folder}", "++trainer.limit_val_batches=0"]
        if name in variants.LAYOUTS:
            command("run", *variants.tuning(name, tmp_path, *own, f"output_dir={tmp_path / label}"))
            return tmp_path / label
        more = ["data.size=[128,128]", "data.reductions=[2]", *["regime.packed=true"] * (name == "pyramid")]
        return train(name, tmp_path / label, "data=folder", "regime.window.chunk=2", *more, *own)

    for number in range(2):
        captioned(tmp_path / "original" / f"{number}.mp4", 10, first=number)
    plain, white, grey = run("plain", None), run("white", 255), run("grey", 51)
    assert_same_weights(plain, white, atol=1e-6)
    assert first_loss(grey) == pytest.approx(0.2 * first_loss(plain), rel=1e-4)
