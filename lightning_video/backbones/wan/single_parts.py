"""Converting Wan's networks from their original or ComfyUI names to diffusers', with configs inferred from shapes."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.weights.foreign import Entry

Entries = Mapping[str, Entry]
TOKENIZER = "spiece_model"  # the tensor in which ComfyUI keeps the bytes of a SentencePiece model
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
# A tensor that only this part has, in each naming.
_MARKS = {
    "transformer": ("head.modulation",),
    "vae": ("decoder.middle.0.residual.0.gamma",),
    "text_encoder": ("encoder.block.0.layer.0.SelfAttention.q.weight", "blocks.0.pos_embedding.embedding.weight"),
    "image_encoder": ("vision_model.embeddings.class_embedding", "visual.cls_embedding"),
}
_LAYERS = re.compile(
    r"(patch_embedding|(text|time)_embedding|time_projection|img_emb|head)\..*"
    r"|blocks\.\d+\.(modulation|(self_attn|cross_attn|ffn|norm3)\..*)"
)
# Shapes do not give the number of heads. These are those of the published widths.
_HEADS = {1536: 12, 3072: 24, 5120: 40}
_CLIP_HEADS = {1280: 16}

# Wan 2.2's VAE keeps these in its code, not in its file. Wan 2.1's are the defaults of diffusers' class.
_MEAN_48 = [
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
]  # fmt: skip
_STD_48 = [
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
]  # fmt: skip

# Each pattern is replaced in turn.
_IN_RESIDUAL = {
    r"residual\.0": "norm1",
    r"residual\.2": "conv1",
    r"residual\.3": "norm2",
    r"residual\.6": "conv2",
    r"\.shortcut": ".conv_shortcut",
}
_UMT5 = {
    r"^(token_embedding|encoder\.embed_tokens)": "shared",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks": "encoder.block",
    r"\.norm1": ".layer.0.layer_norm",
    r"\.norm2": ".layer.1.layer_norm",
    r"\.attn": ".layer.0.SelfAttention",
    r"\.pos_embedding\.embedding": ".layer.0.SelfAttention.relative_attention_bias",
    r"\.ffn\.gate\.0": ".layer.1.DenseReluDense.wi_0",
    r"\.ffn\.fc1": ".layer.1.DenseReluDense.wi_1",
    r"\.ffn\.fc2": ".layer.1.DenseReluDense.wo",
}
_CLIP = {
    r"^visual\.head": "visual_projection.weight",
    r"^visual\.cls_embedding": "visual.embeddings.class_embedding",
    r"^visual\.pos_embedding": "visual.embeddings.position_embedding.weight",
    r"^visual\.patch_embedding": "visual.embeddings.patch_embedding",
    r"^visual\.transformer": "visual.encoder.layers",
    r"^visual\.": "vision_model.",
    r"\.pre_norm": ".pre_layrnorm",
    r"\.post_norm": ".post_layernorm",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"\.mlp\.0": ".mlp.fc1",
    r"\.mlp\.2": ".mlp.fc2",
}


class Part(NamedTuple):
    config: dict[str, Any]  # a number of heads is None where the shapes do not give it
    entries: Entries


def unwrapped(entries: Entries) -> Entries:
    """Strip the prefix that ComfyUI may put before a transformer's tensor names."""
    prefix = next((each for each in _PREFIXES if f"{each}head.modulation" in entries), "")
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


def part_in(entries: Entries) -> str | None:
    return next((part for part, marks in _MARKS.items() if any(mark in entries for mark in marks)), None)


