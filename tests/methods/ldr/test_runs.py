"""LDR from the outside: its commands, its starter and its refusals."""

import json
import shutil

import pytest
import torch
from lightning import Trainer
from PIL import Image
from safetensors.torch import save_file

import lightning_video as lv
from lightning_video.data import PhyWorld, SimulatedPhysics, read_video, write_phyworld
from lightning_video.media.video_out import write_video
from lightning_video.methods.ldr.phyworld import resized
from lightning_video.methods.ldr.phyworld_file import PhyWorldFile
from lightning_video.methods.ldr.views import error_map
from lightning_video.options import PhyWorldFiles
from tests.distributed.launching import logged
from tests.methods.ldr.tiny import SAMPLE, SPLIT, vgg_tensors
from tests.tiny import command, overrides, summary, train

CLIP = {"input": SAMPLE, "shard": "00000", "row": 1}


@pytest.fixture(scope="module")
def starter():
    return lv.load("starter:ldr").cpu()


@pytest.fixture
def three(tmp_path):
    write_video(tmp_path / "three", PhyWorldFile(SAMPLE).video("00000", 1)[:3], 8)
    return tmp_path / "three"


def validated(regime, data):
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, use_distributed_sampler=False)
    return trainer.validate(regime, datamodule=data, verbose=False)[0]


def test_the_starter_beats_extrapolation_on_simulated_and_stored_clips(starter, tmp_path):
    split = write_phyworld(path := tmp_path / "balls.hdf5", "billiards", 4, 4, frames=16)
    files = PhyWorldFiles(path=path, validation_path=path, split_path=split)
    for data in (SimulatedPhysics(tasks=["billiards"], validation_clips=8), PhyWorld(billiards=files)):
        scores = validated(starter, data)
        for kind in ("id", "ood"):
            assert scores[f"val/{kind}_pos"] < 0.7 * scores[f"val/{kind}_pos_extrapolated"]


def test_extrapolation_is_logged_and_solves_uniform_motion(starter):
    scores = validated(starter, SimulatedPhysics(validation_clips=2))
    assert scores["val/id_pos_extrapolated"] == pytest.approx(scores["val/id_pos_true_frames"], abs=0.05)


@pytest.mark.parametrize("colour", [(0, 160, 0), (255, 160, 0), (0, 0, 0), (150, 0, 200)])
def test_the_starter_moves_a_ball_of_any_colour_in_any_direction(colour, starter, tmp_path):
    axis, ink = torch.arange(32.0), 255 - torch.tensor(colour)
    for number, step in enumerate(torch.tensor([[0.8, 0], [0, -0.8], [-0.6, 0.6]])):
        x, y = (16 + torch.arange(-4, -1)[:, None] * step).T[..., None, None]
        cover = (4 - torch.hypot(axis - x, axis[:, None] - y)).clamp(0, 1)
        write_video(given := tmp_path / f"{number}", (255 - cover[..., None] * ink).byte(), 8)
        last = (255 - starter.generate(input=given, frames=8).frames[-1]).float()
        found = (last.amax(-1) > 80).nonzero().float().mean(0).flip(0)
        assert (found - 16 - 3 * step).norm() < 1.5  # it has gone 4 pixels


def test_a_collapsed_blend_is_reported(starter, caplog):
    validated(starter, SimulatedPhysics(validation_clips=1))
    assert "collapsed" not in caplog.text
    collapsed = lv.load("starter:ldr").cpu()
    head = collapsed.networks.network("predictor").blend.head
    head.weight.data.zero_()
    head.bias.data[0] = 9
    assert validated(collapsed, SimulatedPhysics(validation_clips=1))["val/background"] > 0.98
    assert "collapsed to the background" in caplog.text


def test_three_frames_or_a_clip_give_any_horizon(starter, three, monkeypatch):
    short, long = starter.generate(input=three).frames, starter.generate(**CLIP, frames=40).frames
    assert (short.shape, long.shape) == ((16, 32, 32, 3), (40, 32, 32, 3))
    assert torch.equal(short[:3], resized(read_video(three).frames, 32))
    torch.testing.assert_close(long[:16], short, atol=1, rtol=0)
    monkeypatch.setattr("lightning_video.methods.ldr.regime.FRAMES_AT_ONCE", 4)
    torch.testing.assert_close(starter.generate(input=three).frames, short, atol=1, rtol=0)


def test_grey_pictures_of_any_shape_are_taken(starter, three):
    for path in three.iterdir():
        Image.open(path).convert("L").resize((32, 50)).save(path)
    assert starter.generate(input=three, frames=4).frames.shape == (4, 32, 32, 3)


