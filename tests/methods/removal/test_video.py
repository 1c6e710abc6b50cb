"""Removing an object from video: what `generate` keeps, and what training carries."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import lightning_video as lv
from lightning_video.data import read_mask, read_video
from lightning_video.media.video_in import frame_rate
from lightning_video.media.video_out import to_frames, write_video
from lightning_video.methods.removal.baselines import mean_fill
from lightning_video.methods.removal.request import RemovalRequest
from lightning_video.methods.removal.video.condition import stored_condition
from lightning_video.methods.removal.video.scenes import scene
from lightning_video.metrics import HolePsnr
from tests.distributed.launching import logged
from tests.profiles.removal import SEQUENCE
from tests.tiny import FOOTAGE, PROFILES, command, overrides, state, summary, train

PLAIN = FOOTAGE / "masks" / "masks" / "plain.png"


@functools.cache
def starter(overlap=None):
    regime = lv.load("starter:removal")
    regime.overlap = overlap
    return regime


def saved(path, frames):
    """Frames, or masks as white on black."""
    write_video(path, frames if frames.ndim == 4 else frames[..., None].expand(-1, -1, -1, 3).byte() * 255, 16)
    return path


def saved_scene(folder, number, frames):
    source, target, mask = scene("test", number, frames)
    parts = {"video": to_frames(source), "target": to_frames(target), "mask": mask}
    return {name: str(saved(folder / f"{name}{number}", value)) for name, value in parts.items()}


@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 90), st.integers(1, 150)),
    holes=st.sampled_from(["empty", "full", "dust", "box", "box", "late"]),
    options=st.fixed_dictionaries(
        {"dilation": st.integers(0, 9), "compensate": st.booleans(), "closing": st.sampled_from([0, 0, 4])}
    ),
    overlap=st.sampled_from([None, 3]),
)
@example(size=(1, 1, 1), holes="full", options={"dilation": 0}, overlap=None)
@example(size=(10, 33, 47), holes="full", options={"dilation": 8, "compensate": True}, overlap=3)
@example(size=(3, 64, 64), holes="empty", options={"dilation": 8}, overlap=None)
@example(size=(11, 90, 150), holes="box", options={"dilation": 0, "compensate": True}, overlap=None)
def test_outside_pixels_are_kept_and_inside_pixels_are_ignored(size, holes, options, overlap):
    stream = torch.Generator().manual_seed(sum(size))
    source, other = torch.randint(256, (2, *size, 3), dtype=torch.uint8, generator=stream)
    mask = torch.rand(size, generator=stream) < {"full": 2, "dust": 0.004}.get(holes, 0)
    for index in range(size[0]) if holes == "box" else [-1] * (holes == "late"):
        mask[index, size[1] // 3 : size[1] // 2 + 1, size[2] // 2 + abs(index) :][:, :9] = True
    with tempfile.TemporaryDirectory() as name:
        folder, regime, results = Path(name), starter(overlap), []
        request = {"mask": saved(folder / "mask", mask), "steps": 1, **options}
        for index, frames in enumerate([source, torch.where(mask[..., None], other, source)]):
            regime.result.write(
                regime.request(input=saved(folder / f"in{index}", frames), **request), folder / f"out{index}"
            )
            results.append(read_video(folder / f"out{index}").frames)
    reach = options["dilation"] + options.get("closing", 0)
    outside = F.max_pool2d(mask.float(), 2 * reach + 1, 1, reach) == 0
    assert results[0].shape == source.shape
    assert torch.equal(results[0][outside], source[outside])
    assert torch.equal(*results)
    assert (results[0] != source).any(-1)[mask].all()


def test_the_starter_fills_new_scenes_and_strength_keeps_some_of_the_source(tmp_path):
    row = saved_scene(tmp_path, 0, 30)
    source, target, mask = read_video(row["video"]).frames, read_video(row["target"]).frames, read_mask(row["mask"])

    def result(**extra):
        return starter().generate(input=row["video"], mask=row["mask"], **extra).frames

    def psnr(frames, truth=target):
        return HolePsnr()(frames[None], truth[None, : len(frames)], mask[None, : len(frames)])

    whole = result()
    assert psnr(whole) > max(psnr(source), psnr(mean_fill(source, mask))) + 5
    assert psnr(result(strength=0.25, frames=9), source) > psnr(whole[:9], source) + 1
    assert not torch.equal(result(seed=1, frames=9), whole[:9])


def sound(path):
    with av.open(path) as container:
        return [(p.pts * p.time_base, bytes(p)) for p in container.demux(audio=0) if p.size]


@pytest.mark.parametrize("name", ["audio_first.mp4", "variable_rate.mp4", "odd_65x49.webm", "ntsc_30_frames.mp4"])
def test_a_result_keeps_size_frames_times_and_sound(name, tmp_path):
    source = read_video(path := FOOTAGE / "clips" / name)
    Image.new("L", source.frames.shape[2:0:-1]).save(tmp_path / "mask.png")
    edit = RemovalRequest(input=path, mask=tmp_path / "mask.png").edit
    for output in (tmp_path / "result.mp4", tmp_path / "result.webm"):
        edit.write(output, (frame for frame, _ in edit))
        result = read_video(output)
        torch.testing.assert_close(result.times, source.times, atol=1e-3, rtol=0)
        assert (result.frames.float() - source.frames).abs().mean() < 6
        assert frame_rate(output) == pytest.approx(frame_rate(path), rel=1e-4)
    if name == "audio_first.mp4":
        assert sound(tmp_path / "result.mp4") == sound(path)
        assert sound(tmp_path / "result.webm")[-1][0] == pytest.approx(sound(path)[-1][0], abs=0.07)


def test_the_command_writes_a_picture_for_a_picture_and_keeps_frame_names(tmp_path, monkeypatch, refusal, caplog):
    monkeypatch.chdir(tmp_path)
    picture = shutil.copyfile(FOOTAGE / "masks/images/plain.png", "picture.png")
    line = ["generate", "run=starter:removal", f"mask={PLAIN}"]
    command(*line, f"input={picture}", "guidance=2")
    changed = np.any(np.asarray(Image.open("generated.png")) != np.asarray(Image.open(picture).convert("RGB")), -1)
    assert changed[4:18, 6:26].any()
    assert not changed[20:].any()
    assert "never trained" in caplog.text
    command(*line, f"input={SEQUENCE / 'frames'}", "frames=3", "output=frames")
    assert sorted(path.name for path in Path("frames").iterdir()) == ["1.png", "2.png", "3.png"]

    monkeypatch.setattr("lightning_video.methods.base.Networks", None)
    assert "would be lost" in refusal(*line, f"input={picture}", f"output={picture}")
    assert "cannot write '.png'" in refusal(*line, f"input={SEQUENCE / 'frames'}", "output=a.png")
    assert "leaves none of the 4 steps" in refusal(*line, f"input={picture}", "strength=0.1")
    assert "mask: there is none" in refusal(*line[:2], f"input={picture}")
    assert "input: there is none" in refusal(*line)


@pytest.mark.slow
def test_the_condition_trains_in_full_beside_a_lora_and_travels_with_the_run(tmp_path):
    lora = ["weights=starter:removal", "lora={rank:2}", "regime.transformer.optim.lr=0.3", "data.foreground=0.5"]
    first = train("removal", tmp_path / "first", *lora, "regime.transformer.ema={decay:0.5}", "steps=3")
    trained, start = (stored_condition(source) for source in (str(first), "starter:removal"))
    assert (start.config["knows_foreground"], trained.config["knows_foreground"]) == (False, True)
    assert all(
        not torch.allclose(read(), start.tensors[name]().float(), atol=1e-3) for name, read in trained.tensors.items()
    )
    regime, request = lv.load(first), {"input": FOOTAGE / "masks/images/plain.png", "mask": PLAIN}
    assert not torch.equal(regime.generate(**request).frames, regime.generate(**request, guidance=3).frames)
    live = lv.load(first, ema=False).condition("transformer").embedding_layer.weight
    assert torch.equal(live, state(first)["networks.heads.transformer.embedding_layer.weight"])
    assert not torch.equal(live, regime.condition("transformer").embedding_layer.weight)
    for index, weights in enumerate([first, regime.export(tmp_path / "export")]):
        second = train("removal", tmp_path / f"second{index}", f"weights={weights}", "steps=1")
        assert summary(second)["val/hole_psnr_before"] == pytest.approx(summary(first)["val/hole_psnr"], abs=1e-2)
    assert abs(summary(first)["val/hole_psnr"] - summary(first)["val/hole_psnr_before"]) > 0.5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("teacher=starter:history", "not trained for removal"),
        ("teacher=starter:removal regime.distillation.features.teacher=[3]", "does not match teacher tap 3"),
        ("weights=starter:removal regime.num_embeddings=4", "regime.num_embeddings=20"),
        ("regime.overlap=9 regime.corruption=null", "leaves none"),
        ("regime.overlap=2", "corruption to null"),
        ("regime.sees_source=true data.background=1", '"target"'),
        ("data.masks.shapes.preset=medum_512", "medium_512"),
        ("data=demo", "MaskedVideos"),
    ],
)
def test_refusals(settings, words, refusal):
    assert words in refusal("run", "+experiment=removal", "dry_run=true", *settings.split())


def test_annotated_rows_of_every_kind_train_and_bad_ones_are_named(tmp_path):
    pairs, clip = [saved_scene(tmp_path, number, 20) for number in range(2)], str(FOOTAGE / "clips/plain_bt709.mp4")
    rows = [
        *(pair | {"prompt": "background"} for pair in pairs),
        {"video": str(SEQUENCE / "frames"), "mask": str(SEQUENCE / "masks"), "prompt": "foreground"},
        {"video": clip, "prompt": "background"},
        {"video": clip, "mask": str(PLAIN), "prompt": "background"},
        {"video": clip, "mask": str(SEQUENCE / "masks"), "prompt": "foreground"},
        pairs[0] | {"video": str(SEQUENCE / "frames"), "mask": str(PLAIN), "prompt": "background"},
        {"video": str(FOOTAGE / "broken/too_short.mp4"), "prompt": "background"},
    ]
    rows[6]["target"] = clip
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ["data=folder", f"data.path={path}", "data.versions=2", "data.size=[32,48]", "data.workers=1"]
    run = train("removal", tmp_path / "run", *data, "regime.sees_source=true")
    log = (run / "run.log").read_text().splitlines()
    for line, cause in ((6, "has 21 masks"), (7, "33 frames of 64x48"), (8, "too short")):
        assert sum(f"rows.jsonl, line {line}" in entry and cause in entry for entry in log) == 1
    assert sum("Skipped" in entry for entry in log) == 3
    assert (run / "train_jsons" / "rows.jsonl").read_bytes() == path.read_bytes()
    assert summary(run)["val/hole_psnr_input"] < 15 < summary(run)["val/hole_psnr_ceiling"]


@pytest.mark.slow
def test_a_folder_of_plain_videos_gets_random_holes(tmp_path, refusal):
    frames = read_video(FOOTAGE / "captions" / "crlf.mp4").frames
    for number, clip in enumerate((frames, frames.flip(1), frames.flip(2))):  # copies could not be held out
        write_video(tmp_path / "clips" / f"{number}.mp4", clip, 16)
    run = train("removal", tmp_path / "run", "data=folder", f"data.path={tmp_path / 'clips'}", "data.versions=1")
    assert summary(run)["val/hole_psnr_input"] < 15 < summary(run)["val/hole_psnr_ceiling"]
    assert "holds no video" in refusal("run", *overrides("removal", "data=folder", f"data.path={SEQUENCE}"))


@pytest.mark.slow
def test_a_wan_model_starts_as_itself_and_trains_with_overlapping_windows(tmp_path):
    torch.manual_seed(0)
    size = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "num_layers": 2, "freq_dim": 16}
    (wan := WanTransformer3DModel(**size, in_channels=8, out_channels=8, text_dim=32)).save_pretrained(tmp_path / "wan")
    line = [f"weights={tmp_path / 'wan'}", "lora={rank:2}", "regime.overlap=3", "regime.corruption=null"]
    noisy, condition, sigma = torch.randn(1, 8, 3, 4, 6), torch.randn(1, 12, 3, 4, 6), torch.tensor([0.5])

    def difference(steps):
        regime = lv.load(train("removal", tmp_path / str(steps), *line, f"steps={steps}"))
        ours, _ = regime.predict("transformer", noisy, sigma, condition, torch.tensor([False]), None)
        tokens = regime.condition("transformer").embedding_layer.weight[None, :10]
        assert regime.generate(**PROFILES["removal"].request).frames.shape == PROFILES["removal"].generated
        return (ours - wan(noisy, 1000 * sigma, tokens).sample).abs().max()

    assert difference(0) < 1e-5 < 1e-4 < difference(3)


@pytest.mark.slow
def test_a_student_that_equals_its_teacher_has_nothing_to_copy(tmp_path):
    def first_step(name, weights):
        run = train("removal", tmp_path / name, f"weights={weights}", "teacher=starter:removal", "steps=1")
        return logged(run)[0], summary(run)

    same, scores = first_step("same", "starter:removal")
    assert same["train/features"] == same["train/output"] == 0
    assert scores["val/hole_psnr_teacher"] == scores["val/hole_psnr_before"]
    other, _ = first_step("other", "starter:history")
    assert min(other["train/features"], other["train/output"]) > 0.1
