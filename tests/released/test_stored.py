"""What an earlier release stored opens, samples and resumes to the values that it gave there."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.helios.from_wan import helios_config, without_history
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.backbones.text import FrozenText
from lightning_video.core.run_dir import STARTERS, RunDir
from lightning_video.methods import history_layers
from tests.released.make import ROOT, RUNS, complete, results


@pytest.fixture
def root(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    complete(root)
    for config in root.glob("*/config.yaml"):
        config.write_text(config.read_text().replace(ROOT, str(root)))
    return root


@pytest.mark.parametrize("name", RUNS)
def test_a_run_samples_and_resumes_as_it_did_from_its_cache(name, root, monkeypatch):
    monkeypatch.setattr(FrozenCodec, "encode", None)
    encode, encoded = FrozenText.encode, set()
    monkeypatch.setattr(FrozenText, "encode", lambda self, text: encoded.add(text) or encode(self, text))
    found, expected = results(root / name), load_file(root / f"{name}.safetensors")
    assert (found["frames"].int() - expected["frames"].int()).abs().max() <= 1
    torch.testing.assert_close(found["weights"], expected["weights"], atol=2e-4, rtol=0)
    assert encoded <= {"a red ball", "", "blurred"}  # by generate


@pytest.mark.parametrize("plain_trainer", [False, True])
def test_wan_that_was_trained_in_full_as_helios_resumes_as_helios(plain_trainer, root):
    """0.1.0 opened every Wan model as Helios."""

    def regime():
        role = o.Role(weights=root / "wan", optim=o.Optim())
        codec, text = o.Codec(weights=root / "wan"), o.TextEncoder(weights=root / "wan")
        return regimes.HistoryRegime(transformer=role, codec=codec, text=text, window=window, history=False)

    window, clips = o.HistoryWindow(chunk=2), data.DemoWorld(clips=2, chunks=1, validation_clips=1, batch_size=2)
    as_helios = Stock(helios_config(read_config(str(root / "wan"), "transformer")), "transformer")
    settings = {"accelerator": "cpu", "limit_val_batches": 0, "enable_progress_bar": False}
    with mock.patch.object(history_layers, "HELIOS", "WanTransformer3DModel"):
        run = lv.fit(regime(), clips, steps=1, output_dir=root / "run", **settings)
    if plain_trainer:
        trainer = Trainer(max_steps=2, logger=False, enable_checkpointing=False, **settings)
        trainer.fit(resumed := regime(), clips, ckpt_path=RunDir(run).checkpoints()[-1])
    else:
        lv.fit(resumed := regime(), clips, steps=2, resume=run, **settings)
    assert (resumed.global_step, resumed.networks.configs["transformer"]) == (2, as_helios.config())


def test_an_export_is_the_weights_of_a_new_run(root):
    shutil.copytree(STARTERS / "text", root / "export", dirs_exist_ok=True)
    regime = regimes.HistoryRegime.from_pretrained(root / "export", history=False)
    assert (regime.text.length, regime.text.negative, regime.window.chunk) == (8, "blurred", 2)
    assert (regime.sampler.steps, regime.sampler.guidance, regime.sampler.shift) == (2, 5, 3)
    exported, trained = open_weights(str(root / "export"), "transformer"), lv.load(root / "wan_lora").result.stored()
    torch.testing.assert_close(
        *({k: read() for k, read in each.items()} for each in (exported.tensors, without_history(trained.tensors)))
    )
