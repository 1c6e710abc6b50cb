"""`generate`'s settings, its grids, and models that are no runs."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import lightning_video as lv
from lightning_video import options as o
from lightning_video.core.errors import UserError
from lightning_video.diffusion.overrides import overridden
from lightning_video.engine.networks import Networks
from lightning_video.media.video_in import read_video
from tests.tiny import UNSCORED, command, train

PROMPT, SMALL = "a red ball moves left", {"frames": 1, "steps": 2}
STRONG = ["regime.transformer.optim.lr=2e-2", "regime.transformer.optim.warmup=0"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA with checkpoints of steps 2 and 3, and files of all three."""
    own = ["weights=starter:wan", "lora={rank:2}", "steps=3", "checkpoint_every=1", "export_every=1", UNSCORED]
    return train("wan_starter", tmp_path_factory.mktemp("run"), *own, *STRONG)


def cell(grid, row, column):
    """A 64-pixel clip is shown at twice its size."""
    top, left = 20 + 148 * row, 4 + 132 * column
    return grid[top : top + 128 : 2, left : left + 128 : 2].float()


def test_a_grid_holds_each_step_at_each_strength_and_loads_once(run, tmp_path, monkeypatch):
    built, build = [], Networks._build
    monkeypatch.setattr(Networks, "_build", lambda *given: built.append(1) or build(*given))
    line = [f"run={run}", f"prompt={PROMPT}", "frames=1", "steps=2", f"output={tmp_path}/grid.png"]
    command("generate", *line, "checkpoints=all", "lora_strength=[0,0.5,1]")
    assert len(built) == 1
    grid = torch.from_numpy(np.array(Image.open(tmp_path / "grid.png")))
    assert grid.shape == (3 * 148 + 20, 3 * 132 + 4, 3)

    base, second = lv.load("starter:wan"), lv.load(run / "checkpoints" / "step_00000002.ckpt")
    first = base.generate(PROMPT, **SMALL, loras=f"{run}/loras/wan_starter_step1.safetensors:0.5")
    expected = {
        (0, 1): first,
        (1, 2): second.generate(PROMPT, **SMALL),
        (1, 1): second.generate(PROMPT, **SMALL, lora_strength=0.5),
        (2, 2): lv.load(run).generate(PROMPT, **SMALL),
    }
    for place, video in expected.items():
        assert (cell(grid, *place) - video.frames[0]).abs().max() <= 1
    assert all(torch.equal(cell(grid, row, 0), base.generate(PROMPT, **SMALL).frames[0].float()) for row in range(3))
    assert len({cell(grid, row, column).sum().item() for row in range(3) for column in range(3)}) == 7

    second.generate(PROMPT, **SMALL, checkpoints=[1, 3])
    assert (second.generate(PROMPT, **SMALL).frames.float() - expected[1, 2].frames).abs().max() <= 1


@pytest.mark.slow
def test_checkpoints_of_a_whole_model(tmp_path):
    own = ["weights=starter:wan", "steps=3", "checkpoint_every=1", "keep_last=null", UNSCORED]
    regime = lv.load(train("wan_starter", tmp_path, *own, *STRONG))
    last, grid = regime.generate(PROMPT, **SMALL), regime.generate(PROMPT, **SMALL, checkpoints=[3, 1]).frames[0]
    first = lv.load(tmp_path / "checkpoints" / "step_00000001.ckpt").generate(PROMPT, **SMALL)
    assert torch.equal(cell(grid, 0, 1), first.frames[0].float()) and not torch.equal(first.frames, last.frames)
    assert torch.equal(regime.generate(PROMPT, **SMALL).frames, last.frames)


def test_a_second_checkpoint_is_exported_beside_the_first(run):
    for source in (run / "checkpoints" / "step_00000002.ckpt", run):
        command("export", f"run={source}", "format=comfyui")
    assert sorted(path.name for path in run.glob("export*")) == ["export_comfyui", "export_comfyui_step3"]


@pytest.mark.parametrize("starter", ["wan", "history", "pyramid"])
def test_an_export_samples_as_its_run(starter, tmp_path):
    regime = lv.load(f"starter:{starter}")
    exported = lv.load(regime.export(tmp_path))
    assert exported.clip_format == regime.clip_format and exported.sampler.calls == regime.sampler.calls
    found, expected = (each.generate(PROMPT, frames=10, steps=2).frames.float() for each in (exported, regime))
    assert (found - expected).abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["dmd", "scm", "anyflow"])
def test_a_student_s_export_samples_as_its_run(experiment, tmp_path):
    regime = lv.load(train(experiment, tmp_path, UNSCORED, "keep_best=null", "steps=0"))
    found, expected = (each.generate(PROMPT, frames=9).frames.float() for each in (lv.load(regime.export()), regime))
    assert (found - expected).abs().max() <= 1


def test_each_line_of_a_file_has_its_own_settings(tmp_path):
    (tmp_path / "p.txt").write_text(f"# mine\n{PROMPT} --f 1 --w 48 --h 32 --d 3\n{PROMPT}\n")
    command("generate", "run=starter:wan", f"prompts={tmp_path}/p.txt", "steps=1", f"output={tmp_path}/out")
    expected = lv.load("starter:wan").generate(PROMPT, frames=1, size=[32, 48], seed=3, steps=1).frames
    assert torch.equal(read_video(tmp_path / "out" / "0001.png").frames, expected)
    assert read_video(tmp_path / "out" / "0002.mp4").frames.shape == (9, 64, 64, 3)


def test_every_sampler_takes_steps_and_a_shift():
    experts, few = o.FlowSampler(guidance_low=3), o.FewStepSampler(shift=o.DynamicShift(), count="stage")
    assert overridden(experts, None, None, None) == experts
    assert overridden(experts, 4, 2.0, 8.0) == o.FlowSampler(steps=4, guidance=2, shift=8)
    assert overridden(few, 3, 1.0, 2.0) == o.FewStepSampler(steps=(3, 3, 3), shift=2)
    assert overridden(o.PyramidSampler(), (4, 3, 2), 2.0, None) == o.PyramidSampler(steps=(4, 3, 2), guidance=2)
    listed = o.StepListSampler(timesteps=(1000, 900, 100))
    assert overridden(listed, 3, None, 2.0) == dataclasses.replace(listed, shift=2)
    assert overridden(listed, 2, None, None).timesteps == (1000, 500)
    with pytest.raises(UserError, match="distilled"):
        overridden(listed, None, 3.0, None)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("lora_strength=0.5", "has no LoRA"),
        ("size=[60,64]", "use multiples of"),
        ("size=64x48", "[height,width]"),
        ("output=a.png", "add frames=1"),
        ("loras=no.safetensors", "does not exist"),
        ("checkpoints=[7]", "choose from: 4000"),
        ("steps=[1,2]", "give one number"),
    ],
)
def test_what_cannot_be_done_is_refused(setting, words, refusal):
    assert words in refusal("generate", "run=starter:wan", "prompt=x", setting)


def test_a_renamed_copy_of_a_step_s_file_is_not_added_to_it(run, tmp_path):
    loras = shutil.copytree(run, tmp_path / "run") / "loras"
    shutil.copy(loras / "wan_starter_step2.safetensors", loras / "my_style_step1.safetensors")
    regime = lv.load(loras.parent)
    found, expected = (regime.generate(PROMPT, **SMALL, checkpoints=each) for each in (1, min(run.glob("loras/*"))))
    assert torch.equal(found.frames, expected.frames)
