"""What an earlier release stored opens, samples and resumes to the values that it gave there."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import regimes
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.stored import open_weights
from lightning_video.backbones.text import FrozenText
from lightning_video.core.run_dir import STARTERS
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


def test_an_export_is_the_weights_of_a_new_run(root):
    shutil.copytree(STARTERS / "text", root / "export", dirs_exist_ok=True)
    regime = regimes.HistoryRegime.from_pretrained(root / "export", history=False)
    assert (regime.text.length, regime.text.negative, regime.window.chunk) == (8, "blurred", 2)
    assert (regime.sampler.steps, regime.sampler.guidance, regime.sampler.shift) == (2, 5, 3)
    exported, trained = open_weights(str(root / "export"), "transformer"), lv.load(root / "wan_lora").result.stored()
    torch.testing.assert_close(*({k: read() for k, read in each.tensors.items()} for each in (exported, trained)))
