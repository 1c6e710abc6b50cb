"""The frozen tokenizers of a token transformer: a VQ model for frames, and any transformers tokenizer for text."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.codec import VQ, stride_of
from lightning_video.backbones.provenance import check_encoders
from lightning_video.backbones.stored import open_weights, read_config, record_of, root_of
from lightning_video.backbones.text_kinds import clean_caption
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.hub import is_hub_id
from lightning_video.core.option import Location, Whole, option
from lightning_video.methods.tokens.layout import Specials
from lightning_video.methods.tokens.sampling import kmeans

PIXELS_AT_ONCE = 2**17  # frames are batched up to this many pixels
_TEXT_FILES = ["tokenizer/*", "tokenizer*", "special_tokens_map.json", "vocab*", "merges.txt", "*.model", "config.json"]


class FrameTokenizer:
    """Encodes and decodes frames with a `VQModel`, in fp32. Its weights load on first use."""

    channels = 1

    def __init__(self, source: str) -> None:
        self.source, self.device = source, torch.device("cpu")
        self._clusters: dict[int, Tensor] = {}

    @cached_property
    def config(self) -> dict[str, Any]:
        with about("codec.weights"):
            if (config := read_config(self.source, "vae")).get("_class_name") != VQ:
                raise UserError(
                    f"'{self.source}' holds no {VQ}; give a run of tokens_tokenizer, or starter:tokens_tokenizer"
                )
        return Stock(config, "vae").config()

    @property
    def stride(self) -> int:
        return stride_of(self.config)

    @property
    def codes(self) -> int:
        return int(self.config["num_vq_embeddings"])

    @cached_property
    def fingerprint(self) -> str:
        with about("codec.weights"):
            return open_weights(self.source, "vae").fingerprint()

    @cached_property
    def vae(self) -> Any:
        with about("codec.weights"):
            return Stock(self.config, "vae").filled(open_weights(self.source, "vae").tensors)

    def clusters(self, count: int) -> Tensor:
        if count not in self._clusters:
            self._clusters[count] = kmeans(self.vae.quantize.embedding.weight, count)
        return self._clusters[count].to(self.device)

    @torch.no_grad()
    def encode(self, pixels: Tensor, draws: Draws | None = None) -> Tensor:
        """Encode `[B, 3, T, H, W]` to int32 codes `[B, 1, T, rows, columns]`."""
        vae, (batch, _, length, height, width) = self.vae.to(self.device), pixels.shape
        parts = pixels.transpose(1, 2).flatten(0, 1).split(max(PIXELS_AT_ONCE // (height * width), 1))
        with torch.autocast(self.device.type, enabled=False):
            ids = torch.cat([vae.quantize(vae.encode(part.to(self.device)).latents)[2][2] for part in parts])
        return ids.int().view(batch, 1, length, height // self.stride, width // self.stride)

    @torch.no_grad()
    def decode(self, codes: Tensor, grid: tuple[int, int]) -> Tensor:
        """Decode codes `[B, T, rows * columns]` to `[B, 3, T, H, W]`."""
        vae, frames = self.vae.to(self.device), []
        with torch.autocast(self.device.type, enabled=False):
            for part in codes.flatten(0, 1).split(max(PIXELS_AT_ONCE // (codes.shape[2] * self.stride**2), 1)):
                vectors = vae.quantize.get_codebook_entry(part.flatten().to(self.device), (len(part), *grid, -1))
                frames.append(vae.decode(vectors).sample)
        return torch.cat(frames).clamp(-1, 1).unflatten(0, codes.shape[:2]).transpose(1, 2)


@option
class TokenText:
    """How a token transformer's text is tokenized. Token ids are the tokenizer's, offset by the number of codes."""

    weights: Location = "starter:text"  # a folder or Hub id with a transformers tokenizer, or with one in `tokenizer`
    unit: str = "s"  # follows the duration in seconds
    generic: str = "video"  # the caption that guidance steers away from, and that replaces a dropped one
    specials: tuple[Whole, Whole, Whole] | None = None  # the ids of PAD, SEP and BOI; by default after the words

    def __post_init__(self) -> None:
        if not self.generic.strip():
            raise UserError("generic is empty; give a word that fits any clip")
        if self.specials is not None and len(set(self.specials)) < 3:
            raise UserError(f"specials={list(self.specials)} must be three different ids")


class TextTokenizer:
    """Encodes and decodes text as a `TokenText` describes."""

    def __init__(self, text: TokenText, frames: FrameTokenizer) -> None:
        self.text, self.frames = text, frames

    @cached_property
    def tokenizer(self) -> Any:
        with about("text.weights"):
            root = root_of(self.text.weights, _TEXT_FILES)
            try:
                folder = root / "tokenizer" if (root / "tokenizer").is_dir() else root
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise UserError(
                    f"{root} holds no whole tokenizer; give one of transformers', or starter:text"
                ) from error

    @cached_property
    def ids(self) -> Specials:
        end = self.frames.codes + len(self.tokenizer)
        if min(ids := Specials(*(self.text.specials or range(end, end + 3)))) < self.frames.codes:
            raise UserError(f"text.specials={list(ids)} must not be codes; use ids from {self.frames.codes} on")
        return ids

    @property
    def vocabulary(self) -> int:
        return max(self.frames.codes + len(self.tokenizer), max(self.ids) + 1)

    @cached_property
    def fingerprint(self) -> str:
        facts = sorted(self.tokenizer.get_vocab().items()), self.text.specials and tuple(self.ids), self.text.unit
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def fingerprints(self) -> dict[str, str]:
        return {"codec": self.frames.fingerprint, "text": self.fingerprint}

    def encode(self, words: str, follows: bool = False) -> list[int]:
        """Tokenize `words`. With `follows`, a leading space is kept, since the text is appended to another."""
        words = " " * (follows and words.startswith(" ")) + clean_caption(words)
        tokens = self.tokenizer(words, add_special_tokens=False, verbose=False).input_ids
        return [shifted for token in tokens if (shifted := self.frames.codes + token) not in self.ids]

    def decode(self, ids: Sequence[int]) -> str:
        tokens = [token - self.frames.codes for token in ids]
        return str(self.tokenizer.decode([token for token in tokens if token < len(self.tokenizer)]))

    def duration(self, seconds: float) -> list[int]:
        """The ids that precede a caption: the duration and SEP."""
        return [*self.encode(duration_text(seconds, self.text.unit)), self.ids.sep]


def check_tokenizers(role: str, source: str | None, words: TextTokenizer) -> None:
    """Refuse tokenizers that differ from those that the run or the export at `source` was trained with."""
    if source is None or is_hub_id(source):
        return
    if record_of(source) is not None:
        check_encoders(role, source, words.fingerprints())
        return
    if (root := root_of(source)).name in ("token_transformer", "interpolator") and (root.parent / "vae").is_dir():
        source = str(root := root.parent)
    if (root / "vae").is_dir():
        saved = TextTokenizer(dataclasses.replace(words.text, weights=source), FrameTokenizer(source)).fingerprints()
        for part, fingerprint in words.fingerprints().items():
            if saved[part] != fingerprint:
                raise UserError(f"{part}.weights: the {role} was trained with another {part}; set it to {source}")


def duration_text(seconds: float, unit: str) -> str:
    return f"{float(seconds)}{unit}"
