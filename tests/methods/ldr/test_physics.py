"""The simulator, PhyWorld's files and the scores of position and radius."""

import json
import math
import pickle
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from lightning_video.core.batches import DataSpec
from lightning_video.core.errors import UserError
from lightning_video.data import PhyWorld, SimulatedPhysics, write_phyworld
from lightning_video.media.video_out import write_video
from lightning_video.methods.ldr.metrics import ExtrapolationError, detect_balls
from lightning_video.methods.ldr.phyworld import TASKS, resized, to_pixels, truth_of
from lightning_video.methods.ldr.phyworld_file import PhyWorldFile, read_split
from lightning_video.methods.ldr.simulator import STIFFNESS, TABLE, Scene, draw_scene, paint, simulate
from lightning_video.metrics import PositionError, RadiusError
from lightning_video.options import PhyWorldFiles
from tests.methods.ldr.tiny import SAMPLE, SPLIT, discs


def datasets(data, frames=6, seed=0):
    data.check_clips(frames)
    return data.datasets(SimpleNamespace(needs=lambda data: DataSpec(frames), seed=seed))


def same(a, b, atol=0.0):
    torch.testing.assert_close(a, b, atol=atol, rtol=0, equal_nan=True)


@pytest.mark.parametrize("task", TASKS[:5])
def test_the_simulator_repeats_the_sample(task):
    frames, truth = PhyWorldFile(SAMPLE).clip(task, f"{TASKS.index(task):05d}", 0, 32)
    init = truth.init[: {"collision": 4, "looming": 3}.get(task, 2)].tolist()
    first, second = truth.positions[:2, : 1 + (task == "collision")]
    fall = {"parabola": 2.5e-4, "bouncing": 5e-4}.get(task, 0)  # in the one step before the first frame
    xs = (first - (second - first) / 10)[:, 0].tolist()
    ours = simulate(Scene(task, init, xs, first[0, 1].item() + fall), 32)
    same(ours, truth, atol=1e-6)
    assert (paint(ours).float() - frames).abs().mean() < 1.5  # what H.264 leaves


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("inside", [True, False])
def test_scenes_keep_to_their_distribution(task, inside):
    scenes, balls = [draw_scene(task, inside, 32, seed) for seed in range(300)], 1 + (task == "collision")
    init, xs, y = (np.array(column) for column in list(zip(*scenes, strict=True))[1:4])
    r, v = init[:, :balls], init[:, balls : 2 * balls]
    assert (((r >= 0.7) & (r <= 1.4) & (v >= 1) & (v <= 4)).all(1) == inside).all()
    ends = (0.7, 1.4, 1, 4) if inside else (0.6, 2, 0.05, 6)
    assert (r.min(), r.max(), v.min(), v.max()) == pytest.approx(ends, abs=0.15)
    assert ((xs >= r) & (xs + r <= 10) & (y[:, None] > r) & (y[:, None] + r < 10)).all()
    if task == "looming":
        growth = np.abs(init[:, 2])
        assert (growth.min(), growth.max()) == pytest.approx((0, 0.03) if inside else (0.05, 0.09), abs=0.002)
        assert init[:, 2].min() < 0 < init[:, 2].max()
        assert (r[:, 0] + 31 * init[:, 2]).min() >= 0.2
    if task == "collision":
        contact = (xs[:, 1] - xs[:, 0] - r.sum(1)) / v.sum(1)
        assert 0.8 <= contact.min() < contact.max() <= 2.4


def test_a_billiard_ball_goes_any_way_and_keeps_its_energy():
    scenes = [draw_scene("billiards", seed % 2 == 0, 16, seed) for seed in range(100)]
    assert len({int(scene.heading % math.tau / math.tau * 8) for scene in scenes}) == 8
    for scene in scenes:
        path = simulate(scene, 16).positions[:, 0]
        steps, squeezed = path.diff(dim=0), ((path[1:] + path[:-1]) / 2 - 5).abs().sub(TABLE).clamp(min=0)
        same(steps[1], steps[0], atol=0.002)  # the given frames show no rebound
        assert (steps * steps[0] < 0).any()
        energy = (10 * steps).square().sum(1) + STIFFNESS * squeezed.square().sum(1)
        assert energy.tolist() == pytest.approx([scene.init[1] ** 2] * 15, rel=0.1)


