"""The task mix's order, the synthetic scenes, and the annotation files."""

import itertools
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from lightning_video import data
from lightning_video import options as o
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.demo_world import BallClip
from lightning_video.datasets.listing import Sample
from lightning_video.media.video_in import read_video
from lightning_video.methods.perceiver.data.items import Item, fraction_of
from lightning_video.methods.perceiver.data.mix import Batches
from lightning_video.methods.perceiver.data.order import MicroBatch, StepPlan, TaskOrder
from lightning_video.methods.perceiver.data.scenes import Scene
from lightning_video.methods.perceiver.data.visuals import OnDisk
from lightning_video.methods.perceiver.metrics import Recall
from lightning_video.scoring.ball import judge
from tests.made_footage import captioned
from tests.profiles import FOOTAGE
from tests.profiles.perceiver import DATASETS


def file_tasks(root=DATASETS):
    def files(**paths):
        return {name: root / path for name, path in paths.items()}

    coco, labels = files(path="coco/train.json", validation_path="coco/val.json"), "text/labels.json"
    asked = files(path="coco/questions.json", answers_path="coco/answers.json")
    asked |= {f"validation_{name}": path for name, path in asked.items()} | files(targets_path=labels)
    pairs = files(path="text/pairs.tsv", validation_path="text/pairs.tsv", targets_path=labels)
    pictures = files(
        path="imagenet/train.txt", validation_path="imagenet/val.txt", targets_path="imagenet/classes.json"
    )
    videos = o.Frames(count=2, stride=4, clips=2, views=2)
    return {
        "pictures": o.Task(kind="classification", files=pictures, mixup=o.Mixup(), three_crops=True),
        "videos": o.Task(kind="classification", files=files(path="kinetics/annotation.json"), video=videos),
        "find": o.Task(kind="retrieval", files=coco),
        "tell": o.Task(kind="caption", files=coco, teacher_forced=True),
        "ask": o.Task(kind="vqa", files=asked | {"names": ("{:04d}", "{:04d}.png")}, binary=True),
        "fill": o.Task(kind="masked_lm", files=files(path="text/train.txt", validation_path="text/train.txt")),
        "pairs": o.Task(kind="text_classification", files=pairs, template="{0}? {answer}, {1}"),
    }


def test_the_strategies():
    def tasks(mix, **more):
        order = TaskOrder(mix, [1, 1, 1], [2, 2, 2], seed=0, ranks=4, **more)
        return [[row[0] for row in order.tasks(step)] for step in range(4)]

    assert tasks("turn") == [[step % 3] * 4 for step in range(4)]
    assert tasks("turn", accumulate=2) == [[2 * step % 3] * 4 for step in range(4)]
    assert tasks("uniform", node_size=4) == [[0, 1, 2, 0]] * 4
    assert tasks("uniformv2") == [[(step + rank) % 3 for rank in range(4)] for step in range(4)]
    assert all(len(set(row)) == 1 for row in tasks("sync"))
    assert any(len(set(row)) > 1 for row in tasks("weighted"))
    for mix in ("weighted", "sync"):
        drawn = Counter(TaskOrder(mix, [1, 3], [1, 1], 0).tasks(step)[0][0] for step in range(4000))
        assert drawn[1] / 4000 == pytest.approx(0.75, abs=0.02)


def test_ranks_share_each_stream_and_a_resume_continues_it():
    order = TaskOrder("weighted", [1, 2], [3, 5], seed=1, ranks=2, accumulate=2)
    steps = [list(itertools.islice(order.micro_batches(rank, 0), 9)) for rank in range(2)]
    for task in range(2):
        places = sorted(
            p for own in steps for micro_batches in own for t in micro_batches if t.task == task for p in t.indices
        )
        assert places == list(range(len(places))) and places
    assert next(order.micro_batches(1, 6)) == steps[1][6]


def test_the_scenes_include_the_demo_world():
    clip = BallClip("test", 4, 1)
    start = 64 * torch.rand(2, generator=torch.Generator().manual_seed(seed_of("test", 4)))
    scene = Scene("green", "ball", "right", "small", tuple(start.tolist()))
    assert scene.caption(video=True) == clip.caption
    torch.testing.assert_close(scene.frames(range(9), 64), clip.render(9), atol=1e-4, rtol=0)
    items = list(o.TaskScenes(demo=1, validation=12).items("caption", video=True).validation)
    videos = torch.stack([item.visual.frames(range(9), 64) for item in items])
    assert judge(videos, [item.texts[0] for item in items]).follows.all()


