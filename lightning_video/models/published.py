"""The sizes of the published models, so that their experiments can be checked where the Hub cannot be reached."""

from typing import Any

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
_OTHERS: dict[str, dict[str, Any]] = {
    "vae": {"_class_name": "AutoencoderKLWan"},
    "text_encoder": {"model_type": "umt5", "d_model": 4096},
}


def published_config(repository: str, part: str) -> dict[str, Any] | None:
    if repository not in _TRANSFORMERS:
        return None
    return {"transformer": _TRANSFORMERS[repository], **_OTHERS}.get(part)