def _replaced(name: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def _count(entries: Entries, pattern: str) -> int:
    """Count the distinct values that the pattern's group takes in the tensor names."""
    return len({found[1] for name in entries if (found := re.match(pattern, name))})


def transformer(entries: Entries, heads: int | None) -> Part:
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    if other := sorted(name for name in entries if not _LAYERS.fullmatch(name)):
        raise UserError(f"it has {other[0]}, so it is a variant such as VACE, S2V or Animate; give a plain Wan model")
    width, channels, *patch = entries["patch_embedding.weight"].shape
    heads, picture = heads or _HEADS.get(width), entries.get("img_emb.proj.0.weight")
    if heads and (width % (2 * heads) or heads != _HEADS.get(width, heads)):
        raise UserError(f"its width of {width} does not have {heads} heads; correct that number")
    config = {
        "_class_name": "WanTransformer3DModel",
        "patch_size": patch,
        "num_attention_heads": heads,
        "attention_head_dim": heads and width // heads,
        "in_channels": channels,
        "out_channels": entries["head.head.weight"].shape[0] // (patch[0] * patch[1] * patch[2]),
        "text_dim": entries["text_embedding.0.weight"].shape[1],
        "freq_dim": entries["time_embedding.0.weight"].shape[1],
        "ffn_dim": entries["blocks.0.ffn.0.weight"].shape[0],
        "num_layers": _count(entries, r"blocks\.(\d+)"),
        "image_dim": picture and picture.shape[0],
        "added_kv_proj_dim": picture and width,
        "pos_embed_seq_len": entries["img_emb.emb_pos"].shape[1] if "img_emb.emb_pos" in entries else None,
    }
    position = {"img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed"}  # which the converter leaves
    named = convert_wan_transformer_to_diffusers(dict(entries))
    return Part(config, {position.get(name, name): entry for name, entry in named.items()})


def _in_level(name: str, blocks: int) -> str:
    """Rename what diffusers' converter cannot: Wan 2.2's nested VAE levels, and decoders of other depths."""
    if found := re.fullmatch(r"(\w+)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(.*)", name):
        side, way, level, index, rest = found.groups()
        sampler = f"{way}sampler"
    elif found := re.fullmatch(r"decoder\.upsamples\.(\d+)\.(.*)", name):
        side, way, rest, sampler = "decoder", "up", found[2], "upsamplers.0"
        level, index = divmod(int(found[1]), blocks + 2)
    else:
        return name
    holder = f"resnets.{index}" if rest.startswith(("residual", "shortcut")) else sampler
    return _replaced(f"{side}.{way}_blocks.{level}.{holder}.{rest}", _IN_RESIDUAL)


def vae(entries: Entries, heads: int | None) -> Part:
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    (width, pixels, *_), channels = entries["encoder.conv1.weight"].shape, entries["conv2.weight"].shape[0]
    if (pixels, channels) not in ((3, 16), (12, 48)):
        raise UserError(f"its latents have {channels} channels, and unknown statistics; give Wan 2.1's or 2.2's VAE")
    blocks = _count(entries, r"encoder\.downsamples\.(.*)\.residual") // 4  # in each of four levels
    config: dict[str, Any] = {"_class_name": "AutoencoderKLWan", "base_dim": width, "num_res_blocks": blocks}
    if channels == 48:
        config |= {"z_dim": 48, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
        config |= {"is_residual": True, "decoder_base_dim": entries["decoder.head.2.weight"].shape[1]}
        config |= {"latents_mean": _MEAN_48, "latents_std": _STD_48}
    return Part(config, convert_wan_vae_to_diffusers({_in_level(k, blocks): v for k, v in entries.items()}))


def text_encoder(entries: Entries, heads: int | None) -> Part:
    named = {_replaced(name, _UMT5): entry for name, entry in entries.items()}
    named = {name: entry for name, entry in named.items() if name.startswith(("shared.", "encoder."))}
    layers, attention = _count(named, r"encoder\.block\.(\d+)"), "encoder.block.0.layer.0.SelfAttention"
    if _count(named, r"encoder\.block\.(\d+).*relative_attention_bias") != layers:
        raise UserError("it holds a T5, but Wan's text encoder is a UMT5; give a umt5_xxl file")
    buckets, heads = named[f"{attention}.relative_attention_bias.weight"].shape
    query, (tokens, width) = named[f"{attention}.q.weight"], named["shared.weight"].shape
    config = {
        "architectures": ["UMT5EncoderModel"],
        "model_type": "umt5",
        "vocab_size": tokens,
        "d_model": width,
        "d_kv": query.shape[0] // heads,
        "d_ff": named["encoder.block.0.layer.1.DenseReluDense.wi_0.weight"].shape[0],
        "num_layers": layers,
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
        "dtype": "float32" if query.dtype == "F32" else "bfloat16",  # its activations overflow fp16
    }
    return Part(config, named)


def _changed(read: Callable[[], Tensor], change: Callable[[Tensor], Tensor]) -> Tensor:
    return change(read()).clone().contiguous()


def _view(entry: Entry, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> Entry:
    return Entry(shape, entry.dtype, partial(_changed, entry.read, change))


def _third(index: int, value: Tensor) -> Tensor:
    return value.chunk(3)[index]


def _original_clip(entries: Entries) -> dict[str, Entry]:
    """Convert Wan's CLIP file: drop its text model, and split its fused query, key and value layers."""
    named = {}
    for original, entry in entries.items():
        name, shape = _replaced(original, _CLIP), entry.shape
        if original == "visual.head":
            named[name] = _view(entry, shape[::-1], Tensor.t)
        elif original in ("visual.cls_embedding", "visual.pos_embedding"):
            named[name] = _view(entry, tuple(side for side in shape if side > 1), Tensor.squeeze)
        elif original.startswith("visual.") and ".attn.to_qkv" in name:
            for index, letter in enumerate("qkv"):
                third = _view(entry, (shape[0] // 3, *shape[1:]), partial(_third, index))
                named[name.replace("attn.to_qkv", f"self_attn.{letter}_proj")] = third
        elif original.startswith("visual."):
            named[name] = entry
    return named


def image_encoder(entries: Entries, heads: int | None) -> Part:
    if "visual.cls_embedding" in entries:
        entries = _original_clip(entries)
    named = {k: v for k, v in entries.items() if k.startswith(("vision_", "visual_")) and "position_ids" not in k}
    width, _, patch, _ = named["vision_model.embeddings.patch_embedding.weight"].shape
    positions = named["vision_model.embeddings.position_embedding.weight"].shape[0]
    config = {
        "architectures": ["CLIPVisionModelWithProjection"],
        "model_type": "clip_vision_model",
        "hidden_size": width,
        "intermediate_size": named["vision_model.encoder.layers.0.mlp.fc1.weight"].shape[0],
        "projection_dim": named["visual_projection.weight"].shape[0],
        "num_hidden_layers": _count(named, r"vision_model\.encoder\.layers\.(\d+)"),
        "num_attention_heads": _CLIP_HEADS.get(width, heads),
        "image_size": patch * round((positions - 1) ** 0.5),
        "patch_size": patch,
        "hidden_act": "gelu",
    }
    return Part(config, named)


READERS = {read.__name__: read for read in (transformer, vae, text_encoder, image_encoder)}
