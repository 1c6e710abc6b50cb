"""LoRA files of other programs: read as diffusers reads them, trained on, trained on top of, and sampled through."""

import json
import shutil

import pytest
import torch
from diffusers import WanPipeline
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.loras import patch_of
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.core.errors import UserError
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.weights.patch import applied
from tests import layouts, variants
from tests.cards import assert_generates
from tests.contracts.stock_sampling import run_card
from tests.reference.loading import Replay
from tests.tiny import UNSCORED, assert_same_weights, command

SEEDED = torch.Generator().manual_seed(0)
INPUTS = {
    "hidden_states": torch.randn(1, 16, 2, 4, 4, generator=SEEDED),
    "timestep": torch.tensor([600.0]),
    "encoder_hidden_states": torch.randn(1, 5, 32, generator=SEEDED),
    "return_dict": False,
}
QUICK = [f"+{UNSCORED}", "text.length=16", "regime.transformer.frozen_dtype=float32"]
QUICK += ["regime.transformer.optim.lr=1e-2", "regime.transformer.optim.warmup=0"]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    pipeline = WanPipeline.from_pretrained(layouts.wan21_t2v(tmp_path_factory.mktemp("wan") / "base"))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture
def wan(pipeline):
    yield str(pipeline.name_or_path)
    pipeline.unload_lora_weights()


def diffusers_lora(folder):
    """Ranks and alphas differ between layers, and are in the metadata."""
    ranks = {"rank_pattern": {"attn2.to_q": 6}, "alpha_pattern": {"ffn.net.2": 1}}
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "ffn.net.2"], init_lora_weights=False, **ranks)
    (model := layouts.transformer()).add_adapter(config)
    tensors = get_peft_model_state_dict(model)
    WanPipeline.save_lora_weights(folder, tensors, transformer_lora_adapter_metadata=config.to_dict())
    return folder / "pytorch_lora_weights.safetensors"


def uneven_lora(folder):
    """ComfyUI's names, with a rank and an alpha for each layer."""
    tensors = {}
    for number, (name, down, up) in enumerate(layouts.factors()):
        key, rank = f"diffusion_model.{name}", 1 + number % 4
        tensors |= {f"{key}.lora_down.weight": down[:rank].float(), f"{key}.lora_up.weight": up[:, :rank].float()}
        tensors[f"{key}.alpha"] = torch.tensor(1.0 + number % 3)
    return layouts.write(tensors, folder, "uneven.safetensors")


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def networks_of(wan, **role):
    return Networks({"net": o.Role(weights=wan, **role)}, "transformer", StrategyHooks(), 0, {})


def norm_differences(file, strength=1.0):
    """diffusers drops these, so they are added to its model by hand."""
    names = {"diffusion_model.": "", "self_attn": "attn1", "cross_attn": "attn2", ".diff": ".weight"}
    for key, value in load_file(file).items():
        if key.endswith(".diff"):
            for old, new in names.items():
                key = key.replace(old, new)
            yield key, strength * value.float()


def stock_output(pipeline, file, strength=1.0):
    pipeline.load_lora_weights(file, adapter_name="given")
    pipeline.set_adapters("given", strength)
    own = dict(pipeline.transformer.named_parameters())
    norms = {name: own[name] + change for name, change in norm_differences(file, strength)}
    output = torch.func.functional_call(pipeline.transformer, norms, kwargs=INPUTS)[0]
    pipeline.unload_lora_weights()
    return output


@torch.no_grad()
@pytest.mark.parametrize(
    "layout", [layouts.kohya_lora, layouts.comfy_lora, layouts.accelerator_lora, diffusers_lora, uneven_lora]
)
def test_each_layout_gives_stock_s_output_on_every_route(layout, pipeline, wan, tmp_path):
    file, plain = layout(tmp_path), networks_of(wan, optim=o.Optim(), lora=o.Lora(rank=2))
    weakened, whole, base = (
        stock_output(pipeline, file, 0.6),
        stock_output(pipeline, file),
        plain.call("net", **INPUTS)[0],
    )
    assert error(base, weakened) > 1e-2

    merged = networks_of(wan, base_loras=f"{file}:0.6").call("net", **INPUTS)[0]
    continued = networks_of(wan, optim=o.Optim(), lora=o.Lora(rank=3, alpha=7, targets=["to_v"], weights=file))
    with applied(plain.network("net"), patch_of(o.LoraFile(path=file, strength=0.6), plain.configs["net"]), "cpu"):
        hooked = plain.call("net", **INPUTS)[0]
    errors = [error(merged, weakened), error(hooked, weakened), error(continued.call("net", **INPUTS)[0], whole)]
    print(errors)
    assert max(errors) < 1e-5
    assert torch.equal(plain.call("net", **INPUTS)[0], base)


