"""The sizes of the Uni-Perceiver encoder, and the prompts that can be added to a trained one."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.stored import canonical
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, Whole, option
from lightning_video.methods.perceiver.routing import Experts
from lightning_video.methods.perceiver.vocabulary import own_size

PART = "perceiver"
Rate = Annotated[float, Field(ge=0, lt=1)]


@option
class PromptTuning:
    """Small additions that train, with the LayerNorms, while the rest of the encoder is frozen."""

    deep: Whole = 10  # further keys and values in every block
    deep_target: Whole | None = None  # the same for targets; by default they share those of the inputs
    input: Whole = 0  # vectors after an input's leading SPE
    target: Whole = 0  # vectors after a target's leading SPE
    label: Whole = 0  # vectors of each class, in place of `target`
    spe_bias: bool = False  # a vector that is added to every SPE
    fc: Literal["added", "alone"] | None = None  # a linear classifier, beside the similarity or in its place
    classes: Count | None = None  # how many there are, for `label` and `fc`

    def __post_init__(self) -> None:
        if (self.classes is None) == bool(self.label or self.fc):
            raise UserError("classes goes with label or fc, and they with it; set both, or neither")


@option
class Perceiver:
    """One transformer for text, pictures and video. The defaults are the published base size."""

    layers: Count = 12  # blocks
    width: Count = 768  # of a token
    heads: Count = 12  # of attention
    mlp: Count | None = None  # the MLP's width; by default four times `width`
    activation: Literal["gelu", "relu", "silu"] = "gelu"  # in the MLP
    qkv_bias: bool = True  # whether queries, keys and values have one
    layer_scale: Positive | None = 1e-3  # the first value of the learned factors on each branch
    size: Count = 160  # the side of a frame, in pixels
    patch: Count = 16  # the side of a patch
    frames: Count = 8  # rows of the temporal table: the most frames that are seen at once
    temporal_std: Positive = (
        0.02  # of that table's first values; with larger ones, the order of frames is learnt sooner
    )
    window: Annotated[int, Field(ge=2)] | None = None  # `similarity` and its kin read a longer clip in parts this long
    position_scale: Positive = 1.0  # multiplies rows and columns in the spatial table
    position_grid: Count | None = None  # build the spatial table for so many patches a side, and resize it
    text_positions: Annotated[int, Field(ge=3)] = 512  # the most tokens of a text
    tokenizer: Location | None = None  # a folder or Hub id of a transformers tokenizer; by default bytes and `words`
    vocabulary: Count | None = None  # with `tokenizer`: the number of ids, of which the last is SPE
    words: tuple[str, ...] = ()  # without `tokenizer`: words that are one token each
    shared_norm: bool = True  # patches pass through the same first LayerNorm as words
    projection: bool = True  # a linear layer after the last LayerNorm
    temperature: Positive = 0.07  # the first value of every temperature
    learn_temperature: bool = True  # or keep it fixed
    experts: Experts | None = None  # a mixture of experts

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 4:
            raise UserError(f"width={self.width} must be a multiple of 4 and of heads={self.heads}")
        if self.size % self.patch:
            raise UserError(f"size={self.size} must be a multiple of patch={self.patch}")
        if (self.tokenizer is None) != (self.vocabulary is None):
            raise UserError("tokenizer and vocabulary go together; set vocabulary to the tokenizer's size plus 1")
        if self.tokenizer is not None and self.words:
            raise UserError("words has no effect with a tokenizer; set words=[]")
        if bad := [word for word in self.words if not (word.isalpha() and word == word.lower())]:
            raise UserError(f"words has '{bad[0]}'; give single words in lower case")
        if self.experts is not None and not self.experts.blocks(self.layers):
            raise UserError(f"experts: start, end and location admit none of the {self.layers} blocks; widen them")

    def config(self) -> dict[str, Any]:
        vocabulary = self.vocabulary or own_size(self.words)
        derived = {"mlp": self.mlp or 4 * self.width, "vocabulary": vocabulary, "spe": vocabulary - 1}
        derived_too = {"tokenizer": self.tokenizer and canonical(self.tokenizer), "_class_name": "PerceiverModel"}
        return Stock(dataclasses.asdict(self) | derived | derived_too, PART).config()

    def build(self) -> nn.Module:
        return Stock(self.config(), PART).build()
