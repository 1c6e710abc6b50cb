"""Validation scores and preview clips, beside those of the run's start."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_video.media.video_out import to_frames

SHOWN = 4  # clips in a preview

Traits = dict[str, float]


class Scores:
    """Collects a validation's scores and clips by subject: "" for the network in training, or "teacher".

    The validation before the first step is kept: the network's own scores and clips as the subject "before".
    """

    def __init__(self) -> None:
        self.values: dict[str, float] = {}  # by logged name
        self.clips: dict[str, Tensor] = {}  # by subject: uint8 [N, T, H, W, 3]
        self.captions: Sequence[str] = ()
        self.teacher: dict[str, float] = {}  # the traits of a distillation's teacher, which are measured once
        self.at_start = False
        self.interrupted = False  # whether the latest validation was broken off

    def clear(self) -> None:
        self.values, self.clips, self.captions, self.teacher = {}, {}, (), {}

    def begin(self, at_start: bool, group: Any = None) -> None:
        """Begin a validation, whose metrics are joined over the process `group`, or by default over all ranks."""
        self.at_start, self.interrupted, self._group = at_start, False, group
        self._metrics: dict[str, Metric] = {}
        self._traits: dict[str, dict[str, Metric]] = {}
        self._batches = 0
        self._shown, self._earlier_captions = set[str](), list(self.captions)

    def batch(self, sample_index: Tensor, valid: Tensor) -> None:
        self.valid, self._in_preview = valid, valid & (sample_index < SHOWN)
        self._batches += 1

    @property
    def wants_clips(self) -> bool:
        """Whether this is the first batch, which the preview is taken from. The same on every rank."""
        return self._batches == 1

    @property
    def wants_teacher(self) -> bool:
        """Whether a distillation's teacher is to be scored in this validation."""
        return self.at_start or not self.teacher

    def _subject(self, subject: str) -> str:
        return subject or ("before" if self.at_start else "")

    def _key(self, name: str, subject: str = "") -> str:
        return f"val/{name}_{self._subject(subject)}".rstrip("_")

    def _made(self, kind: Callable[[], Metric]) -> Metric:
        metric = kind().to(self.valid.device)
        metric.process_group = self._group
        return metric

    def metric(self, name: str, kind: Callable[[], Metric], subject: str = "") -> Metric:
        key = self._key(name, subject)
        if key not in self._metrics:
            self._metrics[key] = self._made(kind)
        return self._metrics[key]

    def trait(self, name: str, kind: Callable[[], Metric], subject: str = "") -> Metric:
        """Return a metric that is logged only as the ratio of the student's value to the teacher's."""
        traits = self._traits.setdefault(subject, {})
        if name not in traits:
            traits[name] = self._made(kind)
        return traits[name]

    def add_comparison(self, compare: Callable[[Traits, Traits], Traits], subject: str = "") -> None:
        """Add the scores that `compare` derives from a subject's and the teacher's traits. Call it after `end`."""
        self.teacher = self._measured.get("teacher", self.teacher)
        if (traits := self._measured.get(subject)) is not None:
            self.values |= {self._key(name): value for name, value in compare(traits, self.teacher).items()}

    def mean(self, name: str, values: Tensor | float, subject: str = "") -> None:
        """Average a value of each sample over the validation set."""
        values = torch.as_tensor(values, device=self.valid.device).float().expand(len(self.valid))
        self.metric(name, lambda: MeanMetric(nan_strategy="disable"), subject).update(values[self.valid])

    def show(self, pixels: Tensor, captions: Sequence[str] = (), subject: str = "") -> None:
        """Keep the first few clips of the first batch."""
        if self.wants_clips:
            self.clips[self._subject(subject)] = to_frames(pixels[self._in_preview])
            self._shown.add(self._subject(subject))
            self.captions = list(captions[: int(self._in_preview.sum())])

    def _drop_other_clips(self) -> None:
        """Drop the clips of earlier validations, unless they show the same samples as this one's."""
        if shapes := {self.clips[subject].shape for subject in self._shown}:
            same = list(self.captions) == self._earlier_captions
            self.clips = {
                subject: clips
                for subject, clips in self.clips.items()
                if subject in self._shown or (same and clips.shape in shapes)
            }

    def _own(self) -> list[str]:
        return [key.removesuffix("_before") for key in self.values if key.endswith("_before")]

    def forget_start(self, validates: bool) -> None:
        """Drop the scores from before training, after the held-out samples change. The latest stay if `validates`."""
        if own := self._own():
            self.values = {key: self.values.get(key, self.values[f"{key}_before"]) for key in own}
        self.values, self.clips, self.teacher = self.values if validates else {}, {}, {}

    def interrupt(self) -> None:
        """Drop the latest scores when a validation is interrupted, so that they do not pass for its own."""
        for key in self._own():
            self.values.pop(key, None)
        self.clips.pop("", None)
        self.interrupted, self._metrics, self._traits = True, {}, {}

    def end(self) -> dict[str, float]:
        """Compute the metrics, and return every score so far, including those from before training."""
        self._drop_other_clips()
        self.values |= {key: float(metric.compute()) for key, metric in self._metrics.items()}
        self._measured = {key: {n: float(m.compute()) for n, m in own.items()} for key, own in self._traits.items()}
        for subject, traits in self._measured.items():
            if (key := self._key("follows_prompt", subject)) in self._metrics:
                traits["follows_prompt"] = self.values[key]
        self._metrics, self._traits = {}, {}
        return dict(self.values)

    def state(self) -> dict[str, Any]:
        own = {"values": self.values, "clips": self.clips, "captions": list(self.captions), "teacher": self.teacher}
        return own | {"interrupted": self.interrupted}

    def load(self, state: dict[str, Any]) -> None:
        self.values, self.clips, self.captions = dict(state["values"]), dict(state["clips"]), state["captions"]
        self.teacher, self.interrupted = dict(state.get("teacher", {})), state.get("interrupted", False)
