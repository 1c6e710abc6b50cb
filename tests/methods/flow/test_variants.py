"""Image-to-video and two experts, through the commands. test_backbones.py compares their maths with stock's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import data
from lightning_video import options as o
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.stored import open_weights
from lightning_video.core.batches import Chunk, LatentBatch, Picture, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.regimes import DMDRegime, HistoryRegime
from tests import layouts, variants
from tests.contracts.stock_sampling import run_card
from tests.distributed.launching import logged
from tests.tiny import command

NO_SCORES = "data.validation=0"
EVERY = [name if name == "wan22_i2v" else pytest.param(name, marks=pytest.mark.slow) for name in variants.LAYOUTS]


@pytest.mark.parametrize("name", EVERY)
def test_one_command_trains_it_and_its_student_and_their_cards_run(name, tmp_path, caplog):
    tuned = variants.tuned(name, tmp_path)
    assert ("still.png: it is a still" in caplog.text) == (name.endswith(("_i2v", "flf2v")))
    for run in (tuned, variants.distilled(name, tuned)):
        pictures = variants.pictures(name, tmp_path)
        command(
            "generate",
            f"run={run}",
            "prompt=a cat",
            *map("{0[0]}={0[1]}".format, pictures.items()),
            f"output={run}/a.mp4",
        )
        assert data.read_video(run / "a.mp4").frames.shape == (variants.frames(name), 32, 64, 3)
    command("evaluate", f"run={tuned}", "seeds=1")
    assert (tuned / "eval" / "videos" / "0001.mp4").exists()
    folder = lv.load(tuned).export(tmp_path / "lora", "lora")
    (folder / "base").symlink_to(tmp_path / "base")
    variants.pictures(name, folder)
    assert run_card(folder)["pixels"].shape == (variants.frames(name), 32, 64, 3)
    assert json.loads((lv.load(run).export(tmp_path / "whole") / "export.json").read_text())["step"] == 2


@pytest.mark.parametrize("name", EVERY)
def test_an_untrained_export_keeps_every_config_value_of_its_base(name, tmp_path):
    exported = lv.load(variants.tuned(name, tmp_path, "steps=0", NO_SCORES)).export()
    for file in (tmp_path / "base").rglob("*.json"):
        if not file.name.endswith(".index.json"):
            before, after = (
                json.loads(each.read_text()) for each in (file, exported / file.relative_to(tmp_path / "base"))
            )
            assert {key: after.get(key) for key in before} == before, file


def test_each_expert_trains_on_its_own_side_of_the_boundary(tmp_path, monkeypatch):
    seen, velocity = {}, Denoiser._velocity

    def watched(self, call, noisy, sigma, *rest):
        seen.setdefault(call.keywords["expert"], []).extend(sigma.tolist())
        return velocity(self, call, noisy, sigma, *rest)

    monkeypatch.setattr(Denoiser, "_velocity", watched)
    run = variants.tuned("wan22_t2v", tmp_path, NO_SCORES, "data.batch_size=8")
    monkeypatch.undo()
    assert len(seen["high"]) == len(seen["low"]) == 16 and max(seen["low"]) < 0.875 <= min(seen["high"])
    assert {"train/flow_high", "train/flow_low"} <= logged(run)[0].keys()
    regime = RunDir(run).read_config()["regime"]
    assert (regime["schedule"]["shift"], regime["sampler"]["shift"], regime["transformer"]["offload"]) == (12, 3, True)
    files = lv.load(run).export(tmp_path / "comfy", "comfyui").glob("*.safetensors")
    high, low = sorted(files)
    assert (high.stem, low.stem) == ("lora_comfyui_high", "lora_comfyui_low")
    assert load_file(high).keys() == load_file(low).keys() >= {"diffusion_model.blocks.0.self_attn.q.lora_A.weight"}


def test_the_cut_distribution_is_the_shifted_one_on_that_side():
    """For uniform draws the cut lies at b / (shift - (shift - 1) b), and the median halfway to the end."""
    cut = 0.875 / (12 - 11 * 0.875)
    for side, middle in (((0.875, 2), (1 + cut) / 2), ((0, 0.875), cut / 2)):
        median = o.FlowSchedule(shift=12).between(torch.tensor([0.5]), (2, 4, 4), *side)
        assert float(median) == pytest.approx(12 * middle / (1 + 11 * middle), abs=2e-3)


@pytest.mark.parametrize("full", [False, True])
def test_one_expert_can_train_alone(full, tmp_path):
    run = variants.tuned("wan22_t2v", tmp_path, NO_SCORES, "regime.experts=low", *["lora=null"] * full)
    before, after = (open_weights(str(each), "transformer").tensors for each in (tmp_path / "base", run))
    assert {name.partition(".")[0] for name in before if not before[name]().equal(after[name]())} == {"low"}
    if not full:
        (file,) = lv.load(run).export(tmp_path / "lora", "lora").glob("*.safetensors")
        assert file.name == "pytorch_lora_weights_low.safetensors"


def test_a_first_frame_is_left_out_of_the_loss_and_some_samples_get_text_alone():
    size = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "text_dim": 4}
    role = o.Role(model=o.Wan(**size, in_channels=2, out_channels=2, expand_timesteps=True), optim=o.Optim())
    regime = HistoryRegime(transformer=role, codec=o.Codec(), text=o.TextEncoder(), history=False)
    regime.configure_model()
    clean, noise, text = torch.randn(200, 2, 3, 2, 2), torch.randn(200, 2, 3, 2, 2), Text(torch.ones(200, 1, 4), 1)
    picture = Picture(clean[:, :, :1] + 0.1, torch.empty(200, 0), torch.ones(200, dtype=torch.bool))
    batch = LatentBatch([Chunk(clean, picture)], text, text, [], None, None)
    picture, sigma = regime.conditions(batch, Draws((0,), range(200)))[1], torch.full((200,), 0.5)
    assert 0.6 < picture.present.float().mean() < 0.8
    error = (regime.denoiser("transformer")((clean + noise) / 2, sigma, text, picture) - (noise - clean)) ** 2
    expected = torch.where(picture.present, error[:, :, 1:].flatten(1).mean(1), error.flatten(1).mean(1))
    torch.testing.assert_close(regime.flow_loss(clean, noise, sigma, text, picture), expected)


@pytest.fixture(scope="module")
def i2v(tmp_path_factory):
    return variants.tuned("wan21_i2v", tmp_path_factory.mktemp("i2v"), "steps=0", NO_SCORES)


def test_generate_names_the_picture_that_is_missing_or_cannot_be_used(i2v):
    regime, first = lv.load(i2v), variants.pictures("wan21_i2v", i2v)["input"]
    for settings, words in (
        ({}, "input is missing"),
        ({"input": first, "last": first}, "cannot end on a given picture"),
        ({"input": i2v.parent / "clips" / "0.mp4"}, "several frames"),
    ):
        with pytest.raises(UserError, match=words):
            regime.generate("a cat", **settings)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("text.length=16", "text.length=512"),
        ("regime.experts=high", "two experts"),
        ("regime.text_only=0.5", "remove it"),
        ("regime.sampler.guidance_low=2", "two experts"),
        ("regime.history=true", "cannot be given history"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(i2v, setting, words, refusal, tmp_path):
    assert words in refusal("run", *variants.tuning("wan21_i2v", i2v.parent, setting, f"output_dir={tmp_path}"))


def test_from_pretrained_distils_it_with_a_step_list(i2v):
    regime = DMDRegime.from_pretrained(base := i2v.parent / "base", teacher=base)
    assert (regime.history, regime.sampler) == (False, o.StepListSampler())


def test_one_expert_alone_is_refused(tmp_path, refusal):
    base = layouts.wan22_t2v(tmp_path / "base")
    assert "regime.experts=high or low" in refusal(
        "run", *variants.tuning("", tmp_path, f"weights={base}/transformer_2")
    )
    shutil.rmtree(base / "transformer_2")
    assert "two experts" in refusal("run", *variants.tuning("", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", variants.LAYOUTS)
def test_float8_offloading_and_the_memory_estimate_work(name, tmp_path, caplog):
    small = ["regime.transformer.frozen_dtype=float8", "regime.transformer.offload=true"]
    command("run", *variants.tuning(name, tmp_path, *small, "dry_run=true"))
    assert all(phase in caplog.text.lower() for phase in ("encoding", "training", "validation", "generate"))
    run = variants.tuned(name, tmp_path, *small)
    assert len(lv.load(run).generate("a cat", **variants.pictures(name, tmp_path)).frames) == variants.frames(name)
