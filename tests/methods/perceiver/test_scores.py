"""The understanding scores against values worked out by hand, for given outputs of the encoder."""

import math
from unittest import mock

import pytest
import torch

from lightning_video import data
from lightning_video import options as o
from lightning_video.core.draws import Draws
from lightning_video.engine.scores import Scores
from lightning_video.methods.perceiver.batches import Examples
from lightning_video.methods.perceiver.metrics import Recall
from lightning_video.methods.perceiver.scores import TaskScores
from lightning_video.methods.perceiver.tokens import TaskTokens
from tests.methods.perceiver.test_data import file_tasks
from tests.methods.perceiver.test_parts import reader_of


def scored(task, texts, *, truth=None, logits=None, said=(), views=1):
    """The last example pads the batch, and must not count."""
    reader, scores, place = reader_of(), Scores(), torch.arange(len(texts))
    scores.begin(at_start=False)
    scores.batch(place, place < len(texts) - 1)
    judge = TaskScores(TaskTokens(reader, data.TaskMix(tasks={"t": task})), scores, "", o.BeamSearch(), bool)
    ids = reader.targets("video_caption", said).ids if said else None
    examples = Examples("t", place, torch.zeros(len(texts), views, 3, 1, 8, 8), texts, truth)
    with (
        mock.patch.object(judge, "_logits", return_value=logits),
        mock.patch.object(reader, "decoded", return_value=(ids, None)),
    ):
        judge.add(examples, Draws((0,), place.tolist()))
    return scores.end()


def test_bleu_and_exact_captions():
    task = o.Task(kind="caption", scenes=o.TaskScenes(count=1, validation=1))
    texts = [("other words", "A red ball moves left."), ("a blue ring moves up very fast",), ("padding",)]
    found = scored(task, texts, said=["a red ball moves left", "a blue ring moves down", "padding"])
    precisions, brevity = 9 / 10 * 7 / 8 * 5 / 6 * 3 / 4, math.exp(1 - 12 / 10)
    assert found == pytest.approx({"val/t_exact": 0.5, "val/t_bleu4": brevity * precisions**0.25})


def test_vqa_is_the_score_of_the_top_answer():
    truth, logits = torch.tensor([[1, 0.3], [0.9, 0], [1, 1]]), torch.tensor([[0.0, 1], [1, 0], [1, 0]])
    found = scored(file_tasks()["ask"], [("is it?",)] * 3, truth=truth, logits=logits)
    assert found == pytest.approx({"val/t_score": (0.3 + 0.9) / 2})


def test_views_are_averaged_as_probabilities():
    """The mean logit would fail the first clip, and a vote the second."""
    margins = torch.tensor([[3, 3, -20], [-0.1, -0.1, 3], [-1, -1, 1], [9, 9, 9]]).flatten()
    logits, truth = torch.stack([margins, 0 * margins], 1), torch.tensor([[1.0, 0]] * 4)
    found = scored(file_tasks()["videos"], [()] * 4, truth=truth, logits=logits, views=3)
    assert found == pytest.approx({"val/t_top1": 2 / 3})


@pytest.mark.parametrize("captions", [[["a", "b"]], [["a"], ["a"]]])
def test_there_is_no_recall_where_no_answer_is_wrong(captions):
    recall = Recall()
    recall.update(torch.eye(2)[: len(captions)], torch.eye(2), captions)
    assert recall.compute() == {}
