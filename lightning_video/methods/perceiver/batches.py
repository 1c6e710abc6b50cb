"""What the tasks of the understanding regime share: their kinds, and their batches."""

from typing import Literal, NamedTuple, get_args

from torch import Tensor

Kind = Literal["classification", "retrieval", "caption", "vqa", "masked_lm", "text_classification"]
Temperature = Literal["img_cls", "video_cls", "text_mlm", "caption", "retrieve", "downstream"]
TEMPERATURES: tuple[str, ...] = get_args(Temperature)
TEXT_KINDS = ("masked_lm", "text_classification")
VOCABULARY = "vocabulary"  # the target set of captions and masked words
ANSWER = "{answer}"  # marks the place in a template that is read

# By route: whether its input is visual, whether it has text, and the same of its targets. Weights depend on the order.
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
    """The eight bits by which a segment chooses its experts. Label words count as vocabulary."""
    task = ROUTES[VOCABULARY if target and route in TEXT_KINDS else route]
    return task + ("10" if visual else "01") + f"{target:d}{causal:d}"


class Examples(NamedTuple):
    """A batch of one task."""

    task: str
    sample_index: Tensor  # [B]: each example's place in the task's own stream
    pixels: Tensor | None  # [B, views, C, T, H, W], normalised
    texts: list[tuple[str, ...]]  # each example's captions, lines, or the texts of its template
    scores: Tensor | None  # [B, targets]: how right each member of the task's target set is
    running: tuple[str, ...] = ()  # in training: the task of every rank, at this point of the step
    share: float = 1.0  # in training: of the step's batches, those that are of this task


class TaskBatch(NamedTuple):
    parts: list[Examples]  # one for each batch that is accumulated
    sample_index: Tensor  # in training, as many as `data.batch_size` gives, whatever the sizes of the tasks
    valid: Tensor

    def sliced(self, index: slice) -> "TaskBatch":
        size = len(self.sample_index) // len(self.parts)
        return TaskBatch(
            self.parts[index.start // size : index.stop // size], self.sample_index[index], self.valid[index]
        )
