"""The sizes of the published models, so that their experiments can be checked where the Hub cannot be reached."""

from typing import Any

from lightning_video.core.hub import HubId

_WAN, _HELIOS = "WanTransformer3DModel", "HeliosTransformer3DModel"  # both default to 14B
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {
        "_class_name": _WAN,
        "num_layers": 30,
        "num_attention_heads": 12,
        "ffn_dim": 8960,
    },
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": {"_class_name": _WAN},
    **{f"BestWishYsh/Helios-{name}": {"_class_name": _HELIOS} for name in ("Base", "Mid", "Distilled")},
}
_UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_OTHERS: dict[str, dict[str, Any]] = {
    "vae": {"_class_name": "AutoencoderKLWan"},
    "text_encoder": {"model_type": "umt5", **_UMT5_XXL},
}
# That of diffusers' examples for Wan and Helios.
NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall "
    "gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, "
    "poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three "
    "legs, many people in the background, walking backwards"
)


def published_config(source: str, part: str) -> dict[str, Any] | None:
    """`source` is a Hub id, in any letter case."""
    repository = HubId.of(source).repository.casefold()
    transformer = next((config for name, config in _TRANSFORMERS.items() if name.casefold() == repository), None)
    return transformer and {"transformer": transformer, **_OTHERS}.get(part)
