"""The Perceiver encoder's text tokenizer. EOT ends a text; SPE is the special token at which features are read."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from lightning_video.backbones.stored import root_of
from lightning_video.backbones.text_kinds import clean_caption
from lightning_video.core.errors import UserError
from lightning_video.methods.perceiver.batches import ANSWER

TOKENIZER = "tokenizer"  # its folder in an export
_BYTES = 256
_WORD = re.compile(r" ?(?:[^\W\d_]+|\S)")
_FILES = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.model",
    "config.json",
)


def builtin_size(words: Sequence[str]) -> int:
    """The size of the built-in vocabulary: the bytes, the words, EOT and SPE."""
    return _BYTES + len(words) + 2


def with_own_tokenizer(config: dict[str, Any], weights: str | None) -> dict[str, Any]:
    """Prefer an export's own copy of the tokenizer, so that it works where the original is missing."""
    if config["tokenizer"] is None or weights is None:
        return config
    copy = root_of(weights, [f"{TOKENIZER}/*"]) / TOKENIZER
    return config | {"tokenizer": str(copy)} if copy.is_dir() else config


def normalised(text: str) -> str:
    """What is left of a text after encoding and decoding."""
    return (" ".join(text.split()) if text.isascii() and "&" not in text else clean_caption(text)).lower()


def padded(rows: Sequence[Sequence[int]], device: torch.device, fill: int = 0) -> tuple[Tensor, Tensor]:
    """Return padded ids `[B, L]` and a validity mask. The mask is needed because 0 is a token too."""
    length, lengths = max(map(len, rows)), torch.tensor(list(map(len, rows)), device=device)
    ids = torch.tensor([[*row, *[fill] * (length - len(row))] for row in rows], device=device)
    return ids, torch.arange(length, device=device) < lengths[:, None]


class Vocabulary:
    """Lower-cased text with no start token. Every text ends in EOT, which survives truncation."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.source, self.size, self.spe = config["tokenizer"], config["vocabulary"], config["spe"]
        self.longest = config["text_positions"]
        self._pieces = [bytes([n]) for n in range(_BYTES)] + [f" {word}".encode() for word in config["words"]]
        self._ids = {f" {word}": _BYTES + n for n, word in enumerate(config["words"])}

    @cached_property
    def tokenizer(self) -> Any:
        folder = root_of(self.source, _FILES)
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"model.tokenizer: {folder} holds no tokenizer that transformers reads. {error}") from error
        if len(tokenizer) > self.spe:
            raise UserError(f"model.vocabulary={self.size} leaves no id for SPE; set it to {len(tokenizer) + 1}")
        if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
            raise UserError(f"model.tokenizer: {self.source} has no token that ends a text; give another")
        return tokenizer

    @cached_property
    def eot(self) -> int:
        if self.source is None:
            return len(self._pieces)
        return int(next(n for n in (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id) if n is not None))

    def words(self, text: str) -> list[list[int]]:
        """The ids of each word."""
        if not (text := normalised(text)):
            return []
        if self.source is None:
            found = _WORD.findall(f" {text}")
            return [[self._ids[word]] if word in self._ids else list(word.encode(errors="replace")) for word in found]
        encoded = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        runs = itertools.groupby(zip(encoded.word_ids(), encoded.input_ids, strict=True), lambda pair: pair[0])
        return [[piece for _, piece in run] for _, run in runs]

    def _flat(self, text: str) -> list[int]:
        return [piece for word in self.words(text) for piece in word]

    def encode(self, text: str, length: int | None = None) -> list[int]:
        return [*self._flat(text)[: (length or self.longest) - 1], self.eot]

    def lines(self, lines: Sequence[str], length: int) -> list[list[int]]:
        """Join lines, each ending in EOT, and return the ids of each word, up to `length` ids in all."""
        kept, room = [], length - 1
        for word in (word for line in lines for word in (*self.words(line), [self.eot])):
            if room <= 0:
                break
            kept.append(word[:room])
            room -= len(word)
        return kept if kept[-1:] == [[self.eot]] else [*kept, [self.eot]]

    def filled(self, template: str, texts: Sequence[str], length: int | None = None) -> list[int]:
        """Tokenize a filled template, with SPE for its answer. If it is too long, the longer side loses its end."""
        before, after = (self._flat(part.format(*texts)) for part in template.split(ANSWER))
        room = (length or self.longest) - 2
        before = before[: max(room - len(after), room // 2)]
        return [*before, self.spe, *after[: room - len(before)], self.eot]

    def decode(self, ids: Sequence[int]) -> str:
        ids = list(itertools.takewhile(lambda n: n != self.eot, ids))
        if self.source is not None:
            return normalised(
                self.tokenizer.decode([n for n in ids if n < len(self.tokenizer)], skip_special_tokens=True)
            )
        text = b"".join(self._pieces[n] for n in ids if n < len(self._pieces)).decode(errors="ignore")
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())
