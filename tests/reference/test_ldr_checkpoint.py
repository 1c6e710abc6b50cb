"""Checkpoints of LDR's original code, against what its network predicts from them."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lightning_video as lv
from lightning_video.data import read_video
from lightning_video.media.video_out import write_video
from lightning_video.methods.ldr.phyworld import to_pixels
from tests.reference.loading import close
from tests.tiny import command


@pytest.fixture
def state(values):
    rng, state = np.random.RandomState(values["seed"]), {}
    for name, shape in values["shapes"].items():
        n = torch.tensor(rng.standard_normal(shape)).float()
        state[name] = n / math.sqrt(n.numel() / len(n)) if n.ndim > 1 else name.endswith("weight") + 0.1 * n
    return state


@pytest.fixture
def given(values, tmp_path):
    frames, axis = torch.full((3, 128, 128, 3), 255, dtype=torch.uint8), torch.arange(128)
    for t, frame in enumerate(frames):
        x, y = (start + t * step for start, step in zip(values["start"], values["velocity"], strict=True))
        frame[(axis - x) ** 2 + (axis[:, None] - y) ** 2 <= 12**2, 1:] = 0
    write_video(tmp_path / "given", frames, 8)
    return tmp_path / "given"


def check(frames, values, atol=2e-3):
    close(F.avg_pool2d(to_pixels(frames[3:]).transpose(0, 1), 32), values["predicted"], atol)


def test_a_bare_state_dict_generates(state, given, values, tmp_path):
    torch.save(state, path := tmp_path / "ldr.pt")
    command("generate", f"run={path}", f"input={given}", "frames=9", f"output={tmp_path}/out")
    check(read_video(tmp_path / "out").frames, values)
    assert lv.load(path).generate(input=given, frames=4, resolution=64).frames.shape == (4, 64, 64, 3)


def test_a_training_checkpoint_is_the_start_of_a_run(state, given, values, tmp_path):
    model = {f"module.{name}": value for name, value in state.items()}
    torch.save({"model": model, "optimizer": {}, "args": {"accel_scale": 0.5}}, path := tmp_path / "last.pth")
    small = ["steps=0", "data.size=16", "regime.frames=4", "data.validation_clips=1", "regime.distance.levels=1"]
    command("run", "+experiment=ldr", f"weights={path}", *small, f"output_dir={tmp_path}/run")
    check(lv.load(tmp_path / "run").generate(input=given, frames=9, resolution=128).frames, values)


def test_its_settings_are_read_and_a_missing_tensor_is_named(state, given, refusal, tmp_path):
    torch.save({"model": state, "args": {"accel_scale": 0.25}}, path := tmp_path / "last.pt")
    assert lv.load(path).networks.configs["predictor"]["bound"] == 0.25
    del state["warp.final.bias"]
    torch.save(state, path)
    assert "generator.head.bias" in refusal("generate", f"run={path}", f"input={given}", f"output={tmp_path}/a.mp4")