def test_recolouring_keeps_the_ball_in_place_and_spares_validation():
    (plain, held), (coloured, held_too) = (datasets(SimulatedPhysics(recolour=share)) for share in (0, 1))
    darkest = [coloured[n].frames[0].flatten(0, 1).amin(0) for n in range(12)]
    assert {int(colour.argmin()) for colour in darkest} == {0, 1, 2}
    assert torch.equal((coloured[0].frames < 255).any(-1), (plain[0].frames < 255).any(-1))
    same(held[0], held_too[0])


def test_extrapolation_solves_uniform_motion_and_a_parabola_but_not_billiards():
    def errors(task):
        held_out = datasets(SimulatedPhysics(tasks=[task]), 12)[1]
        batch = default_collate([held_out[n] for n in range(0, 8, 2)])
        given = to_pixels(batch.frames), batch.truth, batch.in_distribution
        return [ExtrapolationError(accelerates)(*given)["id_pos_centred"] for accelerates in (False, True)]

    steady, accelerating = errors("parabola")
    assert accelerating < 0.15 < 0.4 < steady
    assert errors("uniform")[0] < 0.05
    assert min(errors("billiards")) > 0.5


def test_small_sizes_are_averaged_and_128_is_bilinear():
    lines = torch.zeros(1, 256, 256, 3, dtype=torch.uint8)
    lines[:, :, ::8] = 240  # bilinear would read none of these at 32 px
    assert resized(lines, 32).unique().tolist() == [30]
    assert resized(lines, 128).unique().tolist() == [0, 120]
    assert resized(lines[:, :100, :32], 32).shape == (1, 32, 32, 3)


@pytest.mark.parametrize("task", ["looming", "collision"])
def test_mirroring_takes_the_labels_along_and_spares_validation(task):
    (plain, held), (mirrored, held_too) = (datasets(SimulatedPhysics(tasks=[task], mirror=m)) for m in (0, 1))
    one, other = plain[0], mirrored[0]
    same(other.frames, one.frames.flip(2))
    same(resized(paint(other.truth), 32), other.frames, atol=1)
    same(other.truth.init, one.truth.init * torch.tensor([1, 1, -1, -1] if task == "collision" else [1, -1, 1, 1]))
    same(held[0], held_too[0])


def test_training_follows_the_seed_and_validation_does_not():
    data = SimulatedPhysics(tasks=TASKS[:5], validation_clips=1)
    (training, held), (other, held_too) = datasets(data), datasets(data, seed=1)
    assert sorted(training[place].truth.task for place in range(5)) == [0, 1, 2, 3, 4]
    inits = [tuple(each[place].truth.init.tolist()) for each in (training, other, held) for place in range(5)]
    assert len(set(inits)) == 15
    same(held[3], held_too[3])
    assert [(bool(held[n].in_distribution), bool(held[n].valid)) for n in (0, 1, 10)] == [(1, 1), (0, 1), (1, 0)]


