"""Single files and Wan's original folders, opened as a diffusers pipeline.

Its configs are written to a temporary folder that lasts as long as the process, so nothing that is stored refers to
it. The tensors stay in the user's files.
"""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_video.backbones.wan.single_parts import READERS, TOKENIZER, Entries, Part, part_in, unwrapped
from lightning_video.backbones.wan.single_source import EXPERT_FOLDERS, Model, Source, check_order, model_of, parsed
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import write_json
from lightning_video.core.hub import WEIGHT_FILES
from lightning_video.weights.foreign import read_entries

EXPERTS = ("transformer", "transformer_2")
ENCODERS = {"codec.weights": "vae", "text.weights": "text_encoder", "image_encoder.weights": "image_encoder"}
_CALLED = {"transformer": "transformer", "vae": "VAE", "text_encoder": "text encoder", "image_encoder": "CLIP encoder"}
_IN_WAN = {"vae": "Wan2.?_VAE.*", "text_encoder": "models_t5_*", "image_encoder": "models_clip_*"}
_IN_COMFYUI = {"vae": ["vae"], "text_encoder": ["text_encoders", "clip"], "image_encoder": ["clip_vision"]}
_COMFYUI_TRANSFORMERS = ("diffusion_models", "unet")
_WAN_TOKENIZER = "google/umt5-xxl"
_ADVICE = {
    "vae": "set codec.weights to Wan's VAE file, and text.weights to its UMT5 file",
    "text_encoder": "set text.weights to Wan's UMT5 file, and codec.weights to its VAE file",
    "image_encoder": "give the CLIP vision file as +regime.image_encoder.weights=FILE",
}


def _read(path: Path, heads: int | None = None) -> tuple[str, Part]:
    """Read a file, and return which component it holds and that component."""
    entries = unwrapped(read_entries(path))
    if (part := part_in(entries)) is None:
        raise UserError(
            f"{path} holds no Wan transformer, VAE, UMT5 or CLIP under Wan's or ComfyUI's names; give such a file, "
            "or for a model in diffusers' layout its folder"
        )
    with about(str(path)):
        try:
            return part, READERS[part](entries, heads)
        except KeyError as error:
            raise UserError(f"it lacks {error.args[0]}; give a whole model, or for shards their folder") from error


def _heads_in(folder: Path) -> int | None:
    try:
        return dict(json.loads((folder / "config.json").read_bytes())).get("num_heads")
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder / 'config.json'} cannot be read ({error}); restore it") from error


def _weight_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.suffix in WEIGHT_FILES and path.is_file())


def _write_tokenizer(file: Path, entries: Entries, folder: Path) -> None:
    from google.protobuf.message import DecodeError
    from transformers import T5Tokenizer
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    try:
        model.ParseFromString(entries[TOKENIZER].read().numpy().tobytes())
    except DecodeError as error:
        raise UserError(f"the tokenizer in {file} is damaged; download the file again") from error
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    normal_forms = model.normalizer_spec.precompiled_charsmap or None
    T5Tokenizer(vocab=pieces, extra_ids=0, _spm_precompiled_charsmap=normal_forms).save_pretrained(folder)


