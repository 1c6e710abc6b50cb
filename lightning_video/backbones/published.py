"""The sizes of the published models, so that their experiments can be checked where the Hub cannot be reached."""

from typing import Any

from lightning_video.backbones.ltx2 import published as ltx2
from lightning_video.core.hub import HubId

_WAN, _HELIOS = "WanTransformer3DModel", "HeliosTransformer3DModel"  # both default to 14B
_TI2V = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
_I2V = {"_class_name": _WAN, "in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {
        "_class_name": _WAN,
        "num_layers": 30,
        "num_attention_heads": 12,
        "ffn_dim": 8960,
    },
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": {"_class_name": _WAN},
    **{f"Wan-AI/Wan2.1-I2V-14B-{size}P-Diffusers": _I2V for size in (480, 720)},
    "Wan-AI/Wan2.1-FLF2V-14B-720P-Diffusers": _I2V | {"pos_embed_seq_len": 514},
    _TI2V: {
        "_class_name": _WAN,
        "num_layers": 30,
        "num_attention_heads": 24,
        "ffn_dim": 14336,
        "in_channels": 48,
        "out_channels": 48,
    },
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": {"_class_name": _WAN, "boundary_ratio": 0.875},
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": {"_class_name": _WAN, "in_channels": 36, "boundary_ratio": 0.9},
    **{f"BestWishYsh/Helios-{name}": {"_class_name": _HELIOS} for name in ("Base", "Mid", "Distilled")},
    ltx2.LTX2: ltx2.TRANSFORMER,
}
_UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_VIT_H = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
_OTHERS: dict[str, dict[str, Any]] = {
    "vae": {"_class_name": "AutoencoderKLWan"},
    "text_encoder": {"model_type": "umt5", **_UMT5_XXL},
    "image_encoder": {"model_type": "clip_vision_model", "patch_size": 14, **_VIT_H},
}
_TI2V_VAE = {
    "z_dim": 48,
    "base_dim": 160,
    "decoder_base_dim": 256,
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}
# The components of a model that are not Wan 2.1's.
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    _TI2V: {"vae": _OTHERS["vae"] | _TI2V_VAE},
    ltx2.LTX2: ltx2.PARTS,
}
# The negative prompt of diffusers' examples for Wan and Helios.
NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall "
    "gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, "
    "poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three "
    "legs, many people in the background, walking backwards"
)


def published_config(source: str, part: str) -> dict[str, Any] | None:
    """Return a published model's config for `part`, or None. `source` is a Hub id, in any letter case."""
    repository = HubId.of(source).repository.casefold()
    transformer = next((config for name, config in _TRANSFORMERS.items() if name.casefold() == repository), None)
    own = next((parts for name, parts in _OWN.items() if name.casefold() == repository), {})
    return transformer and {"transformer": transformer, **_OTHERS, **own}.get(part)
