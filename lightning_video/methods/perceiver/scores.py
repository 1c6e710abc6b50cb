"""The validation metrics of each Perceiver task."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import BinaryF1Score, MulticlassAccuracy, MulticlassF1Score, MulticlassMatthewsCorrCoef
from torchmetrics.text import BLEUScore

from lightning_video.core.draws import Draws
from lightning_video.engine.scores import Scores
from lightning_video.methods.perceiver.batches import Examples
from lightning_video.methods.perceiver.beam import BeamSearch
from lightning_video.methods.perceiver.metrics import Recall
from lightning_video.methods.perceiver.packing import Tokens
from lightning_video.methods.perceiver.tokens import WORDS, TaskTokens
from lightning_video.methods.perceiver.views import imagenet_denormalise
from lightning_video.methods.perceiver.vocabulary import normalised

PREVIEW_REPEATS = 4  # times that a preview shows each frame


def words_only(caption: str) -> str:
    """Keep only a caption's words, so that case and punctuation do not affect comparisons."""
    return " ".join(re.findall(r"\w+", normalised(caption)))


class TaskScores:
    """Scores one validation pass, during which it caches the features of each target set.

    `keep_going` says whether any rank still has a caption to finish.
    """

    def __init__(
        self, tasks: TaskTokens, scores: Scores, subject: str, search: BeamSearch, keep_going: Callable[[Tensor], bool]
    ) -> None:
        self.tasks, self.scores, self.subject, self.search, self.keep_going = tasks, scores, subject, search, keep_going
        self.reader, self.sets, self.recalls = tasks.reader, dict[str, Tensor](), dict[str, Recall]()

    def _target_features(self, key: str) -> Tensor:
        if key not in self.sets:
            self.sets[key] = self.reader.encoded_set(partial(self.tasks.members, key), self.tasks.count(key))
        return self.sets[key]

    def _update(self, name: str, kind: Callable[[], Metric], *values: Tensor | Sequence[object]) -> None:
        metric = self.scores.metric(name, kind, self.subject)
        if len(values[0]):  # a rank may hold padding alone
            metric.update(*values)

    def _logits(self, name: str, tokens: Tokens) -> Tensor:
        targets, encoded = self._target_features(self.tasks.set_of(name) or ""), self.reader.call(batches=[tokens])
        return encoded.logits(encoded.features[0], targets, self.tasks[name].scale_name)

    def _words(self, name: str, tokens: Tokens, labels: Tensor) -> None:
        assert tokens.read is not None
        valid = self.scores.valid.repeat_interleave(tokens.read.sum(1))
        self._update(f"{name}_top1", MeanMetric, (self._logits(name, tokens).argmax(1) == labels)[valid].float())

    def _choices(self, examples: Examples, tokens: Tokens) -> list[str]:
        name, kind, valid = examples.task, self.tasks[examples.task].kind, self.scores.valid
        assert examples.scores is not None
        probabilities = self._logits(name, tokens).softmax(1).unflatten(0, (len(valid), -1)).mean(1)
        best, labels, count = probabilities.argmax(1), examples.scores.argmax(1)[valid], probabilities.shape[1]
        if kind == "vqa":
            self.scores.mean(f"{name}_score", examples.scores.gather(1, best[:, None])[:, 0], self.subject)
        else:
            for k in (1, 5) if count > 5 else (1,):
                accuracy = partial(MulticlassAccuracy, count, top_k=k, average="micro")
                self._update(f"{name}_top{k}", accuracy, probabilities[valid], labels)
        if kind == "text_classification":
            self._update(
                f"{name}_f1", BinaryF1Score if count == 2 else partial(MulticlassF1Score, count), best[valid], labels
            )
            self._update(f"{name}_matthews", partial(MulticlassMatthewsCorrCoef, count), best[valid], labels)
        return [self.tasks.sets[name][number][0] for number in best.tolist()]

    def _retrieval(self, examples: Examples, tokens: Tokens) -> list[str]:
        name, valid = examples.task, self.scores.valid
        visual = F.normalize(self.reader.features(tokens), dim=1).unflatten(0, (len(valid), -1)).mean(1)
        captions = [list(map(normalised, texts)) for texts in examples.texts]
        text = self.reader.features(self.tasks.captions(name, [caption for own in captions for caption in own]))
        kept = [own for own, is_real in zip(captions, valid.tolist(), strict=True) if is_real]
        recall = self.recalls.setdefault(name, Recall().to(valid.device))
        recall.update(visual[valid], text[: sum(map(len, kept))], kept)  # padding comes last
        return [own[0] for own in captions]

    def _captions(self, examples: Examples, tokens: Tokens) -> list[str]:
        name, prefix, count = examples.task, Tokens(tokens.route, tokens.pixels), int(self.scores.valid.sum())
        words = self._target_features(WORDS)
        ids, _ = self.reader.decoded(prefix, words, self.tasks[name].scale_name, self.search, self.keep_going)
        predicted = list(map(self.reader.vocabulary.decode, ids.tolist()))
        hypotheses = list(map(words_only, predicted))
        references = [list(map(words_only, texts)) for texts in examples.texts]
        exact = torch.tensor([caption in own for caption, own in zip(hypotheses, references, strict=True)])
        self.scores.mean(f"{name}_exact", exact, self.subject)
        self._update(f"{name}_bleu4", BLEUScore, hypotheses[:count], references[:count])
        return predicted

    def add(self, examples: Examples, draws: Draws) -> None:
        task, predicted = self.tasks[examples.task], list[str]()
        tokens, labels = self.tasks.inputs(examples, draws)
        if task.kind == "caption" and not task.teacher_forced:
            predicted = self._captions(examples, tokens)
        elif labels is not None:
            self._words(examples.task, tokens, labels)
        else:
            predicted = (self._retrieval if task.kind == "retrieval" else self._choices)(examples, tokens)
        if examples.pixels is not None and self.scores.wants_clips and not self.subject:
            shown = examples.pixels[:, 0] if task.video else imagenet_denormalise(examples.pixels[:, 0])
            self.scores.show(shown.repeat_interleave(PREVIEW_REPEATS, 2), predicted, "input")

    def finish(self) -> None:
        for name, recall in self.recalls.items():
            if not (found := recall.compute()):
                self.tasks.warn_once("Task %s gets no recall; hold out two or more items whose captions differ.", name)
            for key, value in found.items():
                if self.tasks[name].video or not key.startswith("cosine"):  # cosines only standardise video rewards
                    self._update(f"{name}_{key}", MeanMetric, value[None].to(self.reader.device()))