def test_held_out_scenes_are_not_trained_on():
    items = o.TaskScenes(count=200, validation=200).items("caption", video=True)
    assert not {item.visual.start for item in items.training} & {item.visual.start for item in items.validation}


def test_annotation_files():
    items = {name: task.items() for name, task in file_tasks().items()}

    def listed(name, split="training"):
        return [(i.visual and i.visual.sample.path.name, i.texts, i.scores) for i in getattr(items[name], split)]

    assert listed("pictures") == [("a.png", (), {0: 1}), ("b 1.png", (), {1: 1})]
    assert items["pictures"].targets == [["red ball", "crimson ball"], ["blue ball"]]
    assert listed("videos") == [("one.mp4", (), {0: 1}), ("two.mp4", (), {1: 1})]
    assert listed("videos", "validation") == [("three.mp4", (), {1: 1})]
    assert items["videos"].targets == [["moving left"], ["moving right"]]
    assert [texts for _, texts, _ in listed("find")] == [("A red ball.",), ("it is red",), ("a blue ball",)]
    assert listed("find", "validation")[0] == ("0007.png", ("A red ball.", "it is red"), {})
    assert listed("ask") == [("0007.png", ("Is it red?",), {1: 0.9}), ("0009.png", ("Is it red?",), {0: 1, 1: 0.3})]
    assert items["find"].flip and not items["ask"].flip
    assert listed("fill")[1][1] == ("The café is still.", "A blue ring moves up.")
    assert listed("pairs")[0] == (None, ("a red ball", "it is red"), {1: 1})


@pytest.mark.parametrize(
    ("task", "file", "text", "message"),
    [
        ("pictures", "imagenet/train.txt", "red/a.png 2", "class 2, but there are 2"),
        ("pictures", "imagenet/train.txt", "red/a.png", "line 1"),
        ("pictures", "imagenet/train.txt", "x.png 0", "set root_path"),
        ("pictures", "imagenet/train.txt", "", "no example"),
        ("pictures", "imagenet/classes.json", '{"a": 1, "b": 2}', "a list of names"),
        ("videos", "kinetics/category_mapping.txt", "moving left\t1\nmoving right\t2", "from 0"),
        ("videos", "kinetics/category_mapping.txt", "moving lift\t0\nmoving right\t1", "did you mean 'moving_lift'"),
        ("videos", "kinetics/annotation.json", '{"database": {"one": {"subset": "val"}}}', "the subset 'val'; write"),
        ("find", "coco/train.json", '{"images": [', "not valid JSON"),
        ("find", "coco/train.json", '{"images": []}', "lacks 'annotations'"),
        ("ask", "coco/answers.json", "[]", "no answer to question 1"),
        ("ask", "coco/answers.json", json.dumps([{"question_id": 1, "labels": [2], "scores": [1]}]), "from 0 to 1"),
        ("pairs", "text/pairs.tsv", "a\tb\tmaybe", "the label 'maybe'"),
        ("pairs", "text/pairs.tsv", "a\tyes", "template must name"),
    ],
)
def test_bad_annotations_are_refused(task, file, text, message, tmp_path):
    (shutil.copytree(DATASETS, tmp_path / "sets") / file).write_text(text)
    with pytest.raises(UserError, match=message):
        file_tasks(tmp_path / "sets")[task].items()


def test_annotations_as_a_spreadsheet_saves_them(tmp_path):
    sets = shutil.copytree(DATASETS, tmp_path / "sets")
    (sets / "kinetics/category_mapping.txt").write_text('"moving\xa0right"\t"1"\nmoving left\t0\n', encoding="utf-8")
    (sets / "text/pairs.tsv").write_text('"a ""red"" ball"\t"it" is "red"\t"yes"\n')
    assert file_tasks(sets)["videos"].items().targets == [["moving left"], ["moving right"]]
    assert file_tasks(sets)["pairs"].items().training == [Item(None, ('a "red" ball', '"it" is "red"'), {1: 1})]


