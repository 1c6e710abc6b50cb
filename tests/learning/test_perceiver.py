"""The understanding regime's targets, on whole runs."""

from collections import Counter, defaultdict

import pytest
import torch

import lightning_video as lv
from lightning_video import options as o
from tests.learning.test_demo import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
OPPOSITE = {"left": "right", "right": "left", "up": "down", "down": "up", "still": "still"}


def reversed_accuracy(regime):
    """The share of held-out scenes whose motion is named rightly both forwards and backwards."""
    scenes = [item.visual for item in o.TaskScenes(validation=256).items("caption", video=True).validation]
    videos, ways, right = torch.stack([scene.frames(range(9), 64) for scene in scenes]), list(OPPOSITE), []
    for clips, meaning in ((videos, ways), (videos.flip(2), list(OPPOSITE.values()))):
        found = regime.classify(clips, ways, question="which way does it move").argmax(1)
        right.append(torch.tensor([meaning[n] == scene.motion for n, scene in zip(found, scenes, strict=True)]))
    return (right[0] & right[1]).float().mean().item()


@pytest.mark.parametrize(
    ("kind", "label", "most"),
    [
        ("classification", ("shape", "motion"), 0.2),
        ("vqa", (), 0.5),
        ("caption", (), 0.1),
        ("classification", ("size",), 0.6),
    ],
)
def test_the_commonest_answer_falls_far_short(kind, label, most):
    """The best that can be done without seeing the clip. It may depend on the question."""
    items = o.TaskScenes(label=label, demo=0.0 if label == ("size",) else 0.2).items(kind, video=True).validation
    answers = defaultdict(Counter)
    for item in items:
        answers[item.texts if kind == "vqa" else ()].update(list(item.scores) or item.texts)
    print(f"{kind} {label}: {(share := sum(max(each.values()) for each in answers.values()) / len(items)):.3f}")
    assert share < most


def test_the_default_run(tmp_path):
    scores = run("perceiver", tmp_path)
    assert min(scores["video_cls_top1"], scores["vqa_score"]) >= 0.9
    assert min(scores["retrieval_to_text_r1"], scores["retrieval_from_text_r1"]) >= 80
    assert scores["caption_exact"] >= 0.8
    print(f"Right forwards and backwards: {(both := reversed_accuracy(lv.load(tmp_path))):.3f}")
    assert both >= 0.9


def test_prompt_tuning_learns_a_new_task(tmp_path):
    scores = run("perceiver_prompts", tmp_path)
    assert scores["size_top1_before"] < 0.6 < 0.7 < scores["size_top1"]
