"""The frozen text encoder with its tokenizer."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import logging as transformers_logging

from lightning_video.backbones.architecture import check_names
from lightning_video.backbones.stored import files_of, open_weights, root_of
from lightning_video.backbones.text_kinds import TextKind, text_kind_of
from lightning_video.backbones.wan.single_file import single_files
from lightning_video.core.devices import HOST, device_named
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Location, option

_TIED = "encoder.embed_tokens.weight"  # tied to shared.weight


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"text.weights: {folder} is incomplete or damaged; download it again. {error}") from error


@option
class TextEncoder:
    """A folder or Hub id with `text_encoder` and `tokenizer` in it, or a single UMT5 file, and how it is used."""

    weights: Location = "starter:text"
    # Tokens kept. The transformer has no text mask, so a model must be sampled at the length that it trained at.
    length: Annotated[int, Field(ge=2)] = 16
    negative: str = ""  # the prompt that guidance steers away from
    prefix: str = ""  # put before every caption and prompt, such as an identifier token and a space
    dropped: str | None = None  # what caption dropout puts in a caption's place; the negative prompt if absent
    dtype: Literal["float32", "bfloat16"] | None = None  # by default bfloat16 on a GPU, and as stored on a CPU
    device: str | None = None  # such as cpu or cuda:1; by default that of the transformer


class FrozenText:
    """Runs a `TextEncoder`, loading its weights on first use."""

    def __init__(self, text: TextEncoder) -> None:
        self.source, self.length, self.negative = text.weights, text.length, text.negative
        self.prefix, self.dropped = text.prefix, text.negative if text.dropped is None else text.dropped
        self.option, self.device = text, HOST  # the regime sets `device`; `option.device` overrides it

    @property
    def place(self) -> torch.device:
        with about("text.device"):
            return self.device if self.option.device is None else device_named(self.option.device)

    def dtype(self, on_gpu: bool) -> torch.dtype | None:
        """Return the dtype to load the model in, or None to keep the stored one."""
        return getattr(torch, self.option.dtype) if self.option.dtype else torch.bfloat16 if on_gpu else None

    @property
    def is_rounded(self) -> bool:
        return self.dtype(self.place.type != "cpu") == torch.bfloat16

    @cached_property
    def kind(self) -> TextKind:
        return text_kind_of(self.source)

    @cached_property
    def width(self) -> int:
        return self.kind.width

    def folder(self, part: str) -> Path:
        if files := single_files(self.source):
            return files.folder(part)
        folder = root_of(self.source, [f"{part}/*"] if part == "tokenizer" else files_of(self.source, part)) / part
        if not folder.is_dir():
            raise UserError(f"'{self.source}' has no {part} folder; give the model's whole pipeline, or starter:text")
        return folder

    @cached_property
    def tokenizer(self) -> Any:
        with _reporting_damage(folder := self.folder("tokenizer")):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _from_single_file(self) -> Any:
        """Load the model, casting each tensor as it is read so that no full-precision copy is ever in memory."""
        stored = open_weights(self.source, "text_encoder")
        model = self.kind.on_meta()
        with about(f"text.weights: {self.source}"):
            check_names(model, {**stored.tensors, _TIED: None})
        dtype = self.dtype(self.place.type != "cpu") or model.config.dtype
        state = {name: torch.nn.Parameter(read().to(dtype), False) for name, read in stored.tensors.items()}
        model.load_state_dict(state | {_TIED: state["shared.weight"]}, assign=True)
        return model.requires_grad_(False)

    @cached_property
    def model(self) -> Any:
        if single_files(self.source):
            return self._from_single_file()
        folder, dtype = self.folder("text_encoder"), self.dtype(self.place.type != "cpu") or "auto"
        shows_bars = transformers_logging.is_progress_bar_enabled()
        transformers_logging.disable_progress_bar()
        with _reporting_damage(folder):
            model, report = self.kind.network_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        if shows_bars:
            transformers_logging.enable_progress_bar()
        if report["missing_keys"]:
            raise UserError(f"{folder} lacks {sorted(report['missing_keys'])[0]}; give a complete text encoder")
        return self.kind.completed(model).requires_grad_(False).eval()

    @cached_property
    def fingerprint(self) -> str:
        weights = "".join(open_weights(self.source, part).fingerprint() for part in self.kind.parts)
        return hashlib.sha256(repr((weights, sorted(self.tokenizer.get_vocab().items()))).encode()).hexdigest()[:16]

    @torch.no_grad()
    def encode(self, caption: str) -> tuple[Tensor, int]:
        """Return the embeddings of the truncated caption, and the token count of the whole caption."""
        caption = self.kind.cleaned(caption)
        kept = self.tokenizer(caption, truncation=True, max_length=self.length, return_tensors="pt").input_ids
        with torch.autocast((device := self.place).type, enabled=False):
            rows = self.kind.rows(self.model.to(device), kept.to(device), self.length)
        return rows.float().cpu(), len(self.tokenizer(caption, verbose=False).input_ids)

    def unload(self) -> None:
        """Free the model's memory. It loads again for the next caption."""
        if (model := vars(self).pop("model", None)) is not None:
            model.to("meta")  # frees the weights even if something still refers to the model