def test_a_label_is_never_read_as_another_class_s_index(tmp_path):
    (tmp_path / "stars.json").write_text('["1", "2", "3"]')
    files = o.TaskFiles(path=tmp_path / "a.tsv", targets_path=tmp_path / "stars.json")
    (tmp_path / "a.tsv").write_text("bad\t1\ngood\t3\n")
    assert [item.scores for item in files.items("text_classification", False).training] == [{0: 1}, {2: 1}]
    (tmp_path / "a.tsv").write_text("bad\t0\ngood\t2\n")
    with pytest.raises(UserError, match="so write names"):
        files.items("text_classification", False)


@pytest.mark.parametrize("setting", [{"flip": False}, {"zoom": (1, 1)}, {"validation_root_path": "."}])
def test_settings_for_pictures_are_refused_on_text(setting):
    with pytest.raises(UserError, match=f"files.{next(iter(setting))} has no effect"):
        o.TaskFiles(path=DATASETS / "text/train.txt", **setting).items("masked_lm", False)


def test_held_out_files_have_their_own_folder_or_a_warning(tmp_path, caplog):
    paths = {"path": DATASETS / "coco/train.json", "validation_path": DATASETS / "coco/val.json"}
    other = shutil.copytree(DATASETS / "coco", tmp_path / "val")
    items = o.TaskFiles(**paths, validation_root_path=other).items("caption", False)
    assert [split[0].visual.sample.path.parent for split in items[:2]] == [DATASETS / "coco", other]
    assert not caplog.text
    o.TaskFiles(**paths).items("caption", False)
    assert "2 of the 2 held-out files" in caplog.text


def test_a_task_has_its_own_validation_batch_size():
    scenes = o.TaskScenes(count=4, validation=6)
    tasks = {
        "a": o.Task(kind="caption", scenes=scenes),
        "b": o.Task(kind="vqa", scenes=scenes, validation_batch_size=2),
    }
    mix = data.TaskMix(tasks=tasks, validation_batch_size=3)
    mix.trainer, mix._validation = SimpleNamespace(global_rank=0, world_size=1), []
    assert [len(order.indices) for order in mix.val_dataloader().loader.sampler] == [3, 3, 2, 2, 2]


def folder_split(folder, **settings):
    """The captions that are trained on, and those that are held out."""
    source = data.TaskFolder(folder, **settings)
    source.fit(8, 2)
    return [{text for item in split for text in item.texts} for split in source.items["caption"][:2]]


def add_stills(folder, numbers, **marks):
    for number in numbers:
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / f"{number}.png")
        (folder / f"{number}.json").write_text(json.dumps({"caption": f"clip {number}", **marks}))


def test_a_folder_s_files_stay_on_their_side_as_others_are_added(tmp_path):
    add_stills(tmp_path, range(30))
    training, held_out = folder_split(tmp_path, validation=0.3)
    assert len(training | held_out) == len(training) + len(held_out) == 30
    assert 3 <= len(held_out) <= 16
    add_stills(tmp_path, range(30, 60))
    for number in range(30):
        shutil.copy(tmp_path / f"{number}.png", tmp_path / f"copy{number}.png")
        (tmp_path / f"copy{number}.txt").write_text(f"clip {number}")
    more_training, more_held_out = folder_split(tmp_path, validation=0.3)
    assert training < more_training and held_out < more_held_out
    assert not more_training & more_held_out
    assert not folder_split(tmp_path, validation=0)[1]


def test_a_small_folder_holds_out_two_captions_and_none_that_a_model_wrote(tmp_path):
    add_stills(tmp_path, range(3))
    assert list(map(len, folder_split(tmp_path, validation=0.001))) == [1, 2]
    add_stills(tmp_path, range(1, 9), labels="model-labelled")
    assert folder_split(tmp_path, validation=0.5)[1] == {"clip 0"}


