"""ComfyUI's single files and Wan's original folders open as the same model's diffusers folder does."""

import json
import re
import shutil
import socket
from functools import cache

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import import_protobuf

import lightning_video as lv
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.export import converted
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.stored import canonical, open_weights, read_config, root_of
from lightning_video.backbones.text import FrozenText, TextEncoder
from lightning_video.core.errors import UserError
from tests import layouts
from tests.made_footage import write_clip
from tests.tiny import command

FP8 = torch.float8_e4m3fn
CLIP_TOKENS = {"in_channels": 36, "image_dim": 16, "added_kv_proj_dim": 48}
# The transformer's config, the maker's shift, and the boundary between experts.
VARIANTS = {
    "wan2.1-t2v": ({}, 5, None),
    "wan2.1-i2v-480p": (CLIP_TOKENS, 3, None),
    "wan2.1-i2v-720p": (CLIP_TOKENS, 5, None),
    "wan2.1-flf2v": (CLIP_TOKENS | {"pos_embed_seq_len": 514}, 16, None),
    "wan2.2-ti2v": ({"in_channels": 48, "out_channels": 48}, 5, None),
    "wan2.2-t2v": ({}, 12, 0.875),
    "wan2.2-i2v": ({"in_channels": 36}, 5, 0.9),
}
VAE_22 = {"z_dim": 48, "decoder_base_dim": 8, "is_residual": True, "in_channels": 12, "out_channels": 12}
VAE_22 |= {"patch_size": 2, "scale_factor_spatial": 16}

