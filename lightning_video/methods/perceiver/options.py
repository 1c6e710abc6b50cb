"""The sizes of the Uni-Perceiver encoder, and the prompts that can be added to a trained one."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.backbones.stored import canonical
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, Whole, option
from lightning_video.methods.perceiver.routing import Experts
from lightning_video.methods.perceiver.vocabulary import builtin_size

PART = "perceiver"
Rate = Annotated[float, Field(ge=0, lt=1)]


@option
class PromptTuning:
    """Prompt tuning: only these prompts and the LayerNorms train, while the rest of the encoder is frozen."""

    deep: Whole = 10  # learned keys and values that are added in every block
    deep_target: Whole | None = None  # separate deep prompts for targets; by default they share the inputs'
    input: Whole = 0  # learned vectors after an input's leading SPE token
    target: Whole = 0  # learned vectors after a target's leading SPE token
    label: Whole = 0  # learned vectors for each class, in place of `target`
    spe_bias: bool = False  # a vector that is added to every SPE
    fc: Literal["added", "alone"] | None = None  # a linear classifier, beside the similarity or in its place
    classes: Count | None = None  # the number of classes, for `label` and `fc`

    def __post_init__(self) -> None:
        if (self.classes is None) == bool(self.label or self.fc):
            raise UserError("classes goes with label or fc, and they with it; set both, or neither")


@option
class Perceiver(NetworkSize):
    """One transformer for text, pictures and video. The defaults are the published base size."""

    layers: Count = 12  # the number of transformer blocks
    width: Count = 768  # the hidden size
    heads: Count = 12  # the number of attention heads
    mlp: Count | None = None  # the MLP's width; by default four times `width`
    activation: Literal["gelu", "relu", "silu"] = "gelu"  # the MLP's activation
    qkv_bias: bool = True  # whether the query, key and value projections have a bias
    layer_scale: Positive | None = 1e-3  # the initial value of LayerScale; None turns it off
    size: Count = 160  # the height and width of a frame, in pixels
    patch: Count = 16  # the height and width of a patch, in pixels
    frames: Count = 8  # the length of the temporal position table: the most frames that are seen at once
    temporal_std: Positive = 0.02  # the temporal table's initial deviation; a larger one learns frame order sooner
    window: Annotated[int, Field(ge=2)] | None = None  # inference cuts a longer clip into windows of this length
    position_scale: Positive = 1.0  # multiplies the row and column indices of the spatial position table
    position_grid: Count | None = None  # build the spatial table for this many patches a side, then resize it
    text_positions: Annotated[int, Field(ge=3)] = 512  # the most tokens of a text
    tokenizer: Location | None = None  # a folder or Hub id of a transformers tokenizer; by default bytes and `words`
    vocabulary: Count | None = None  # with `tokenizer`: the number of ids, of which the last is SPE
    words: tuple[str, ...] = ()  # without `tokenizer`: words that are one token each
    shared_norm: bool = True  # patches pass through the same first LayerNorm as words
    projection: bool = True  # a linear layer after the last LayerNorm
    temperature: Positive = 0.07  # the initial value of every softmax temperature
    learn_temperature: bool = True  # whether the temperatures train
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
        vocabulary = self.vocabulary or builtin_size(self.words)
        derived = {"mlp": self.mlp or 4 * self.width, "vocabulary": vocabulary, "spe": vocabulary - 1}
        derived_too = {"tokenizer": self.tokenizer and canonical(self.tokenizer), "_class_name": "PerceiverModel"}
        return Stock(dataclasses.asdict(self) | derived | derived_too, PART).config()