def test_evaluation_views_hold_the_right_frames_and_pictures_are_normalised():
    tasks = file_tasks()
    batches = Batches(tasks, {name: task.items() for name, task in tasks.items()}, 24, seed=0)
    pictures, videos = (batches[StepPlan([MicroBatch(task, range(2))], range(2), training=False)] for task in (0, 1))
    assert videos.valid.tolist() == [True, False]
    frames = read_video(DATASETS / "kinetics/validation/moving_right/three.mp4").frames / 127.5 - 1
    expected = frames[torch.tensor([[0, 4], [2, 6], [1, 5], [3, 7]])].permute(0, 4, 1, 2, 3)
    torch.testing.assert_close(videos.parts[0].pixels[0], expected)
    assert pictures.parts[0].pixels.shape == (2, 3, 3, 1, 24, 24)
    assert pictures.parts[0].pixels[0, 0, 0, 0, 0, 0] == pytest.approx((0.1 - 0.485) / 0.229, abs=0.01)


@pytest.mark.parametrize("name", ["clips/variable_rate.mp4", "clips/animated.gif", "frames/walk"])
def test_frames_by_number(name):
    whole = read_video(FOOTAGE / name).frames.permute(3, 0, 1, 2) / 127.5 - 1
    found = OnDisk(Sample(FOOTAGE / name, "", cut=(2, 9))).frames([4, 1, 4], min(whole.shape[2:]))
    torch.testing.assert_close(found, whole[:, [6, 3, 6]])


def test_a_broken_training_file_gives_way_to_another(tmp_path, caplog):
    (shutil.copytree(DATASETS, tmp_path / "sets") / "imagenet/red/a.png").write_bytes(b"no picture")
    task = file_tasks(tmp_path / "sets")["pictures"]
    batch = Batches({"t": task}, {"t": task.items()}, 8, 0)[
        StepPlan([MicroBatch(0, range(2))], range(2), training=True)
    ]
    assert batch.parts[0].scores.tolist() == [[0, 1], [0, 1]]
    assert "a.png" in caplog.text


def test_a_fraction():
    items = [Item(None, (str(n),), {int(n < 30): 1.0}) for n in range(130)]
    assert Counter(next(iter(item.scores)) for item in fraction_of(items, 0.1, by_class=True)) == {0: 11, 1: 4}
    assert len(fraction_of(items, 0.1, by_class=False)) == 13


def test_equal_captions_are_one_candidate():
    recall = Recall()
    recall.update(torch.tensor([[1.0, 0], [1, 0.1], [1, 0.2]]), torch.eye(2)[[0, 0, 1]], [["a"], ["a"], ["b"]])
    found = recall.compute()
    assert [found["to_text_r1"], found["to_text_r5"], found["from_text_r1"]] == pytest.approx([200 / 3, 100, 100])


@pytest.mark.parametrize("share", [0, 0.1])
def test_only_cuts_that_overlap_a_marked_one_leave_training(share, tmp_path, caplog):
    caplog.set_level("INFO", "lightning_video")
    captioned(tmp_path / "a.mp4", 28)
    rows = ["a.mp4,early,train,0,14", "a.mp4,middle,train,10,20", "a.mp4,late,val,14,28"]
    (manifest := tmp_path / "m.csv").write_text("\n".join(["path,caption,split,start_frame,end_frame", *rows]))
    assert folder_split(manifest, validation=share) == [{"early"}, {"late"}]
    assert "1 more rows are kept out of training" in caplog.text


def test_a_manifest_s_split_decides_what_is_held_out(tmp_path):
    add_stills(tmp_path, range(5))
    rows = [f"{n}.png,clip {n},{split}" for n, split in enumerate(["train", "val", "test", "train", "train"])]
    (manifest := tmp_path / "m.csv").write_text("\n".join(["path,caption,split", *rows]))
    assert folder_split(manifest, validation=0.5) == [{"clip 0", "clip 3", "clip 4"}, {"clip 1"}]
    manifest.write_text(manifest.read_text().replace("val", "train"))
    assert not folder_split(manifest, validation=0.5)[1]


def test_a_copy_of_a_test_row_s_file_is_not_trained_on(tmp_path):
    add_stills(tmp_path, range(3))
    (tmp_path / "copy.png").write_bytes((tmp_path / "2.png").read_bytes())
    rows = ["0.png,clip 0,train", "1.png,clip 1,val", "2.png,clip 2,test", "copy.png,its copy,train"]
    (manifest := tmp_path / "m.csv").write_text("\n".join(["path,caption,split", *rows]))
    assert folder_split(manifest, validation=0.5) == [{"clip 0"}, {"clip 1"}]