@torch.no_grad()
@pytest.mark.parametrize("role", [{}, {"lean": False}, {"offload": True}])
def test_differences_reach_every_kind_of_tensor(role, wan, tmp_path):
    state, tensors = layouts.transformer().state_dict(), {}
    changes = {name: 0.05 * torch.randn_like(value) for name, value in state.items()}
    for name, change in changes.items():
        stem, _, ending = layouts.original_name(name).rpartition(".")
        ending = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[ending]
        tensors[f"diffusion_model.{stem}.{ending}"] = change
    file, networks = layouts.write(tensors, tmp_path, "all.safetensors"), networks_of(wan, **role)
    expected = torch.func.functional_call(
        layouts.transformer(), {n: state[n] + changes[n] for n in state}, kwargs=INPUTS
    )
    with applied(networks.network("net"), patch_of(o.LoraFile(path=file), networks.configs["net"]), "cpu"):
        assert error(networks.call("net", **INPUTS)[0], expected[0]) < 1e-5
    assert error(networks_of(wan, base_loras=file, **role).call("net", **INPUTS)[0], expected[0]) < 1e-5


@torch.no_grad()
def test_generate_on_a_base_model_is_the_stock_pipeline(pipeline, wan, tmp_path, monkeypatch):
    file, model, noise = layouts.kohya_lora(tmp_path), lv.load(wan), torch.randn(1, 16, 2, 4, 6)
    settings = {"size": [32, 48], "frames": 5, "steps": 3, "guidance": 2.5, "shift": 7.0, "negative": "blur"}
    monkeypatch.setattr("lightning_video.methods.prompting.Draws", lambda *_: Replay(normal=[noise]))
    monkeypatch.setattr(
        pipeline, "scheduler", pipeline.scheduler.from_config(pipeline.scheduler.config, flow_shift=7.0)
    )
    decode, decoded = model.codec.decode, []
    monkeypatch.setattr(model.codec, "decode", lambda latents: decoded.append(latents) or decode(latents))
    for loras in ({"loras": file, "lora_strength": 0.5}, {"loras": file, "lora_strength": 0}, {}):
        model.generate("a cat", **settings, **loras)

    pipeline.load_lora_weights(file, adapter_name="given")
    pipeline.set_adapters("given", 0.5)
    stock = {"num_inference_steps": 3, "guidance_scale": 2.5, "latents": noise, "output_type": "latent"}
    assert error(decoded[0], pipeline("a cat", "blur", 32, 48, 5, **stock).frames) < 1e-4 < error(*decoded[:2]) / 10
    assert torch.equal(decoded[1], decoded[2])


def test_generate_takes_a_single_file_with_its_encoders(wan, tmp_path):
    tensors = {layouts.original_name(name): value for name, value in layouts.transformer().state_dict().items()}
    file = layouts.write(tensors, tmp_path, "wan.safetensors")
    line = ["prompt=a cat", "size=32", "frames=1", "steps=2", "shift=3", f"loras={layouts.comfy_lora(tmp_path)}"]
    encoders = [f"codec.weights={wan}", f"text.weights={wan}"]
    command("generate", f"run=wan2.1-t2v:2heads:{file}", *encoders, *line, f"output={tmp_path}/single.png")
    command("generate", f"run={wan}", *line, f"output={tmp_path}/whole.png")
    assert (tmp_path / "single.png").read_bytes() == (tmp_path / "whole.png").read_bytes()


@pytest.mark.parametrize(
    ("key", "shape", "words"),
    [
        ("diffusion_model.blocks.2.self_attn.q.lora_A.weight", (4, 48), "finds no layer"),
        ("diffusion_model.blocks.0.cross_attn.k_img.diff_b", (48,), "finds no layer"),
        ("lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight", (4, 48), "finds no layer"),
        ("diffusion_model.blocks.0.self_attn.q.dora_scale", (48,), "DoRA"),
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", (4, 64), r"\[48, 64\]"),
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", (3, 48), "differ in rank"),
        ("diffusion_model.head.head.lora_A.weight", (4, 48), "two factors"),
        ("transformer.blocks.0.attn1.to_q.lora_A.weight", (4, 48), "same layer"),
    ],
)
def test_a_key_that_does_not_fit_is_named(key, shape, words, wan, tmp_path):
    file = layouts.comfy_lora(tmp_path)
    save_file(load_file(file) | {key: torch.zeros(shape)}, bad := tmp_path / "bad.safetensors")
    with pytest.raises(UserError, match=words) as refusal:
        patch_of(o.LoraFile(path=bad), read_config(wan, "transformer"))
    assert key in str(refusal.value) and str(bad) in str(refusal.value)


def test_a_file_goes_to_the_expert_that_it_names(wan, tmp_path):
    config, file = read_config(wan, "transformer") | {"boundary_ratio": 0.9}, layouts.comfy_lora(tmp_path)

    def experts(name, **given):
        patch = patch_of(o.LoraFile(path=shutil.copy(file, tmp_path / f"{name}.safetensors"), **given), config)
        return {layer.partition(".")[0] for layer in patch.factors}

    assert experts("Wan22_HIGH_rank4") == experts("yellowHighNoise") == {"high"}
    assert experts("low_noise_model") == experts("high", expert="low") == {"low"}
    assert experts("yellow", expert="both") == {"high", "low"}
    for name in ("yellow", "low_light_high_noise"):
        with pytest.raises(UserError, match="does not say which one"):
            experts(name)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("dtype", ["bfloat16", "float8", "int4"])
