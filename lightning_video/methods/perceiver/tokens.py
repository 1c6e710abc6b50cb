"""Turning each task's examples and target set into the encoder's inputs."""

import functools
import logging
import random
from collections.abc import Sequence

from torch import Tensor

from lightning_video.core.draws import Draws, seed_of
from lightning_video.core.errors import UserError
from lightning_video.methods.perceiver.batches import Examples
from lightning_video.methods.perceiver.data.mix import TaskData
from lightning_video.methods.perceiver.data.tasks import Task
from lightning_video.methods.perceiver.joint import UNLABELLED, Masking
from lightning_video.methods.perceiver.packing import Tokens
from lightning_video.methods.perceiver.reader import QUESTION, Reader
from lightning_video.methods.perceiver.vocabulary import padded

DEFAULT_LENGTH = 128
WORDS = " vocabulary"  # the key of the vocabulary's target set; the space keeps it apart from task names

log = logging.getLogger(__name__)


class TaskTokens:
    """Builds the encoder's inputs for each task. The constructor refuses tasks that do not fit the encoder."""

    def __init__(self, reader: Reader, data: TaskData) -> None:
        self.reader, self.tasks, self.trained = reader, data.tasks, list(data.trained.values())
        self.sets, self._name_ids = data.targets(), functools.cache(reader.vocabulary.encode)
        self.data, self._warned = data, set[tuple[str, str]]()
        config = reader.config
        for name, task in self.tasks.items():
            if task.video is not None and task.video.count > config["frames"]:
                raise UserError(
                    f"data: task {name} takes {task.video.count} frames, but the encoder has {config['frames']}; "
                    f"take fewer, or set regime.encoder.frames={task.video.count}"
                )
            if (task.length or 0) > config["text_positions"]:
                raise UserError(f"data.tasks.{name}.length must be at most the encoder's {config['text_positions']}")
        if (classes := (config["prompts"] or {}).get("classes")) is not None:
            if len(self.tasks) > 1 or not self.sets:
                raise UserError("label and fc prompts serve one task with classes or answers; give the data only that")
            if classes != (count := len(next(iter(self.sets.values())))):
                raise UserError(f"regime.encoder.prompts.classes={classes}, but the task has {count}; set that number")

    def __getitem__(self, name: str) -> Task:
        return self.tasks[name]

    def warn_once(self, message: str, name: str, *values: object) -> None:
        if (message, name) not in self._warned:
            self._warned.add((message, name))
            log.warning(message, name, *values)

    def set_of(self, name: str) -> str | None:
        """The key of a task's shared target set. Retrieval has none."""
        return name if name in self.sets else None if self[name].kind == "retrieval" else WORDS

    def count(self, key: str) -> int:
        return self.reader.vocabulary.size if key == WORDS else len(self.sets[key])

    def members(self, key: str, span: range, draws: Draws | None = None) -> Tokens:
        """A slice of a target set, padded beyond its end. Training samples a synonym; evaluation takes the first."""
        if key == WORDS:
            return self.reader.words(span, draws=draws)
        names = [draws.shared.choice(synonyms) if draws else synonyms[0] for synonyms in self.sets[key]]
        rows = [self._name_ids(names[min(number, len(names) - 1)]) for number in span]
        return self.reader.text(self[key].route, rows, target=True, classes=True, first=span.start, draws=draws)

    def _length(self, name: str) -> int:
        return self[name].length or min(DEFAULT_LENGTH, self.reader.vocabulary.longest)

    def _encoded(self, name: str, texts: Sequence[str]) -> list[list[int]]:
        length = self._length(name)
        rows = [self.reader.vocabulary.encode(text, length + 1) for text in texts]
        if cut := [text for text, row in zip(texts, rows, strict=True) if len(row) > length]:
            self.warn_once("Task %s cuts captions to %d tokens, such as: %s", name, length, cut[0])
        return [[*row[:-1][: length - 1], row[-1]] for row in rows]

    def captions(self, name: str, texts: Sequence[str]) -> Tokens:
        """Captions as the targets of retrieval."""
        return self.reader.text(self[name].route, self._encoded(name, texts), target=True)

    def _masked(self, examples: Examples, draws: Draws) -> tuple[Tokens, Tensor]:
        masking, words, rows = self[examples.task].masking or Masking(), self.reader.vocabulary, []
        for lines, index in zip(examples.texts, draws.samples, strict=True):
            rng = random.Random(seed_of(*draws.key, "masking", index))
            joined = words.lines(lines, self._length(examples.task))
            rows.append(masking(joined, rng, eot=words.eot, spe=words.spe, vocabulary=words.size))
        labels, _ = padded([labels for _, labels in rows], self.reader.device(), UNLABELLED)
        read = labels != UNLABELLED
        return self.reader.text("masked_lm", [ids for ids, _ in rows], read=read), labels[read]

    def inputs(self, examples: Examples, draws: Draws) -> tuple[Tokens, Tensor | None]:
        """Return the inputs, with one sequence for each view, and the labels if the task predicts words."""
        task, reader = self[examples.task], self.reader
        if task.kind == "masked_lm":
            return self._masked(examples, draws)
        pixels = None if examples.pixels is None else examples.pixels.flatten(0, 1)
        views = 1 if examples.pixels is None else examples.pixels.shape[1]
        if task.kind == "caption":
            assert pixels is not None
            return reader.captioned(
                task.route, pixels, self._encoded(examples.task, [texts[0] for texts in examples.texts])
            )
        if task.kind in ("classification", "retrieval"):
            return Tokens(task.route, pixels, classes=task.kind == "classification"), None
        rows = [
            reader.vocabulary.filled(task.template or QUESTION, t, self._length(examples.task)) for t in examples.texts
        ]
        repeated = [row for row in rows for _ in range(views)]
        return reader.templates(task.route, repeated, pixels=pixels, classes=True), None
