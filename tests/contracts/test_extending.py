"""A regime with a network of one's own, and loss terms of one's own, from public names."""

import json
import re
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from tests.distributed.launching import forked_ranks
from tests.tiny import FOOTAGE, assert_same_weights, command, state, summary

ROOT = Path(__file__).parents[2]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Net(nn.Module):
    """With what a careless engine would lose: dropout, a frozen layer, BatchNorm, and a buffer that changes."""

    @o.described
    def __init__(self, width: int):
        super().__init__()
        self.fixed = nn.Conv3d(3, width, 1).requires_grad_(False)
        self.layers = nn.Sequential(nn.BatchNorm3d(width), nn.Dropout(0.3), nn.Conv3d(width, 3, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return self.layers(self.fixed(x)) * (1 + self.calls / 10)


class Denoising(regimes.Regime):
    chunk_frames = 2

    def __init__(self, net: o.Role, teacher: o.Role | None = None, accumulate: int = 1):
        super().__init__({"net": net} | ({"teacher": teacher} if teacher else {}), accumulate)

    def losses(self, batch, role, draws):
        assert all(isinstance(caption, str) for caption in batch.captions) and len(batch.captions) == len(batch.pixels)
        target = self.networks.call("teacher", batch.pixels) if "teacher" in self.roles else batch.pixels
        error = self.networks.call("net", batch.pixels + draws.like(batch.pixels)) - target
        return {"error": error.square().mean(), "largest": o.Figure(error.abs().max())}

    def stream(self, request):
        yield (self.networks.call("net", torch.ones(1, 3, 1, 4, 4))[0, :, 0].movedim(0, -1) * 50 + 128).byte()


def world():
    return data.DemoWorld(clips=3, chunks=1, validation_clips=1, batch_size=2)


def test_a_module_trains_resumes_loads_and_exports(capsys):
    net = Net(4)
    start, role = (
        {k: v.clone() for k, v in net.state_dict().items()},
        o.Role(model=net, optim=o.Optim(lr=0.1), ema=o.Ema()),
    )
    whole = lv.fit(regime := Denoising(role), world(), steps=4, **QUIET)
    parts = lv.fit(Denoising(role), world(), steps=2, **QUIET)
    lv.fit(resume=parts, steps=4, trust=True)
    assert_same_weights(whole, parts)
    assert summary(whole) == summary(parts)
    assert summary(whole)["val/loss"] != summary(whole)["val/loss_before"]
    torch.testing.assert_close(net.state_dict(), start)
    assert torch.equal(state(whole)["networks.bases.net.fixed.weight"], start["fixed.weight"])

    with pytest.raises(lv.UserError, match="trust=true"):
        lv.load(whole)
    loaded = lv.load(whole, trust=True)
    assert torch.equal(loaded.generate().frames, regime.generate().frames)
    exported = load_file(loaded.export() / "model.safetensors")
    assert exported["calls"] == 4
    torch.testing.assert_close(exported, loaded.networks.network("net").state_dict())
    lv.fit(Denoising(role), world(), steps=1, dry_run=True, **QUIET)
    assert "no prediction" not in (printed := "".join(capsys.readouterr())), printed


def test_a_module_that_cannot_be_recorded_is_passed_again():
    def role(**more):
        return o.Role(model=nn.Sequential(nn.Conv3d(3, 3, 1)), **more)

    regime, trainer = Denoising(role(optim=o.Optim(lr=0.1)), teacher := role()), lightning.Trainer(max_steps=2, **BARE)
    trainer.fit(regime, DataLoader([(torch.zeros(2, 4, 4, 3).byte(), "black")]))
    torch.testing.assert_close(regime.networks.network("teacher").state_dict(), teacher.model.module.state_dict())
    trainer.save_checkpoint("own.ckpt")
    with pytest.raises(lv.UserError, match="were not recorded"):
        lv.load("own.ckpt", trust=True)
    loaded = Denoising.load_from_checkpoint("own.ckpt", net=role(optim=o.Optim()), teacher=None)
    assert torch.equal(loaded.generate().frames, regime.generate().frames)


class Holding(Denoising):
    def __init__(self, net: o.Role, **held):
        super().__init__(net)
        self.held = held


def test_an_argument_comes_back_as_it_was_or_is_asked_for():
    recorded = {"rate": np.float64(0.5), "count": np.int64(3), "layer": nn.GELU}
    others = {"weight": torch.ones(2), "kinds": {1, 2}, "kind": torch.bfloat16, "function": torch.tanh}
    regime = Holding(o.Role(model=Net(2), optim=o.Optim()), **recorded, **others)
    (trainer := lightning.Trainer(max_steps=1, **BARE)).fit(regime, DataLoader(torch.zeros(1, 2, 4, 4, 3).byte()))
    trainer.save_checkpoint("own.ckpt")
    load = partial(Holding.load_from_checkpoint, "own.ckpt", trust=True, strict=False, weights_only=True)
    assert load(**dict.fromkeys(others)).held == recorded | dict.fromkeys(others)
    for name in others:
        with pytest.raises(lv.UserError, match=f"{name}: the settings of .* were not recorded"):
            load(**dict.fromkeys(others.keys() - {name}))


def test_the_command_seeds_a_module_that_it_builds():
    own = [f"++regime._target_={__name__}.Denoising", "++regime.net._target_=lightning_video.options.Role"]
    own += [f"++regime.net.model={{_target_:{__name__}.Net,width:2}}", "++regime.net.optim.lr=0.1"]
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        command(
            "run",
            *own,
            "data=demo",
            "data.clips=2",
            "steps=0",
            f"seed={seed}",
            f"output_dir={name}",
            "+trainer.limit_val_batches=0",
        )
    a, b, c = (state(Path(name))["networks.bases.net.fixed.weight"] for name in "abc")
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


def tied():
    layer = nn.Linear(2, 2)
    return nn.Sequential(layer, layer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: o.Role(model=tied(), optim=o.Optim()), "under two names"),
        (lambda: o.Role(model=nn.LazyLinear(2), optim=o.Optim()), "no tensor with values"),
        (lambda: o.Role(model=Net(2), optim=o.Optim(), lora=o.Lora(rank=2)), "lora is not for a module of your own"),
        (lambda: o.Role(model=Net(2), optim=o.Optim(), recompute=True), "gradient checkpointing"),
        (lambda: o.Role(model=Net(2).requires_grad_(False), optim=o.Optim()), "requires a gradient"),
        (lambda: regimes.AutoencoderRegime(vae=o.Role(model=Net(2), optim=o.Optim())), "subclass Regime"),
    ],
)
def test_what_a_module_cannot_do_is_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class Learnt(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, rollout):
        return self.scale * rollout.latents.flatten(1).square().mean(1)


