"""From a Wan model, through LoRA training, to files that stock diffusers loads at the trained strength."""

import json
import re
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.export import transformer as transformer_export
from lightning_video.backbones.text import FrozenText
from lightning_video.core.errors import UserError
from tests.lean import denoiser_for
from tests.reference.loading import Replay
from tests.tiny import command, overrides, summary, train

SIZE = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "num_layers": 2, "freq_dim": 16}
PLAIN = [f"regime.{key}" for key in ("history=false", "dropout=null", "corruption=null", "saturation=null", "bare=0")]
NOISY, TEXT = (torch.randn(s, generator=torch.Generator().manual_seed(0)) for s in [(2, 8, 4, 8, 12), (2, 5, 32)])
TIME = torch.tensor([0.25, 0.875])


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    torch.manual_seed(0)
    folder, text = tmp_path_factory.mktemp("wan"), FrozenText(o.TextEncoder())
    transformer = WanTransformer3DModel(**SIZE, in_channels=8, out_channels=8, text_dim=32)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    WanPipeline(text.tokenizer, text.model, FrozenCodec(o.Codec()).vae, scheduler, transformer).save_pretrained(folder)
    return folder


def fitted(weights, wan, folder, history=False, solver="unipc", **lora):
    """A regime still in memory, with its adapter as peft trained it, and its run."""
    role = o.Role(weights=weights, lora=o.Lora(**lora), optim=o.Optim(lr=0.05), ema=o.Ema())
    regime = regimes.HistoryRegime(
        transformer=role,
        codec=o.Codec(weights=wan),
        text=o.TextEncoder(weights=wan),
        window=o.HistoryWindow(chunk=3, long=4),
        sampler=o.FlowSampler(steps=4, solver=solver),
        history=history,
    )
    clips = data.DemoWorld(clips=2, chunks=2, validation_clips=1, batch_size=2)
    return regime, lv.fit(regime, clips, steps=3, output_dir=folder, accelerator="cpu", enable_progress_bar=False)


@pytest.fixture(scope="module")
def trained(wan, tmp_path_factory):
    return fitted(wan, wan, tmp_path_factory.mktemp("lora"), rank=2, alpha=7)


@torch.no_grad()
def output_of(model):
    if isinstance(model, regimes.Regime):
        with model.networks.averaged():
            return model.denoiser("transformer")(NOISY, TIME, TEXT, None)
    return model.transformer(NOISY, 1000 * TIME, TEXT).sample


def in_stock(folder, base):
    if (folder / "model_index.json").exists():
        return DiffusionPipeline.from_pretrained(folder)
    pipeline = DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(folder, weight_name=next(folder.glob("*.safetensors")).name)
    return pipeline


def assert_matches(pipeline, expected):
    error = (output_of(pipeline) - expected).abs().max()
    print(f"largest difference {error:.1e}")
    assert error < 1e-4


