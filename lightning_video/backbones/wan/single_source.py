"""How single files and Wan's original folders are named: `[model:][<n>heads:]path`, and `HIGH+LOW` for two experts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import absolute
from lightning_video.core.hub import WEIGHT_FILES

EXPERT_FOLDERS = ("high_noise_model", "low_noise_model")
_SOURCE = re.compile(r"((?P<model>(?i:wan)[\w.-]*):)?((?P<heads>[1-9]\d*)heads:)?(?P<paths>.*)", re.DOTALL)
_SMALL_WIDTH = 1536  # of the 1.3B, which is the size of no expert


class Model(NamedTuple):
    """A published Wan model: the shapes that identify it, and the settings that its files lack."""

    channels: tuple[int, int]  # in and out
    shift: float  # the publisher's shift
    pictures: int = 0  # the number of pictures that CLIP encodes
    boundary: float | None = None  # between two experts


MODELS = {
    "wan2.1-t2v": Model((16, 16), 5.0),
    "wan2.1-i2v-480p": Model((36, 16), 3.0, pictures=1),
    "wan2.1-i2v-720p": Model((36, 16), 5.0, pictures=1),
    "wan2.1-flf2v": Model((36, 16), 16.0, pictures=2),
    "wan2.2-ti2v": Model((48, 48), 5.0),
    "wan2.2-t2v": Model((16, 16), 12.0, boundary=0.875),
    "wan2.2-i2v": Model((36, 16), 5.0, boundary=0.9),
}


class Source(NamedTuple):
    model: str | None
    heads: int | None
    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return f"{self.model}:" * bool(self.model) + f"{self.heads}heads:" * bool(self.heads) + self.files

    @property
    def files(self) -> str:
        return "+".join(map(str, self.paths))


def _paths(text: str) -> tuple[Path, ...]:
    """Split `HIGH+LOW` into paths. A name may contain a plus, so split only after a weight file or model folder."""
    for at in (at for at, letter in enumerate(text) if letter == "+" and not absolute(text).exists()):
        first = absolute(text[:at])
        if first.suffix in WEIGHT_FILES or (first / "config.json").is_file():
            return first, absolute(text[at + 1 :])
    return (absolute(text),)


def _is_original_folder(path: Path) -> bool:
    config = path / "config.json"
    return (path / EXPERT_FOLDERS[0]).is_dir() or (config.is_file() and b'"WanModel"' in config.read_bytes())


def parsed(source: str) -> Source | None:
    """Parse a single-file or original-layout source. Return None for any other kind."""
    found = _SOURCE.fullmatch(source)
    assert found is not None
    if (found["model"] or found["heads"]) and not Path(source).exists():
        return Source(found["model"], int(found["heads"] or 0) or None, _paths(found["paths"]))
    first = (paths := _paths(source))[0]
    is_single = _is_original_folder(first) if first.is_dir() else first.suffix in WEIGHT_FILES
    return Source(None, None, paths) if is_single else None


def _spelt(name: str, source: Source, experts: int, lacks_heads: bool) -> str:
    paths = "HIGH+LOW" if MODELS[name].boundary and experts == 1 else "PATH" if experts == 1 else source.files
    heads = "<n>heads:" if lacks_heads else f"{source.heads}heads:" * bool(source.heads)
    return f"{name}:{heads}{paths}"


def model_of(source: Source, config: Mapping[str, Any], experts: int, is_whole: bool) -> Model:
    """Return the named model, or the only one with these shapes. `is_whole` says that no expert is missing."""
    if source.model is not None and source.model not in MODELS:
        raise UserError(f"there is no model '{source.model}'; {suggestion(source.model, MODELS)}")
    channels, heads = (config["in_channels"], config["out_channels"]), config["num_attention_heads"]
    pictures = 2 if config["pos_embed_seq_len"] else 1 if config["image_dim"] else 0
    names = [name for name, model in MODELS.items() if (model.channels, model.pictures) == (channels, pictures)]
    if experts == 2 or is_whole or (heads and heads * config["attention_head_dim"] == _SMALL_WIDTH):
        names = [name for name in names if bool(MODELS[name].boundary) == (experts == 2)]
    if not names:
        raise UserError(
            f"{source.files} has {channels[0]} channels in and {channels[1]} out, in {experts} transformer(s), which "
            f"fits none of {', '.join(MODELS)}; give one of those"
        )
    chosen = source.model or names[0]
    if source.model is not None and chosen not in names:
        problem = f"does not have the shapes of {chosen}"
    elif source.model is None and len(names) > 1:
        problem = "has shapes that several models share"
    elif MODELS[chosen].boundary and experts == 1:
        problem, names = "is only one of two experts", [chosen]
    elif heads is None:
        problem, names = "is of no published size", [chosen]
    else:
        return MODELS[chosen]
    choices = " or ".join(_spelt(name, source, experts, heads is None) for name in names)
    legend = ", where <n> is its number of attention heads" * (heads is None)
    legend += "; HIGH and LOW are the files for high and low noise" * ("HIGH+LOW" in choices)
    raise UserError(f"{source.files} {problem}; give it as {choices}{legend}")


def check_order(high: Path, low: Path) -> None:
    """Refuse experts whose file names suggest the wrong order. Their tensors cannot tell them apart."""
    if high.samefile(low):
        raise UserError(f"{high} is given for both experts; give HIGH+LOW, the files for high and low noise")
    says = [
        set(re.findall("[a-z]+", path.name.lower().replace("noise", " "))) & {"high", "low"} for path in (high, low)
    ]
    if says[0] == {"low"} or says[1] == {"high"}:
        raise UserError(f"{high.name}+{low.name} is not in the order HIGH+LOW; give the expert for high noise first")
