"""Writing an export's description: `export.json` for programs, and a model card for people."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from lightning_video.backbones.wan.single_source import parsed
from lightning_video.core.files import write_json
from lightning_video.core.hub import HubId, is_hub_id
from lightning_video.core.run_dir import LIVE, STARTER, RunDir

EXPORT_FORMAT = 1


def public_name(source: str | None) -> str | None:
    """Return `source` without its local parent folders, since a card may be published."""
    if source is None or source.startswith(STARTER) or is_hub_id(source):
        return source
    if single := parsed(source):
        return str(single._replace(paths=tuple(Path(path.name) for path in single.paths)))
    return RunDir(Path(source.removesuffix(LIVE))).path.name  # a checkpoint is named after its run


def code(text: str) -> str:
    """Format any text as a one-line Markdown code span."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in text)
    return fence + pad + re.sub(r"\s", " ", text) + pad + fence


def table(rows: Mapping[str, str]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows.items())
    return "\n".join(["| | |", "|---|---|", *(f"| {line} |" for line in lines)])


def write_card(folder: Path, facts: Mapping[str, Any], scores: Mapping[str, float], notes: list[str]) -> None:
    write_json(folder / "export.json", {"format": EXPORT_FORMAT, **facts})
    base, is_adapter = facts["base"], facts["kind"] != "diffusers"
    below = [f"{code(each['name'])} at strength {each['strength']:g}" for each in facts.get("base_loras", ())]
    header = ModelCardData(
        base_model=HubId.of(base).repository if base is not None and is_hub_id(base) else None,
        library_name="diffusers",
        tags=["lightning_video", *["lora"] * is_adapter],
    )
    rows = {
        "Trained by": f"lightning_video's `{facts['regime']}`, for {facts['step']} steps",
        "Base model": "none" if base is None else f"{code(base)}, whose licence applies",
        **({"Base LoRAs": f"{', '.join(below)}: {'load them too' if is_adapter else 'merged in'}"} if below else {}),
        "Weights": "moving average" if facts["ema"] else "last step",
        "Frames": f"{facts['width']} wide, {facts['height']} high, {facts['fps']:g} a second",
        **{code(name): f"{value:.4g}" for name, value in scores.items()},
    }
    parts = [f"---\n{header.to_yaml()}\n---", f"# {facts['class']}" + " LoRA" * is_adapter, table(rows), *notes]
    if not (folder / "sampling.json").exists():
        parts.append(f"The weights are safetensors, of the class `{facts['class']}`.")
    ModelCard("\n\n".join(parts) + "\n").save(folder / "README.md")
