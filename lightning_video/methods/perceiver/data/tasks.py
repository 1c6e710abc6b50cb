"""A named task: its kind, its source and its loss."""

import string
from typing import Annotated

from pydantic import Field

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, option
from lightning_video.methods.perceiver.batches import ANSWER, TEXT_KINDS, Kind, Temperature
from lightning_video.methods.perceiver.data.files import TaskFiles
from lightning_video.methods.perceiver.data.items import Item, Items, fraction_of
from lightning_video.methods.perceiver.data.scenes import TaskScenes
from lightning_video.methods.perceiver.joint import Masking, Mixup
from lightning_video.methods.perceiver.views import Frames

_TEMPERATURES = {"retrieval": "retrieve", "caption": "caption", "masked_lm": "text_mlm"}
_SMOOTHED = ("classification", "retrieval", "text_classification")
_VISUAL = ("classification", "retrieval", "caption", "vqa")
_ONLY_FOR = {
    "video": _VISUAL,
    "mixup": ("classification",),
    "three_crops": ("classification",),
    "masking": ("masked_lm",),
    "template": ("text_classification",),
    "binary": ("vqa",),
    "teacher_forced": ("caption",),
    "shard_targets": ("classification", "caption", "vqa", *TEXT_KINDS),
    "length": ("retrieval", "caption", "vqa", *TEXT_KINDS),
}


@option
class Task:
    """One task of a mix. Its name is the prefix of its logged scores."""

    kind: Kind  # what is predicted from what
    scenes: TaskScenes | None = None  # synthetic examples; give this or `files`
    files: TaskFiles | None = None  # examples that are listed in annotation files
    video: Frames | None = None  # how frames are taken from clips; without it, the task is on pictures or on text
    sampling_weight: NonNegative = 1.0  # its relative share of the batches; with 0 it is only validated
    loss_weight: Positive = 1.0  # multiplies its loss
    batch_size: Count | None = None  # on each rank; by default the data's
    validation_batch_size: Count | None = None  # the batch size in validation; by default the data's
    temperature: Temperature | None = None  # the learned temperature that it uses; by default that of its kind
    smoothing: Probability | None = None  # label smoothing; by default 0.1 for classification and retrieval, else 0
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of the training examples that is used
    length: Annotated[int, Field(ge=3)] | None = None  # the most tokens of a text; by default 128, or the model's most
    shard_targets: bool = False  # each rank encodes only a part of the classes, answers or vocabulary
    mixup: Mixup | None = None  # Mixup and CutMix, for classification
    three_crops: bool = False  # for classification: evaluate three squares along the long side, not the centre alone
    masking: Masking | None = None  # for masked_lm; by default the published shares
    template: str | None = None  # for text_classification, such as "{0} it is {answer}"; {0}, {1} are the texts
    binary: bool = False  # for vqa: binary cross-entropy on all scores, not cross-entropy on one drawn answer
    teacher_forced: bool = False  # for caption: validate next-token accuracy instead of decoding

    def __post_init__(self) -> None:
        if self.scenes is not None and self.files is not None:
            raise UserError("scenes and files exclude each other; set one to null")
        for name, kinds in _ONLY_FOR.items():
            if getattr(self, name) and self.kind not in kinds:
                raise UserError(f"{name} has no effect on kind={self.kind}; remove it")
        if self.video and self.video.clips * self.video.views > 1 and self.kind == "caption":
            raise UserError("video: a caption is decoded from one view; set clips=1 and views=1")
        if self.binary and self.smoothing:
            raise UserError("smoothing has no effect with binary=true; remove it")
        if self.kind == "text_classification" and (self.template or "").count(ANSWER) != 1:
            raise UserError(f"template must hold {ANSWER} once, as in '{{0}} it is {ANSWER}'")

    @property
    def route(self) -> str:
        return self.kind if self.kind in TEXT_KINDS else f"{'video' if self.video else 'image'}_{self.kind}"

    @property
    def scale_name(self) -> str:
        usual = {"classification": "video_cls" if self.video else "img_cls", **_TEMPERATURES}
        return self.temperature or usual.get(self.kind, "downstream")

    @property
    def label_smoothing(self) -> float:
        return 0.1 * (self.kind in _SMOOTHED) if self.smoothing is None else self.smoothing

    def _check_template(self, texts: int) -> None:
        try:
            fields = {name for _, name, _, _ in string.Formatter().parse(self.template or "") if name is not None}
        except ValueError as error:
            raise UserError(f"template cannot be read ({error}); correct its braces") from error
        if fields != (wanted := {"answer", *map(str, range(texts))}):
            raise UserError(f"template must name exactly {', '.join(f'{{{name}}}' for name in sorted(wanted))}")

    def prepared(self, items: Items) -> Items:
        """Make each training caption an example of its own, apply `fraction`, and check the result."""
        training = items.training
        if self.kind in ("retrieval", "caption") and self.scenes is None:
            training = [Item(item.visual, (text,)) for item in training for text in item.texts]
        if self.fraction < 1:
            training = fraction_of(training, self.fraction, by_class=self.kind.endswith("classification"))
        if self.sampling_weight and not training:
            raise UserError("there is no training example; give more, raise fraction, or set sampling_weight=0")
        if self.template is not None and (training or items.validation):
            self._check_template(len((training or items.validation)[0].texts))
        return items._replace(training=training)

    def items(self) -> Items:
        if (source := self.scenes or self.files) is None:
            raise UserError("it has no examples; give it scenes or files")
        return self.prepared(source.items(self.kind, self.video is not None))