def test_a_wan_model_from_the_hub_exported_untrained_equals_the_original(wan, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--some--wan"
    shutil.copytree(wan, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    run = train("history", tmp_path / "run", "weights=some/wan", "regime.window.chunk=2", "steps=0", *PLAIN)
    command("export", f"run={run}")
    original, exported = (DiffusionPipeline.from_pretrained(folder) for folder in (wan, run / "export"))
    assert type(exported) is WanPipeline
    for part in ("transformer", "vae", "text_encoder"):
        torch.testing.assert_close(*(getattr(p, part).state_dict() for p in (exported, original)), atol=0, rtol=0)
    assert torch.equal(output_of(exported), output_of(original))
    assert_matches(original, output_of(lv.load(run).cpu()))
    assert json.loads((run / "export" / "sampling.json").read_text())["max_sequence_length"] == 512
    assert "base_model: some/wan" in (run / "export" / "README.md").read_text()


@pytest.mark.parametrize("format", ["diffusers", "lora", "comfyui"])
def test_each_format_gives_the_trained_output_from_live_or_averaged_weights(trained, wan, format, tmp_path):
    regime, run = trained
    averaged, live = output_of(regime), regime.denoiser("transformer")(NOISY, TIME, TEXT, None).detach()
    assert (averaged - live).abs().max() > 1e-2
    assert (averaged - output_of(DiffusionPipeline.from_pretrained(wan))).abs().max() > 1e-1
    for ema, expected in (("null", averaged), ("false", live)):
        command("export", f"run={run}", f"format={format}", f"ema={ema}", f"output_dir={tmp_path / ema}")
        assert_matches(in_stock(tmp_path / ema, wan), expected)
        facts = json.loads((tmp_path / ema / "export.json").read_text())
        assert (facts["format"], facts["fps"], facts["step"], facts["ema"]) == (1, 16, 3, ema == "null")
    assert_matches(in_stock(regime.export(tmp_path / "from_memory", format), wan), averaged)


def test_the_comfyui_file_has_wan_s_original_names(trained, tmp_path):
    (file,) = trained[0].export(tmp_path, "comfyui").glob("*.safetensors")
    layers = [f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"] + ["ffn.0", "ffn.2"]
    layers = [f"blocks.{block}.{layer}" for block in (0, 1) for layer in layers] + ["time_projection.1", "head.head"]
    layers += [f"{kind}_embedding.{index}" for kind in ("time", "text") for index in (0, 2)]
    assert set(load_file(file)) == {f"diffusion_model.{layer}.lora_{side}.weight" for layer in layers for side in "AB"}


@torch.no_grad()
def assert_samples_as_stock(regime, folder):
    pipeline, noise = DiffusionPipeline.from_pretrained(regime.export(folder)), NOISY[:1, :, :3, :, :8]
    settings = json.loads((folder / "sampling.json").read_text())
    stock = pipeline("a ball", **settings, latents=noise, output_type="latent").frames
    (ours,) = regime.result.latents(["a ball"], Replay(normal=[noise]))
    assert (ours - stock).norm() < 1e-4 * stock.norm()


def test_the_wan_pipeline_samples_as_we_do(trained, tmp_path):
    regime = lv.load(trained[1]).cpu()
    assert_samples_as_stock(regime, tmp_path)
    assert len(regime.generate("a ball", frames=14).frames) == 14
    with pytest.raises(UserError, match="without history"):
        regime.generate(["a", "b"])


def test_a_lora_on_a_lora_exports_as_one_adapter_for_the_first_base(trained, wan, tmp_path):
    targets = ("attn1.to_q", "patch_embedding")
    regime, run = fitted(trained[1], wan, tmp_path / "run", solver="euler", rank=3, alpha=1, targets=targets)
    assert_matches(in_stock(lv.load(run).export(tmp_path / "lora", "lora"), wan), output_of(regime))
    assert_samples_as_stock(lv.load(run).cpu(), tmp_path / "merged")
    with pytest.raises(UserError, match=r"LoRA on patch_embedding.*use format=lora"):
        regime.export(tmp_path / "comfyui", "comfyui")
    assert not (tmp_path / "comfyui").exists()


def test_a_history_lora_on_wan_loads_on_the_imported_helios_pipeline(wan, tmp_path):
    regime, run = fitted(wan, wan, tmp_path / "run", history=True, rank=2, alpha=5, targets=("to_v", "patch_mid"))
    base = train("history", tmp_path / "base", f"weights={wan}", "regime.window.chunk=2", "steps=0")
    pipeline = in_stock(lv.load(run).export(tmp_path / "lora", "lora"), lv.load(base).export(tmp_path / "helios"))
    window = regime.window
    history = window.advance(window.empty(NOISY), NOISY.flip(0), NOISY[:, :, :1])
    ours = regime.denoiser("transformer")
    stock = denoiser_for(pipeline.transformer, window)
    with torch.no_grad(), regime.networks.averaged():
        expected, found = (each(NOISY[:, :, :3], TIME, TEXT, history) for each in (ours, stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_run_brings_its_codec_text_and_window_to_the_next_stage(trained, wan, tmp_path):
    first = train(
        "history", tmp_path / "a", f"weights={trained[1]}", "text.length=7", "regime.window.chunk=2", "steps=0"
    )
    second = train("pyramid", tmp_path / "b", f"weights={first}")
    regime = lv.load(second)
    assert (regime.codec.source, regime.text.source) == (str(wan), str(wan))
    assert (regime.text.length, regime.window.chunk, summary(second)["step"]) == (7, 2, 2)


def test_an_export_that_stock_reads_differently_is_not_written(trained, tmp_path, monkeypatch):
    folded = transformer_export.folded
    monkeypatch.setattr(transformer_export, "folded", lambda adapters: folded([(each, 1.0) for each, _ in adapters]))
    with pytest.raises(UserError, match="stock diffusers reads this export with an error"):
        trained[0].export(tmp_path / "lora", "lora")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image_dim": 8}, "image-to-video"),
        ({"in_channels": 36}, "image-to-video"),
        ({"_class_name": "WanModel"}, "Diffusers version"),
        ({"num_layers": 3}, r"lack tensors.*blocks\.2"),
    ],
)
def test_other_wan_models_are_refused(wan, change, words, tmp_path, refusal):
    config = shutil.copytree(wan, tmp_path / "wan") / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    line = overrides(
        "history", f"weights={tmp_path / 'wan'}", "regime.window.chunk=2", f"output_dir={tmp_path / 'run'}"
    )
    assert re.search(words, refusal("run", *line))


def test_plain_wan_distils_from_prompts_to_a_lora_that_stock_loads(wan, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball\n")
    line = [
        "+experiment=wan_dmd",
        f"weights={wan}",
        f"data.path={tmp_path}/prompts.txt",
        "data.size=[32,48]",
        "steps=6",
    ]
    line += ["trainer.precision=32-true", "regime.window.chunk=2", "regime.teacher_sampler.steps=2", "text.length=8"]
    command("run", *line, "regime.student.optim.lr=0.05", "lora.rank=2", f"output_dir={tmp_path}/run")
    regime = lv.load(tmp_path / "run").cpu()
    assert regime.generate("a ball").frames.shape == (5, 32, 48, 3)
    adapted, plain = in_stock(regime.export(tmp_path / "out", "comfyui"), wan), DiffusionPipeline.from_pretrained(wan)
    assert (output_of(adapted) - output_of(plain)).abs().max() > 1e-2
    assert "| `KSampler`: `sampler_name` | lcm |" in (tmp_path / "out" / "README.md").read_text()