def test_hooks_add_a_lora_to_a_narrow_base(dtype, pipeline, wan, tmp_path):
    file, networks = layouts.accelerator_lora(tmp_path), networks_of(wan, frozen_dtype=dtype, offload=True)
    before, change = networks.call("net", **INPUTS)[0], stock_output(pipeline, file) - pipeline.transformer(**INPUTS)[0]
    with applied(networks.network("net"), patch_of(o.LoraFile(path=file), networks.configs["net"]), "cpu"):
        assert error(networks.call("net", **INPUTS)[0] - before, change) < 0.3


@pytest.mark.slow
def test_ltx2_keeps_the_sound_layers_of_a_lora_that_it_continues(tmp_path):
    base = open_weights(str(layouts.ltx2(tmp_path / "base")), "transformer")
    layers = {"patchify_proj": "proj_in"} | {
        n: n for n in (f"transformer_blocks.0.{a}attn1.to_q" for a in ("", "audio_"))
    }
    tensors, expected = {}, {}
    for original, layer in layers.items():
        weight = base.tensors[f"{layer}.weight"]()
        down, up = 0.1 * torch.randn(3, weight.shape[1]), 0.1 * torch.randn(len(weight), 3)
        tensors |= {f"diffusion_model.{original}.lora_{s}.weight": v for s, v in (("A", down), ("B", up))}
        expected[f"{layer}.weight"] = weight + up @ down
    file = layouts.write(tensors, tmp_path, "given.safetensors")
    run = variants.tuned("ltx2", tmp_path, *QUICK, f"lora.weights={file}", "steps=0")
    exported = o.Role(weights=tmp_path / "base", base_loras=lv.load(run).export(format="comfyui")).start("transformer")
    for stored in (open_weights(str(run), "transformer"), exported):
        torch.testing.assert_close({name: stored.tensors[name]() for name in expected}, expected)


def tuned(wan, folder, *extra):
    if not (folder / "base").exists():
        (folder / "base").symlink_to(wan)
    return variants.tuned("wan21_t2v", folder, *QUICK, *extra)


def test_base_loras_are_sampled_and_stay_out_of_the_exported_lora(wan, tmp_path):
    below = layouts.kohya_lora(tmp_path / "my files (2)")
    regime = lv.load(run := tuned(wan, tmp_path, f"base_loras={below}:0.7"))
    merged, lora = regime.export(), regime.export(format="lora")
    assert {len(value) for key, value in load_file(next(lora.glob("*.safetensors"))).items() if "_A" in key} == {2}
    assert "`kohya.safetensors` at strength 0.7: load them too" in (lora / "README.md").read_text()
    assert "my files" not in (lora / "README.md").read_text() + (lora / "export.json").read_text()

    frames = regime.generate("a cat").frames.float()
    for export in (merged, lora):
        assert (lv.load(export).generate("a cat").frames - frames).abs().max() <= 1
    for name, target in {"base": wan, below.name: below}.items():
        (lora / name).symlink_to(target)
    assert_generates(regime, run_card(lora))

    shutil.move(layouts.comfy_lora(tmp_path), below)
    with pytest.raises(UserError, match=r"kohya\.safetensors has changed"):
        lv.load(run)


def test_a_continued_lora_keeps_its_differences_and_outlives_its_file(pipeline, wan, tmp_path):
    file = layouts.accelerator_lora(tmp_path)
    given = [f"lora.weights={file}", f"base_loras=[{layouts.kohya_lora(tmp_path)}]"]
    straight = tuned(wan, tmp_path, *given).rename(tmp_path / "straight")
    run = tuned(wan, tmp_path, *given, "steps=1")
    differences = {key: value.float() for key, value in load_file(file).items() if ".diff" in key}
    file.unlink()
    command("run", f"resume={run}", "steps=2")
    assert_same_weights(run, straight)

    regime, settings = lv.load(run), {"size": 32, "frames": 1, "steps": 2, "guidance": 5}
    (exported,) = regime.export(format="comfyui").glob("*.safetensors")
    torch.testing.assert_close({key: load_file(exported)[key] for key in differences}, differences)
    assert load_file(run / "loras" / "wan_step2.safetensors").keys() == load_file(exported).keys()
    with pytest.raises(UserError, match=r"format=lora cannot carry .*diff"):
        regime.export(format="lora")
    below = [str(tmp_path / "kohya.safetensors")]
    again = o.Role(weights=wan, base_loras=[*below, exported]).start("transformer").tensors
    for name, read in open_weights(str(run), "transformer").tensors.items():
        torch.testing.assert_close(again[name](), read(), atol=1e-6, rtol=0)
    (base := lv.load(wan)).text = regime.text
    expected = base.generate("a cat", **settings, loras=below).frames.float()
    assert (regime.generate("a cat", **settings, lora_strength=0).frames - expected).abs().max() <= 1
    assert json.loads((exported.parent / "export.json").read_text())["base_loras"] == [
        {"name": "kohya.safetensors", "strength": 1.0}
    ]
