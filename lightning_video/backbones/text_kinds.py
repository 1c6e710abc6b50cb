"""`TextKind`: how one type of text encoder is built and turns tokens into the rows that a transformer reads."""

import html
import pkgutil
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import ftfy
import torch
from torch import Tensor
from transformers import UMT5Config, UMT5EncoderModel

from lightning_video.backbones.stored import read_config
from lightning_video.core.errors import UserError

# By the `model_type` in its config. A backbone with another text encoder adds its line here.
TEXT_KINDS = {
    **dict.fromkeys(["gemma3", "gemma4", "gemma4_unified"], "lightning_video.backbones.ltx2.text.Gemma"),
    "umt5": "lightning_video.backbones.text_kinds.Umt5",
}


def clean_caption(caption: str) -> str:
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())


class TextKind(ABC):
    parts: ClassVar[tuple[str, ...]] = ("text_encoder",)  # the pipeline's folders that hold its weights

    def __init__(self, source: str, config: dict[str, Any]) -> None:
        self.source, self.config = source, config

    @property
    @abstractmethod
    def network_class(self) -> Any:
        """The class in transformers that loads `text_encoder`."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The width of a token's embedding."""

    @property
    def length_unit(self) -> int:
        """What `text.length` must be a multiple of."""
        return 1

    @abstractmethod
    def on_meta(self) -> Any:
        """Build the model that `completed` returns, with its parameters on the meta device."""

    def completed(self, network: Any) -> Any:
        """Turn the loaded `text_encoder` into the model that `rows` takes."""
        return network

    def cleaned(self, caption: str) -> str:
        """Clean a caption as the stock pipeline does before it tokenizes."""
        return caption.strip()

    @abstractmethod
    def rows(self, model: Any, tokens: Tensor, length: int) -> Tensor:
        """Embed unpadded tokens `[1, N]` as at most `length` rows. Any that are missing count as zero."""


class Umt5(TextKind):
    network_class = UMT5EncoderModel

    @property
    def width(self) -> int:
        return int(self.config["d_model"])

    def on_meta(self) -> Any:
        with torch.device("meta"):
            return UMT5EncoderModel(UMT5Config.from_dict(dict(self.config))).eval()

    def cleaned(self, caption: str) -> str:
        return clean_caption(caption)

    def rows(self, model: Any, tokens: Tensor, length: int) -> Tensor:
        return torch.as_tensor(model(tokens).last_hidden_state[0])


def text_kind_of(source: str) -> TextKind:
    config = read_config(source, "text_encoder")
    if (path := TEXT_KINDS.get(config.get("model_type", ""))) is None:
        raise UserError(
            f"'{source}' holds no text encoder of the type {' or '.join(TEXT_KINDS)}; "
            "give the pipeline that the model belongs to, or starter:text"
        )
    kind: TextKind = pkgutil.resolve_name(path)(source, config)
    return kind