@pytest.mark.parametrize("task", ["collision", "looming", "bouncing"])
def test_a_written_file_reads_back(task, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_video.methods.ldr.phyworld_file.SHARD_CLIPS", 2)
    split = write_phyworld(path := tmp_path / "clips.hdf5", task, 2, 1, frames=5)
    assert json.loads(split.read_text()) == [["00000", 0, True], ["00000", 1, True], ["00001", 0, False]]
    file = PhyWorldFile(path)
    assert file.check(task, 5, file.shards()) == {"00000": 2, "00001": 1}
    frames, truth = file.clip(task, "00001", 0, 5)
    assert (paint(truth).float() - frames).abs().mean() < 1.5
    with h5py.File(path) as ours, h5py.File(SAMPLE) as sample:
        for group in ours:
            written, known = ours[group]["00000"], sample[group][f"{TASKS.index(task):05d}"]
            assert (written.ndim, written.shape[2:], written.dtype) == (known.ndim, known.shape[2:], known.dtype)
    with pytest.raises(UserError, match="exists already"):
        write_phyworld(path, task, 1)


def test_a_split_holds_out_and_workers_read_what_one_process_does(tmp_path):
    (split := tmp_path / "split.json").write_text('[["00000", 3, false], ["00000", 1, true], ["00000", 2, false]]')
    uniform, looming = PhyWorldFiles(path=SAMPLE, split_path=split, shards=[0]), PhyWorldFiles(path=SAMPLE, shards=[4])
    training, held = datasets(PhyWorld(uniform=uniform, looming=looming, mirror=0, validation_clips=1))
    assert [held[n].truth.init[1] for n in range(len(held))] == [3.0, 5.5]
    alone = default_collate([training[place] for place in range(6)])  # more places than clips
    assert sorted(alone.truth.init[:, 1].tolist()) == [0.7, 0.7, 1.5, 1.5, 2.0, 2.0]
    write_video(tmp_path / "preview.mp4", alone.frames[0], 8)  # as a run does, which leaves FFmpeg's threads behind
    loader = DataLoader(pickle.loads(pickle.dumps(training)), batch_sampler=[range(6)] * 2, num_workers=2, timeout=60)
    for batch in loader:
        same(batch, alone)


def replacing(name, change):
    def edit(file):
        values = change(file[name][()])
        del file[name]
        file[name] = values

    return edit


def garbled(file):
    file["video_streams/00000"][0] = np.zeros(9, np.uint8)


@pytest.mark.parametrize(
    ("task", "shard", "edit", "cause"),
    [
        ("uniform", 0, lambda file: file.move("video_streams", "videos"), "no group video_streams .it holds init"),
        ("uniform", 0, lambda file: file.pop("init_streams/00000"), "no dataset init_streams/00000"),
        ("uniform", 0, replacing("video_streams/00000", lambda x: np.zeros((4, 9), np.uint8)), "variable-length"),
        ("uniform", 0, replacing("position_streams/00000", lambda x: x[:3]), r"is \[3, 32, 2\].*must be \[4, frames"),
        ("uniform", 0, replacing("position_streams/00000", lambda x: x[:, :5]), "clips of 5 frames"),
        ("uniform", 0, replacing("init_streams/00000", lambda x: x * [np.nan, 1]), "not finite"),
        ("uniform", 0, garbled, "row 0 of shard 00000 is no MP4"),
        ("looming", 4, lambda file: file.pop("radius_streams"), "no group radius_streams"),
        ("looming", 0, None, r"must be \[4, 3\] for looming"),
        ("uniform", 1, None, "looks like parabola, not uniform"),
        ("uniform", 4, None, "looks like looming, not uniform"),
        ("uniform", 2, None, "looks like collision"),
        ("parabola", 3, None, "looks like bouncing"),
        ("bouncing", 1, None, "looks like parabola"),
        ("uniform", 7, None, "no dataset video_streams/00007"),
    ],
)
def test_a_wrong_file_is_named(task, shard, edit, cause, tmp_path):
    with h5py.File(path := shutil.copyfile(SAMPLE, tmp_path / "copy.hdf5"), "r+") as file:
        if edit:
            edit(file)
    with pytest.raises(UserError, match=cause):
        training, _ = datasets(PhyWorld(**{task: PhyWorldFiles(path=path, shards=[shard])}))
        [training[place] for place in range(4)]


def test_padding_in_init_does_not_choose_the_task(tmp_path):
    with h5py.File(path := shutil.copyfile(SAMPLE, tmp_path / "copy.hdf5"), "r+") as file:
        replacing("init_streams/00000", lambda x: np.pad(x, ((0, 0), (0, 2))))(file)
    padded, plain = (datasets(PhyWorld(uniform=PhyWorldFiles(path=p, shards=[0])))[0] for p in (path, SAMPLE))
    same(padded[0], plain[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[["00000", 4, true]]', "row 4 of shard 00000, but .* has only 4 clips"),
        ('[["00009", 0, true]]', "no such shard"),
        ('[["00000", 0, true], ["00000", 0, false]]', "twice"),
        ('[["00000", -1, true]]', "entry 1"),
        ('[["00000", 0, "false"]]', "entry 1"),
        ("{}", "lists no clips"),
        ("[", "not valid JSON"),
    ],
)
def test_a_wrong_split_is_named(text, cause, tmp_path):
    with h5py.File(path := shutil.copyfile(SAMPLE, tmp_path / "copy.hdf5"), "r+") as file:
        for shard in range(1, 5):
            del file[f"video_streams/{shard:05d}"]
    (split := tmp_path / "split.json").write_text(text)
    with pytest.raises(UserError, match=f"data.uniform: .*{cause}"):
        datasets(PhyWorld(uniform=PhyWorldFiles(path=path, split_path=split)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_split_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "split.json").write_text(SPLIT.read_text(), encoding)
    assert read_split(tmp_path / "split.json") == read_split(SPLIT)


def test_the_floor_is_half_a_pixel_on_each_axis():
    batch = default_collate([datasets(SimulatedPhysics(mirror=0))[0][place] for place in range(8)])
    found = PositionError()(to_pixels(batch.frames), batch.truth, batch.in_distribution)
    assert found["id_pos"].item() == pytest.approx(10 / 32, abs=0.03)
    assert found["id_pos_centred"] < 0.06
    assert "ood_pos" not in found


def test_lost_balls_and_undefined_clips_are_counted():
    seen, lost = [[20, 20, 5]], [None]
    clips = [[seen] * 5, [seen] * 4 + [lost], [lost] * 5, [seen] * 5, [seen] * 5]
    video = to_pixels(torch.stack([discs(clip, 40) for clip in clips]))
    truth = default_collate([truth_of("uniform", [1, 0], [[x, 5]] * 5) for x in (5, 5, 5, 9.5, 9)])
    inside = torch.tensor([True] * 4 + [False])
    assert detect_balls(video)[0, 0, 0, :2].tolist() == [5, 5]
    found = {name: value.item() for name, value in PositionError()(video, truth, inside).items()}
    expected = {"n_id": 4, "id_pos": 2.5 / 2, "id_lost": 3 / 6, "id_pos_undefined": 2, "id_unscored": 1}
    expected |= {"n_ood": 1, "ood_pos": 4, "ood_lost": 0, "pos_gap": 2.75}  # a ball that touches the edge is in view
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert RadiusError()(video, truth, inside)["id_rad_undefined"] == 3
    with pytest.raises(UserError, match=r"\[5, 3, 5, S, S\]"):
        PositionError()(video[:, :, 3:], truth, inside)


def test_looming_keeps_the_radius_of_a_lost_ball():
    video = to_pixels(discs([[[20, 20, 5]]] * 4 + [[None]], 40))[None]
    truth = default_collate([truth_of("looming", [1, 0, 0], [[5, 5]] * 5, [1, 1, 1, 1, 2])])
    assert RadiusError()(video, truth, torch.tensor([True]))["id_rad"].item() == pytest.approx(0.5)


@pytest.mark.parametrize("opened", [{"mode": "r"}, {"mode": "r+"}, {"locking": True}, {"locking": False}])
def test_a_file_that_h5py_has_open_is_read(opened, tmp_path):
    expected = PhyWorldFile(SAMPLE).video("00000", 0)
    with h5py.File(path := shutil.copyfile(SAMPLE, tmp_path / "copy.hdf5"), **opened) as file:
        assert torch.equal(PhyWorldFile(path).video("00000", 0), expected)
        assert len(file["video_streams"])