def distil(term):
    regime = regimes.DMDRegime.from_pretrained(
        "starter:pyramid",
        teacher="starter:history",
        sampler=o.FewStepSampler(steps=(1, 1, 1)),
        regularizers={"own": term},
    )
    loader = DataLoader([(torch.zeros(9, 64, 64, 3).byte(), "black")])
    (trainer := lightning.Trainer(max_steps=1, **BARE)).fit(regime, loader)
    return trainer.callback_metrics["train/own"]


def test_a_term_that_is_a_module_must_be_frozen():
    with pytest.raises(lv.UserError, match=r"regularizers\.own gets gradients, but no optimizer"):
        distil(term := Learnt())
    assert distil(term.requires_grad_(False)) > 0


def test_a_term_without_gradient_is_refused_unless_it_is_zero():
    with pytest.raises(lv.UserError, match="the loss term own has no gradient"):
        distil(lambda rollout: rollout.latents.detach().flatten(1).square().mean(1))
    assert distil(lambda rollout: torch.zeros(1)) == 0


def notebook_cell():
    cells = json.loads((ROOT / "notebooks" / "extending.ipynb").read_text())["cells"]
    (cell,) = (text for each in cells if "class NextFrame" in (text := "".join(each["source"])))
    return cell


def test_the_guide_and_the_notebook_have_one_regime():
    assert notebook_cell() in (ROOT / "docs" / "extending.md").read_text()


