"""Finding the safetensors files that hold a model's weights. Older saves often leave stale ones beside them."""

import json
from pathlib import Path

from safetensors import SafetensorError

from lightning_video.core.errors import UserError
from lightning_video.weights.spaced import InFile, TensorFile

# In the order in which diffusers, and then transformers, look for them.
_USUAL = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
)
INDEX = "*.safetensors.index.json"


def weight_map(index: Path) -> dict[str, str]:
    """Read a shard index: the name of the file that holds each tensor."""
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
        if all(Path(name).name == name for name in files.values()):
            return files
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{index} does not list the files beside it as a weight_map; copy or download it again")


def _usual(folder: Path) -> Path | None:
    """Find the file that a stock loader would open. A text encoder is loaded by transformers, so its names win."""
    names = _USUAL[2:] + _USUAL[:2] if folder.name == "text_encoder" else _USUAL
    return next((folder / name for name in names if (folder / name).is_file()), None)


def wanted(folder: Path) -> list[str]:
    """List the weight files to download: those in the folder's index, or a glob pattern if it has none."""
    index = min(folder.glob(INDEX), key=lambda each: each != _usual(folder), default=None)
    return ["*.safetensors"] if index is None else sorted({*weight_map(index).values(), "model.safetensors"})


def read_file(path: Path) -> dict[str, InFile]:
    try:
        file = TensorFile(path)
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing; copy or download it again") from error
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}); copy or download it again") from error
    return {name: InFile(file, name) for name in file.starts}


def _indexed(index: Path) -> dict[str, InFile]:
    homes = weight_map(index)
    files = {name: read_file(index.with_name(name)) for name in sorted(set(homes.values()))}
    for tensor, name in homes.items():
        if tensor not in files[name]:
            raise UserError(f"{index.with_name(name)} lacks {tensor}, which its index lists; copy or download it again")
    return {key: read for name, file in files.items() for key, read in file.items() if homes.get(key, name) == name}


def read_folder(folder: Path) -> dict[str, InFile]:
    """Return readers of the tensors that stock loaders would take, or of all files if none has a usual name."""
    if usual := _usual(folder):
        return _indexed(usual) if usual.suffix == ".json" else read_file(usual)
    readers: dict[str, InFile] = {}
    # Files with a further dot, like model.fp16.safetensors, are variants of the same tensors.
    for path in sorted(path for path in folder.glob("*.safetensors") if "." not in path.stem):
        for name, read in read_file(path).items():
            if (first := readers.setdefault(name, read)) is not read:
                raise UserError(f"{first.file.path} and {path.name} both hold {name}; remove the one that is stale")
    return readers
