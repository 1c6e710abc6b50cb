"""What an export says of itself: `export.json` for programs, and a model card for people."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_video.core.files import write_json, write_text
from lightning_video.core.run_dir import STARTER
from lightning_video.models.lora_files import FILE_NAMES
from lightning_video.models.stored import is_hub_id

EXPORT_FORMAT = 1

_SAMPLE = """```python
import json

import diffusers
from diffusers.utils import export_to_video

pipeline = diffusers.DiffusionPipeline.from_pretrained({pipeline})
{adapter}frames = pipeline("your prompt", **json.load(open("<this folder>/sampling.json"))).frames[0]
export_to_video(frames, "video.mp4", fps={fps:g})
```"""


def public_name(source: str | None) -> str | None:
    """A card may be published, so it names no local folder but the last."""
    return source if source is None or source.startswith(STARTER) or is_hub_id(source) else Path(source).name


def _usage(folder: Path, facts: Mapping[str, Any]) -> str:
    kind, fps = facts["kind"], facts["fps"]
    if kind == "comfyui":
        return (
            f"Put `{FILE_NAMES[kind]}` in ComfyUI's `models/loras`, and load it on the base model at strength 1. "
            "Alpha is folded into the weights. `sampling.json` lists the settings that it was validated with."
        )
    if kind == "lora":
        adapter = f'pipeline.load_lora_weights("<this folder>", weight_name="{FILE_NAMES[kind]}")\n'
        if (config := folder / "scheduler" / "scheduler_config.json").exists():
            scheduler = json.loads(config.read_bytes())["_class_name"]
            adapter += f'pipeline.scheduler = diffusers.{scheduler}.from_pretrained("<this folder>/scheduler")\n'
        return _SAMPLE.format(pipeline='"<the base model>"', adapter=adapter, fps=fps)
    if (folder / "model_index.json").exists():
        return _SAMPLE.format(pipeline='"<this folder>"', adapter="", fps=fps)
    return f"The weights are safetensors, beside the config of their class, `{facts['class']}`."


def write_card(folder: Path, facts: Mapping[str, Any], scores: Mapping[str, float], notes: list[str]) -> None:
    write_json(folder / "export.json", {"format": EXPORT_FORMAT, **facts})
    header: dict[str, Any] = {"library_name": "diffusers", "tags": ["lightning_video"]}
    if facts["base"] is not None and is_hub_id(facts["base"]):
        header["base_model"] = facts["base"]
    rows = {
        "Trained by": f"lightning_video's `{facts['regime']}`, for {facts['step']} steps",
        "Base model": "none" if facts["base"] is None else f"`{facts['base']}`, whose licence applies",
        "Weights": "moving average" if facts["ema"] else "last step",
        "Frames": f"{facts['width']} wide, {facts['height']} high, {facts['fps']:g} a second",
        **{f"`{name}`": f"{value:.4g}" for name, value in scores.items()},
    }
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {facts['class']}" + " LoRA" * (facts["kind"] != "diffusers"),
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]),
        *notes,
        _usage(folder, facts),
    ]
    write_text(folder / "README.md", "\n\n".join(parts) + "\n")