RANKS = """
import json, os, sys
import lightning
from torch.utils.data import DataLoader
from lightning_video import engine

def regime():
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # rank 0's weights must hold
    return NextFrame(o.Role(model=small_unet(), optim=o.Optim(lr=1e-2, eps=1e-3, clip=0.1)))

def run(ranks):
    quiet = {"accelerator": "cpu", "devices": ranks, "enable_progress_bar": False}
    def strategy(kind):
        return kind(timeout=120) if ranks > 1 else "auto"
    def plain(kind, **more):
        return lightning.Trainer(strategy=strategy(kind), logger=False, enable_checkpointing=False, **quiet, **more)

    world = data.DemoWorld(clips=5, chunks=1, validation_clips=3, batch_size=2 // ranks)
    lv.fit(regime(), world, epochs=1, output_dir=f"run{ranks}", strategy=strategy(engine.FSDP), **quiet)

    clips = torch.randint(256, (4, 3, 8, 8, 3), generator=torch.Generator().manual_seed(0)).byte()
    (trainer := plain(engine.FSDP, max_steps=1)).fit(regime(), DataLoader([clips[0]] * 2, 2 // ranks))
    trainer.save_checkpoint(f"plain{ranks}.ckpt")
    trainer.strategy.barrier()
    loaded = NextFrame.load_from_checkpoint(f"plain{ranks}.ckpt", trust=True)
    (scores,) = plain(engine.DDP).test(loaded, DataLoader(clips[:3], 2 // ranks), verbose=False)
    batches = plain(engine.DDP).predict(loaded, [{"input": CLIP, "frames": n} for n in (1, 2, 3)])
    with open(f"found{ranks}_{trainer.global_rank}.json", "w") as file:
        json.dump({"scores": scores, "lengths": [len(video.frames) for (video,) in batches]}, file)

if __name__ == "__main__":
    run(2)
"""


@pytest.mark.multiprocess
def test_the_notebook_s_regime_trains_on_two_fsdp_ranks_as_on_one(tmp_path, monkeypatch):
    """Also from a plain loader, after which two ranks test and predict."""
    imports = re.search(r"(?s)```python\n(.*?)class NextFrame", (ROOT / "docs" / "extending.md").read_text())[1]
    clip = f"CLIP = {str(FOOTAGE / 'frames' / 'walk')!r}"
    (script := tmp_path / "next_frame.py").write_text("\n".join([imports, notebook_cell(), clip, RANKS]))
    monkeypatch.syspath_prepend(tmp_path)
    with forked_ranks(script, log=tmp_path / "ranks.log") as wait:
        __import__("next_frame").run(1)
        assert wait(300) == 0, (tmp_path / "ranks.log").read_text()[-3000:]
    assert summary(tmp_path / "run2")["step"] == 3
    assert_same_weights(tmp_path / "run1", tmp_path / "run2", atol=1e-5)
    assert summary(tmp_path / "run1") == pytest.approx(summary(tmp_path / "run2"), rel=1e-4)
    assert_same_weights(tmp_path / "plain1.ckpt", tmp_path / "plain2.ckpt", atol=1e-5)
    one, *two = (json.loads((tmp_path / f"found{name}.json").read_text()) for name in ("1_0", "2_0", "2_1"))
    assert [each["lengths"] for each in (one, *two)] == [[1, 2, 3], [1, 3], [2]]
    assert two[0]["scores"] == pytest.approx(one["scores"], rel=1e-4)