# From diffusers' names to Wan's, in order.
PICTURE_NAMES = [
    (r"add_([kv])_proj", r"\1_img"), ("norm_added_k", "norm_k_img"), (r".*\.pos_embed", "img_emb.emb_pos"),
    (r".*image_embedder", "img_emb.proj"), (r"proj\.norm1", "proj.0"), (r"proj\.ff\.net\.0\.proj", "proj.1"),
    (r"proj\.ff\.net\.2", "proj.3"), (r"proj\.norm2", "proj.4"),
]  # fmt: skip
VAE_NAMES = [
    (r"\.norm1", ".residual.0"), (r"\.conv1", ".residual.2"), (r"\.norm2", ".residual.3"), (r"\.conv2", ".residual.6"),
    ("conv_shortcut", "shortcut"), (r"mid_block\.resnets\.0", "middle.0"), (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"), ("conv_in", "conv1"), ("norm_out", "head.0"), ("conv_out", "head.2"),
    ("^quant_conv", "conv1"), ("post_quant_conv", "conv2"),
]  # fmt: skip
UMT5_NAMES = [
    ("shared", "token_embedding"), (r"encoder\.final_layer_norm", "norm"), (r"encoder\.block", "blocks"),
    (r"layer\.0\.layer_norm", "norm1"), (r"layer\.1\.layer_norm", "norm2"),
    (r"layer\.0\.SelfAttention\.relative_attention_bias", "pos_embedding.embedding"),
    (r"layer\.0\.SelfAttention", "attn"), (r"layer\.1\.DenseReluDense", "ffn"), ("wi_0", "gate.0"), ("wi_1", "fc1"),
    (r"\.wo", ".fc2"),
]  # fmt: skip
CLIP_NAMES = [
    (r"vision_model\.(embeddings\.)?", "visual."), (r"encoder\.layers", "transformer"), ("pre_layrnorm", "pre_norm"),
    ("post_layernorm", "post_norm"), ("layer_norm", "norm"), (r"self_attn\.out_proj", "attn.proj"), ("fc1", "0"),
    ("fc2", "2"),
]  # fmt: skip


def renamed(tensors, names):
    for pattern, replacement in names:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


def distinct(model):
    """Norms start as ones and biases as zeros, which would hide two names that are swapped."""
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def original_transformer(model):
    return renamed(model.state_dict(), PICTURE_NAMES + layouts.ORIGINAL_NAMES)


def original_vae(model):
    blocks = model.config.num_res_blocks
    if model.config.is_residual:
        levels = [("downsampler", f"resnets.{blocks}"), ("upsampler", f"resnets.{blocks + 1}")]
        levels += [(r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples")]
    else:
        levels = [(r"upsamplers\.0", f"resnets.{blocks + 1}"), ("down_blocks", "downsamples")]
        levels += [(r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + int(m[2])}")]
    return renamed(model.state_dict(), VAE_NAMES + levels)


def original_umt5(model):
    return renamed({k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}, UMT5_NAMES)


def original_clip(model):
    tensors = renamed(model.state_dict(), CLIP_NAMES)
    for key in [key for key in tensors if "q_proj" in key]:
        thirds = [tensors.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[key.replace("self_attn.q_proj", "attn.to_qkv")] = torch.cat(thirds)
    tensors["visual.cls_embedding"] = tensors.pop("visual.class_embedding")[None, None]
    tensors["visual.pos_embedding"] = tensors.pop("visual.position_embedding.weight")[None]
    tensors["visual.head"] = tensors.pop("visual_projection.weight").T
    return tensors | {"log_scale": torch.zeros(()), "textual.norm.weight": torch.ones(4)}


def write(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    (torch.save if path.suffix == ".pth" else save_file)(tensors, path)
    return path


def write_shards(model, folder):
    tensors = list(original_transformer(model).items())
    shards = {f"diffusion_pytorch_model-0000{n + 1}-of-00002.safetensors": dict(tensors[n::2]) for n in range(2)}
    homes = {key: write(shard, folder / name).name for name, shard in shards.items() for key in shard}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps({"_class_name": "WanModel", "num_heads": 2}))
    return folder


def scaled(tensors, ending="scale_weight"):
    found = {"scaled_fp8": torch.zeros(2).to(FP8)} if ending == "scale_weight" else {}
    for key, value in tensors.items():
        found[key] = value
        if "block" in key and key.endswith(".weight") and value.ndim == 2:
            layer, scale = key.removesuffix("weight"), value.abs().max() / 448
            found |= {key: (value / scale).to(FP8), layer + ending: scale, f"{layer}scale_input": torch.ones(())}
    return found


def as_bytes(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@cache
def text_parts():
    parts = layouts.shared(3.0)
    return distinct(parts["text_encoder"]), parts["tokenizer"]


def comfy_umt5():
    model, tokenizer = text_parts()
    pieces = import_protobuf().ModelProto()
    for piece in sorted(vocabulary := tokenizer.get_vocab(), key=vocabulary.get):
        pieces.pieces.add(piece=piece, score=-1.0)
    return model.state_dict() | {"spiece_model": as_bytes(pieces.SerializeToString())}


def assert_same(source, part, model, tolerance=0.0, folder=None):
    """`folder` is where `lv.convert` has written the source, for a part that is read back by its stock class."""
    if folder is None:
        stored = open_weights(str(source), part)
        found = {name: read() for name, read in stored.tensors.items()}
    else:
        found = type(model).from_pretrained(folder / part).state_dict()
    assert found.keys() == model.state_dict().keys()
    for name, value in model.state_dict().items():
        assert found[name].shape == value.shape
        assert (found[name].float() - value).norm() <= tolerance * value.norm(), name


def config_of(config, part):
    return Stock(config, part).config()


def own_config(model, part):
    return config_of({**model.config, "_class_name": type(model).__name__}, part)


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr("lightning_video.core.hub.snapshot_download", refuse)


@pytest.fixture(scope="module")
def t2v():
    return distinct(layouts.transformer())


@pytest.mark.parametrize("layout", ["files", "folder"])
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_has_the_tensors_and_settings_of_its_diffusers_folder(name, layout, tmp_path):
    config, shift, boundary = VARIANTS[name]
    models = [distinct(layouts.transformer(seed, **config)) for seed in range(2 if boundary else 1)]
    home, levels = tmp_path / "my c++ models", ["high_noise_model", "low_noise_model"] if boundary else [""]
    if layout == "files":
        files = [home / f"wan+{level}.safetensors" for level in levels]
        source = f"{name}:2heads:" + "+".join(map(str, map(write, map(original_transformer, models), files)))
    else:
        for model, level in zip(models, levels, strict=True):
            write_shards(model, home / level)
        write(original_vae(layouts.vae()), home / "Wan2.1_VAE.pth")
        source = f"{name}:{home}" if "0p" in name else str(home)
    assert canonical(source) == source
    assert config_of(read_config(source, "transformer"), "transformer").items() >= {
        (key, value) for key, value in own_config(models[0], "transformer").items() if isinstance(value, int | str)
    } - {("expand_timesteps", False)}
    index = json.loads((root_of(source) / "model_index.json").read_text())
    assert (index["boundary_ratio"], index["expand_timesteps"]) == (boundary, "ti2v" in name)
    assert inherited(source, "scheduler.shift") == shift
    assert (inherited(source, "image_encoder") is not None) == ("image_dim" in config)
    folder = lv.convert(source, tmp_path / "converted")
    for model, part in zip(models, ["transformer", "transformer_2"], strict=False):
        assert_same(source, part, model, folder=folder)


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        (torch.bfloat16, 4e-3),
        (torch.float16, 1e-3),
        (FP8, 0.06),
        (torch.float8_e5m2, 0.1),
        ("scale_weight", 0.04),
        ("weight_scale", 0.04),
    ],
    ids=str,
)
def test_each_type_is_right_to_its_rounding(t2v, kind, tolerance, tmp_path):
    tensors = original_transformer(t2v)
    tensors = scaled(tensors, kind) if isinstance(kind, str) else {k: v.to(kind) for k, v in tensors.items()}
    file = write({f"model.diffusion_model.{k}": v for k, v in tensors.items()}, tmp_path / "wan.safetensors")
    assert_same(source := f"wan2.1-t2v:2heads:{file}", "transformer", t2v, tolerance)
    stored = open_weights(source, "transformer")
    whole = stored._replace(unmerged={name: read().clone for name, read in stored.tensors.items()})
    assert stored.fingerprint() == whole.fingerprint()
    if isinstance(kind, str):
        write({k: v for k, v in tensors.items() if "scale" not in k}, file)
        with pytest.raises(AssertionError, match="blocks"):
            assert_same(source, "transformer", t2v, 100)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(("config", "blocks"), [({}, 1), ({}, 2), (VAE_22, 2)])
def test_both_vaes(config, blocks, suffix, tmp_path):
    model = distinct(diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=blocks, **config))
    file = write(original_vae(model), tmp_path / f"vae{suffix}")
    for read in open_weights(str(file), "vae").tensors.values() if suffix == ".pth" else ():
        read().zero_()  # as training in place would
    assert_same(file, "vae", model)
    found, wanted = config_of(read_config(str(file), "vae"), "vae"), own_config(model, "vae")
    for name in ("latents_mean", "latents_std") if config else ():
        assert len(found.pop(name)) == 48 != len(wanted.pop(name))
    assert found == wanted


@pytest.mark.parametrize(("layout", "tolerance"), [("wan", 1e-6), ("comfyui", 1e-6), ("fp16", 0.05), ("scaled", 0.2)])
def test_umt5_encodes_as_from_its_diffusers_folder(layout, tolerance, tmp_path, monkeypatch):
    model, tokenizer = text_parts()
    if layout == "wan":
        file = write(original_umt5(model), tmp_path / "models_t5_umt5-xxl-enc-bf16.pth")
        with pytest.raises(UserError, match="google/umt5-xxl"):
            FrozenText(TextEncoder(weights=file)).encode("a")
        tokenizer.save_pretrained(tmp_path / "google/umt5-xxl")
    else:
        half = {k: v.half() if v.is_floating_point() else v for k, v in comfy_umt5().items()}
        tensors = {"comfyui": comfy_umt5(), "fp16": half, "scaled": scaled(half)}[layout]
        file = write(tensors, tmp_path / "umt5.safetensors")
    text, ids = FrozenText(TextEncoder(weights=file)), tokenizer("A red ball, 3.", return_tensors="pt").input_ids
    wanted, rows = model(ids).last_hidden_state[0], text.encode("A red ball, 3.")[0]
    assert (rows - wanted).norm() <= tolerance * wanted.norm()
    monkeypatch.setattr(converted, "SHARD_VALUES", 4000)
    folder = lv.convert(file, tmp_path / "converted")
    again = FrozenText(TextEncoder(weights=folder))
    assert torch.equal(again.encode("A red ball, 3.")[0], rows)
    assert again.model.dtype == (torch.float32 if tolerance < 1e-3 else torch.bfloat16)
    assert len(list(folder.glob("text_encoder/*.safetensors"))) > 1


@pytest.mark.parametrize("layout", ["wan", "comfyui"])
def test_clip(layout, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "projection_dim": 8, "num_hidden_layers": 2, "patch_size": 14}
    config = transformers.CLIPVisionConfig(**sizes, num_attention_heads=2, hidden_act="gelu")
    model = distinct(transformers.CLIPVisionModelWithProjection(config))
    extra = {"vision_model.embeddings.position_ids": torch.arange(257)[None]}
    tensors, name = (
        (original_clip(model), "a.pth") if layout == "wan" else (model.state_dict() | extra, "a.safetensors")
    )
    with pytest.raises(UserError, match="<n>heads:PATH"):
        read_config(str(file := write(tensors, tmp_path / name)), "image_encoder")
    assert_same(f"2heads:{file}", "image_encoder", model)
    folder, pixels = lv.convert(f"2heads:{file}", tmp_path / "converted"), torch.randn(1, 3, 224, 224)
    found = type(model).from_pretrained(folder / "image_encoder")
    torch.testing.assert_close(found(pixels).image_embeds, model(pixels).image_embeds)


@pytest.fixture(scope="module")
def bad(t2v, tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("bad"), original_transformer(t2v)
    layer, packed = "blocks.0.ffn.0", torch.zeros(96, 24, dtype=torch.uint8)
    files = {
        "high": tensors,
        "low": tensors,
        "i2v": original_transformer(layouts.transformer(**CLIP_TOKENS)),
        "vae": original_vae(layouts.vae()),
        "t5": text_parts()[0].state_dict() | {"encoder.block.1.layer.0.layer_norm.weight": torch.ones(32)},
        "diffusers": t2v.state_dict(),
        "shard": {k: v for k, v in tensors.items() if "patch" not in k},
        "vace": tensors | {"vace_blocks.0.modulation": torch.ones(1)},
        "unscaled": {k: v for k, v in scaled(tensors).items() if "scale_weight" not in k},
        "blocks": scaled(tensors) | {f"{layer}.scale_weight": torch.ones(3, 2)},
        "nvfp4": tensors | {f"{layer}.weight": packed, f"{layer}.comfy_quant": as_bytes(b'{"format": "nvfp4"}')},
    }
    for name, content in files.items():
        write(content, folder / f"{name}.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / "high.safetensors").read_bytes()[:-9])
    (folder / "wan.gguf").write_bytes(b"GGUF")
    torch.save({"head.modulation": socket.AddressFamily.AF_INET}, folder / "objects.pth")
    layouts.comfy_lora(folder), layouts.kohya_lora(folder)
    return folder


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("high.st", r"wan2.1-t2v:<n>heads:PATH or wan2.2-t2v:<n>heads:HIGH\+LOW"),
        ("2heads:i2v.st", "wan2.1-i2v-480p:2heads:PATH or wan2.1-i2v-720p:2heads:PATH"),
        ("wan2.1-t2v:high.st", "number of attention heads"),
        ("wan2.1-t2v:5heads:high.st", "does not have 5 heads"),
        ("wan2.1-tv2:high.st", "did you mean 'wan2.1-t2v'"),
        ("wan2.2-ti2v:2heads:high.st", "does not have the shapes of wan2.2-ti2v"),
        ("wan2.2-t2v:2heads:high.st", "only one of two experts"),
        ("wan2.1-t2v:2heads:high.st+low.st", "give it as wan2.2-t2v"),
        ("wan2.2-t2v:2heads:low.st+high.st", "not in the order"),
        ("wan2.2-t2v:2heads:high.st+high.st", "both experts"),
        ("wan2.2-t2v:2heads:high.st+i2v.st", "not two transformers of one size"),
        ("wan2.2-t2v:2heads:high.st+gone.st", "gone.safetensors' does not exist"),
        ("models/gone.st", "does not exist"),
        ("vae.st", "holds a VAE, but no transformer"),
        ("wan2.1-t2v:vae.st", "needs no name"),
        ("t5.st", "holds a T5"),
        ("diffusers.st", "its folder"),
        ("shard.st", "lacks patch_embedding.weight"),
        ("vace.st", "VACE"),
        ("unscaled.st", "holds no scales"),
        ("blocks.st", "several scales"),
        ("nvfp4.st", "quantised as nvfp4"),
        ("wan.gguf", "GGUF"),
        ("cut.st", "damaged"),
        ("objects.pth", "could run code"),
        ("comfy.st", "is a LoRA"),
        ("kohya.st", "is a LoRA"),
    ],
)
def test_what_cannot_be_told_or_read_is_refused(bad, source, words, monkeypatch):
    monkeypatch.chdir(bad)
    with pytest.raises(UserError, match=words):
        read_config(source.replace(".st", ".safetensors"), "transformer")


def test_encoders_come_from_comfyui_s_folders_only_if_one_file_fits(bad, t2v, tmp_path):
    source = f"wan2.1-t2v:2heads:{write(original_transformer(t2v), tmp_path / 'diffusion_models/wan/a.safetensors')}"
    vae = write(original_vae(layouts.vae()), tmp_path / "vae/wan_2.1_vae.safetensors")
    shutil.copy(vae, tmp_path / "vae/qwen_image_vae.safetensors")
    write(original_vae(layouts.vae(**VAE_22)), tmp_path / "vae/wan2.2_vae.safetensors")
    text = write(comfy_umt5(), tmp_path / "text_encoders/umt5.safetensors")
    shutil.copy(bad / "t5.safetensors", text.parent)
    assert [inherited(source, f"{key}.weights") for key in ("codec", "text")] == [str(vae), str(text)]
    shutil.copy(text, text.with_stem("umt5_fp8"))
    with pytest.raises(UserError, match=r"text\.weights.*codec\.weights"):
        read_config(inherited(source, "text.weights"), "text_encoder")


def test_a_run_from_three_files_trains_generates_and_exports(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    file = layouts.comfy_single_file(tmp_path / "files").relative_to(tmp_path)
    vae = write(original_vae(layouts.vae()), tmp_path / "files/vae.pth")
    text = write(scaled(comfy_umt5()), tmp_path / "files/umt5.safetensors")
    (tmp_path / "clips").mkdir()
    write_clip(tmp_path / "clips/a.mp4", torch.randint(256, (5, 16, 16, 3), dtype=torch.uint8).numpy())
    (tmp_path / "clips/a.txt").write_text("noise")
    line = ["+experiment=wan", f"weights=wan2.1-t2v:2heads:{file}", "data.path=clips", "data.size=16"]
    line += ["steps=1", "regime.window.chunk=2", "regime.sampler.steps=2", "text.length=16", "output_dir=run"]
    line += ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.limit_val_batches=0", "lora.rank=2"]
    line += ["samples=null"]
    assert re.search(r"codec\.weights.*text\.weights", refusal("run", *line))
    command("run", *line, f"codec.weights={vae}", f"text.weights={text}")
    recorded = (tmp_path / "run/config.yaml").read_text()
    assert all(str(tmp_path / each) in recorded for each in (file, vae, text))

    for source in (f"wan2.1-t2v:2heads:{file}", vae, text):
        shutil.rmtree(root_of(str(source)))  # the temporary folder of its configs
    monkeypatch.chdir(tmp_path / "clips")
    command("generate", f"run={tmp_path / 'run'}", "prompt=a", f"output={tmp_path / 'a.mp4'}")
    model, videos = lv.load(tmp_path / "run"), []
    for format in ("diffusers", "lora", "comfyui"):
        monkeypatch.chdir(folder := model.export(tmp_path / format, format))
        card = (folder / "README.md").read_text()
        assert str(tmp_path) not in card
        for each in (tmp_path / file, vae, text):
            (folder / each.name).symlink_to(each)
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
        videos.append(torch.as_tensor(names["frames"]))
    torch.testing.assert_close(videos[1:], videos[:1] * 2, atol=1e-4, rtol=0)
    (shard,) = (tmp_path / "diffusers/text_encoder").glob("*.safetensors")
    assert {value.dtype for value in load_file(shard).values()} == {torch.bfloat16}