class SingleFiles:
    """Presents single files as a diffusers pipeline under `root`. An encoder's config is written on first use."""

    def __init__(self, source: Source) -> None:
        self.source, self.parts = source, dict[str, Part]()
        self.root = Path(tempfile.mkdtemp(prefix="lightning_video-"))
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        first, paths = source.paths[0], source.paths
        self.files = {part: file for part, name in _IN_WAN.items() for file in _weight_files(first, name)[:1]}
        if len(paths) == 1 and (first / EXPERT_FOLDERS[0]).is_dir():
            paths = tuple(first / name for name in EXPERT_FOLDERS)
        for path in (path for path in paths if not path.exists()):
            raise UserError(f"'{path}' does not exist; give the path of a model's file or folder")
        found = [_read(path, _heads_in(path) if path.is_dir() else source.heads) for path in paths]
        (kind, part), index = found[0], dict[str, Any]({"_class_name": "WanPipeline"})
        if len(found) == 2:
            if (kind, part.config) != ("transformer", found[1][1].config):
                raise UserError(f"{source.files} are not two transformers of one size; give both experts of a model")
            check_order(*paths)
        if kind == "transformer":
            index |= self._pipeline(model_of(source, part.config, len(found), is_whole="vae" in self.files))
            for name, (_, expert) in zip(EXPERTS, found, strict=False):
                self._add(name, expert)
        elif source.model or (source.heads and kind != "image_encoder"):
            raise UserError(f"{first} is a {_CALLED[kind]}, which needs no name; give only its path")
        else:
            self.files[kind] = first
            self._add(kind, part)
        write_json(self.root / "model_index.json", index)
        for name in self.files.keys() - {"text_encoder"}:
            with suppress(UserError):  # the error is raised again when the part is needed
                self.part(name)

    def _pipeline(self, model: Model) -> dict[str, Any]:
        scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": model.shift}
        write_json(
            self.root / "scheduler/scheduler_config.json", {"_class_name": "UniPCMultistepScheduler"} | scheduler
        )
        return {
            "_class_name": "WanImageToVideoPipeline" if model.channels == (36, 16) else "WanPipeline",
            "boundary_ratio": model.boundary,
            "expand_timesteps": model.channels == (48, 48),
        }

    def _add(self, name: str, part: Part) -> None:
        if name == "image_encoder":
            if part.config["num_attention_heads"] is None:
                raise UserError(
                    f"{self.files[name]} is not of the size of CLIP ViT-H, which Wan uses; give clip_vision_h, or "
                    "give this as <n>heads:PATH, where <n> is its number of attention heads"
                )
            size = dict.fromkeys(["height", "width"], part.config["image_size"])
            squeezed = {"image_processor_type": "CLIPImageProcessor", "size": size, "do_center_crop": False}
            write_json(self.root / "image_processor/preprocessor_config.json", squeezed)
        write_json(self.root / name / "config.json", part.config)
        self.parts[name] = part

    def part(self, name: str) -> Part:
        if name not in self.parts and name in self.files:
            kind, part = _read(self.files[name], self.source.heads)
            if kind == name:
                self._add(name, part)
        if name not in self.parts:
            held = " and a ".join(_CALLED[each] for each in _CALLED if each in self.parts.keys() | self.files.keys())
            advice = _ADVICE.get(name, "give other weights")
            raise UserError(f"{self.source.files} holds a {held}, but no {_CALLED.get(name, name)}; {advice}")
        return self.parts[name]

    def folder(self, name: str) -> Path:
        """Return the folder that holds a part's config, or the tokenizer."""
        self.part("text_encoder" if name == "tokenizer" else name)
        if name == "tokenizer" and not (self.root / name).is_dir():
            file = self.files["text_encoder"]
            if TOKENIZER in (entries := read_entries(file)):
                _write_tokenizer(file, entries, self.root / name)
            elif (file.parent / _WAN_TOKENIZER).is_dir():
                (self.root / name).symlink_to(file.parent / _WAN_TOKENIZER)
            else:
                raise UserError(
                    f"{file} has no tokenizer; put Wan's folder {_WAN_TOKENIZER} beside it, or give ComfyUI's "
                    "umt5_xxl file, which holds one"
                )
        return self.root / name

    def _siblings(self, name: str) -> Iterator[Path]:
        """Yield the files in ComfyUI's folder for this part that fit the transformer."""
        config, parents = self.parts["transformer"].config, self.source.paths[0].parents
        key, wanted = {
            "vae": ("z_dim", config["out_channels"]),
            "text_encoder": ("d_model", config["text_dim"]),
            "image_encoder": ("hidden_size", config["image_dim"]),
        }[name]
        models = [folder.parent for folder in parents if folder.name in _COMFYUI_TRANSFORMERS][:1]
        for file in (f for root in models for each in _IN_COMFYUI[name] for f in _weight_files(root / each, "**/*")):
            with suppress(UserError):  # those folders also hold the parts of other models
                kind, part = _read(file)
                # Qwen-Image's VAE has the tensors of Wan 2.1's, so there the file's name must agree too.
                if (kind, part.config.get(key, 16)) == (name, wanted) and (name != "vae" or "wan" in file.name.lower()):
                    yield file

    def source_of(self, name: str) -> str | None:
        """Return an encoder's default source: the one fitting ComfyUI file, or else this source."""
        if name == "image_encoder" and not (
            "transformer" in self.parts and self.parts["transformer"].config["image_dim"]
        ):
            return None
        lacks = name not in self.files and "transformer" in self.parts
        found = {file.resolve(): file for file in self._siblings(name)} if lacks else {}
        return str(*found.values()) if len(found) == 1 else str(self.source)


_opened: dict[tuple[Any, ...], SingleFiles] = {}


def _stamps(source: Source) -> Iterator[tuple[Path, int, int]]:
    for path in source.paths:
        for file in filter(Path.is_file, [path, *sorted(path.glob("*")), *sorted(path.glob("*_noise_model/*"))]):
            yield file, file.stat().st_size, file.stat().st_mtime_ns


def single_files(source: str) -> SingleFiles | None:
    """Open `source` as single files, or return None if it is of another kind. It is cached until files change."""
    if (found := parsed(source)) is None:
        return None
    if (key := (found, *_stamps(found))) not in _opened or not (_opened[key].root / "model_index.json").exists():
        _opened[key] = SingleFiles(found)
    return _opened[key]
