"""The task kinds, routes and batch types of the Perceiver regime."""

import math
from typing import Literal, NamedTuple, get_args

from torch import Tensor

Kind = Literal["classification", "retrieval", "caption", "vqa", "masked_lm", "text_classification"]
Temperature = Literal["img_cls", "video_cls", "text_mlm", "caption", "retrieve", "downstream"]
TEMPERATURES: tuple[str, ...] = get_args(Temperature)
TEXT_KINDS = ("masked_lm", "text_classification")
VOCABULARY = "vocabulary"  # the target set of captioning and masked language modelling
ANSWER = "{answer}"  # marks where in a template the answer is predicted

# Four bits for each route: visual input, text input, visual target, text target. Saved weights depend on this order.
ROUTES = {
    "image_classification": "1001",
    "video_classification": "1001",
    "image_retrieval": "1001",
    "video_retrieval": "1001",
    "image_caption": "1101",
    "video_caption": "1101",
    "image_vqa": "1101",
    "video_vqa": "1101",
    "masked_lm": "0101",
    "text_classification": "0101",
    VOCABULARY: "1101",
}


def attributes(route: str, *, visual: bool, target: bool = False, causal: bool = False) -> str:
    """The eight attribute bits by which a segment is routed to experts. Label words are routed as vocabulary."""
    task = ROUTES[VOCABULARY if target and route in TEXT_KINDS else route]
    return task + ("10" if visual else "01") + f"{target:d}{causal:d}"


class Examples(NamedTuple):
    """A batch of one task."""

    task: str
    sample_index: Tensor  # [B]: each example's index in its task's stream
    pixels: Tensor | None  # [B, views, C, T, H, W], normalised
    texts: list[tuple[str, ...]]  # each example's captions, lines, or the texts of its template
    scores: Tensor | None  # [B, targets]: soft labels over the task's target set
    running: tuple[str, ...] = ()  # in training: the task of each rank in this micro-batch
    share: float = 1.0  # in training: the share of the step's batches that are of this task


class TaskBatch(NamedTuple):
    parts: list[Examples]  # one for each micro-batch
    sample_index: Tensor  # in training, its length follows `data.batch_size`, whatever the tasks' own batch sizes
    valid: Tensor

    def sliced(self, index: slice) -> "TaskBatch":
        size = math.ceil(len(self.sample_index) / len(self.parts))
        return TaskBatch(
            self.parts[index.start // size : index.stop // size], self.sample_index[index], self.valid[index]
        )