def test_the_comparison_and_the_keypoints(starter, tmp_path):
    plain, truth = starter.generate(**CLIP).frames, resized(PhyWorldFile(SAMPLE).video("00000", 1)[:16], 32)
    compared = starter.generate(**CLIP, view="comparison").frames
    assert torch.equal(compared, torch.cat([truth, error_map(truth, plain), plain], 2))

    marked, large = (starter.generate(**CLIP, size=128, keypoints=flag).frames for flag in (True, False))
    columns = (marked != large).any(-1).sum(1).float()
    assert ((columns * torch.arange(128)).sum(1) / columns.sum(1)).diff().sum() > 5  # they move right with the ball

    settings = ["shard=00000", "row=1", "view=comparison", "keypoints=true", "size=64", "frames=32"]
    command("generate", "run=starter:ldr", f"input={SAMPLE}", *settings, f"output={tmp_path}/out.mp4")
    video = read_video(tmp_path / "out.mp4")
    assert (video.frames.shape, video.times[8]) == ((32, 64, 192, 3), 1)
    expected = starter.generate(**CLIP, view="comparison", keypoints=True, size=64, frames=32).frames
    assert (video.frames.float() - expected).abs().mean() < 6  # what H.264 does to thin coloured lines


def test_bad_requests_are_refused_before_weights_load(three, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("lightning_video.methods.base.Networks", None)
    two = shutil.copytree(three, tmp_path / "two")
    max(two.iterdir()).unlink()
    (tmp_path / "text.hdf5").write_text("text")
    for settings, cause in {
        "": "give input=",
        f"input={two}": "starts from 3 frames, but",
        f"input={three} view=comparison": "give a whole clip",
        f"input={three} row=1": "no shard or row",
        f"input={three} frames=3": "counts the 3 given",
        f"input={SAMPLE} row=4": "has 4 clips",
        f"input={SAMPLE} view=comparison frames=33": "set frames=32",
        f"input={tmp_path}/text.hdf5": "not HDF5",
        f"input={three} size=33": "odd",
    }.items():
        assert cause in refusal("generate", "run=starter:ldr", *settings.split(), f"output={tmp_path}/out.mp4")


def test_bad_settings_are_refused(tmp_path, refusal):
    files = f"data=phyworld +data.uniform.path={SAMPLE}"
    for settings, cause in {
        "regime.frames=3": "nothing to predict",
        "data.size=20": "multiple of 8",
        "model.grid=10": "multiple of 4",
        "regime/distance=vgg data.size=64": "levels=4 leaves under 16 px of data.size=64; set levels=3",
        "data=phyworld": "+data.<task>.path=",
        files: "shard 00001 looks like parabola",
        f"{files} +data.uniform.shards=[00000] regime.frames=33": "clips of 32 frames",
        f"{files} +data.uniform.shards=[00000] +data.uniform.split_path={SPLIT}": "no clip to train on",
        "regime/distance=vgg regime.distance.levels=1": "fetching it from the Hub failed",
    }.items():
        assert cause in refusal("run", *overrides("ldr", *settings.split()), f"output_dir={tmp_path}")
    assert not list(tmp_path.rglob("*.mp4"))


def test_a_joint_run_on_files_scores_each_task_and_follows_the_curriculum(tmp_path):
    files = [
        f"+data.{task}={{path:{SAMPLE},validation_path:{SAMPLE},split_path:{SPLIT},shards:[{shard}]}}"
        for task, shard in (("parabola", "00001"), ("collision", "00002"))
    ]
    curriculum = ["regime.frames=16", "regime.full_horizon_at=8", "regime.accumulate=2", "data.batch_size=1"]
    run = train("ldr", tmp_path / "run", "data=phyworld", *files, *curriculum, "steps=1")
    command("run", f"resume={run}", "steps=3")
    assert [row["train/horizon"] for row in logged(run)] == [4, 4, 8]
    scores = summary(run)
    each = [scores[f"val/{task}_id_pos_repeat_last"] for task in ("parabola", "collision")]
    assert scores["val/id_pos_repeat_last"] == pytest.approx(sum(each) / 2)
    assert (scores["val/n_id"], scores["val/collision_n_ood"]) == (2, 1)
    assert "val/collision_id_pos_full_true_frames" in scores
    assert "not of held-out clips" in (run / "run.log").read_text()


def test_a_vgg_run_needs_its_network_only_to_train(tmp_path, three, refusal):
    save_file(tensors := vgg_tensors(), vgg := tmp_path / "vgg.safetensors")
    distance = ["regime/distance=vgg", f"regime.distance.weights={vgg}", "regime.distance.levels=1"]
    run = train("ldr", tmp_path / "run", *distance, "steps=1", "regime.frames=4", "data.batch_size=1")
    assert next(run.rglob("*.ckpt")).stat().st_size < 2e6
    save_file(tensors | {"features.0.bias": torch.zeros(64)}, vgg)
    assert "frozen weights of distance" in refusal("run", f"resume={run}", "steps=2")
    vgg.unlink()
    assert lv.load(run).generate(input=three).frames.shape == (4, 16, 16, 3)


def test_an_export_records_its_size_and_starts_a_run(starter, tmp_path):
    export = starter.export(tmp_path / "export")
    assert json.loads((export / "export.json").read_text())["height"] == 32
    small = ["steps=1", "data.validation_clips=2", "trainer.accelerator=cpu", f"output_dir={tmp_path}/run"]
    command("run", "+experiment=ldr", f"weights={export}", *small)
    expected = validated(starter, SimulatedPhysics(tasks=["billiards"], validation_clips=2))["val/id_pos"]
    assert summary(tmp_path / "run")["val/id_pos_before"] == pytest.approx(expected)
