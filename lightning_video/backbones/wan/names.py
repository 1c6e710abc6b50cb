"""The names that layers have in Wan's original code, and so in ComfyUI."""

import re

from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

from lightning_video.core.errors import UserError

_ORIGINAL = {
    r"(blocks\.\d+)\.attn1\.to_([qkv]|o)(ut\.0)?": r"\1.self_attn.\2",
    r"(blocks\.\d+)\.attn2\.to_([qkv]|o)(ut\.0)?": r"\1.cross_attn.\2",
    r"(blocks\.\d+)\.attn2\.add_([kv])_proj": r"\1.cross_attn.\2_img",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"(blocks\.\d+)\.ffn\.net\.(\d)(\.proj)?": r"\1.ffn.\2",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"proj_out": "head.head",
}


def original_name(layer: str) -> str:
    for pattern, name in _ORIGINAL.items():
        if match := re.fullmatch(pattern, layer):
            return match.expand(name)
    raise UserError(f"format=comfyui cannot carry the LoRA on {layer}, which is a convolution; use format=lora")


def diffusers_name(original: str) -> str:
    return str(next(iter(convert_wan_transformer_to_diffusers({original: None}))))
