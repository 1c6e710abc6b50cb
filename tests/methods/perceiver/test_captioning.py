"""Which clips a model may caption, and what is kept of the captions that people wrote."""

import json

import pytest
from PIL import Image

from lightning_video.core.errors import UserError
from lightning_video.datasets.listing import listed
from lightning_video.methods.perceiver.captioning import Captioning

SAID = "by the model"


@pytest.fixture
def clips(tmp_path):
    (folder := tmp_path / "home" / "set" / "clips").mkdir(parents=True)
    for name in "abc":
        Image.new("RGB", (8, 8)).save(folder / f"{name}.png")
    return folder


def caption(path, output=None):
    """The rows of `output`, if there is one."""
    Captioning(path, output).run(lambda samples: (SAID for _ in samples), "tiny", dry=False)
    return output and [json.loads(line) for line in output.read_text().splitlines()]


def captions(path):
    return {sample.path.stem: sample.caption for sample in listed(path).samples}


def sidecars(folder):
    return sorted(path.name for path in folder.glob("*.png.json"))


def test_an_unlisted_file_keeps_its_sidecar(clips):
    (clips / "list.csv").write_text("path,caption\na.png,listed\n")
    (clips / "b.txt").write_text("beside")
    caption(clips, output := clips.parent / "new.jsonl")
    assert captions(output) == {"a": "listed", "b": "beside", "c": SAID}


@pytest.mark.parametrize("row", ["bb.png,misspelt,1", "b.png,too,many,cells", "b.png,bad cut,9"])
def test_a_file_that_a_faulty_row_may_mean_gets_no_caption(clips, row):
    (clips / "list.csv").write_text(f"path,caption,cut\na.png,listed,\nc.png,,\n{row}\n")
    caption(clips, output := clips.parent / "new.jsonl")
    assert captions(output) == {"a": "listed", "c": SAID}


def test_an_empty_row_is_left_if_its_clip_has_a_caption_elsewhere(clips, caplog):
    (clips / "list.csv").write_text("path,caption,description\na.png,,mine\nb.png,,\nc.png,,\nc.png,second,\n")
    (clips / "b.txt").write_text("beside")
    assert captions(clips) == {"c": "second"}
    rows = caption(clips, clips.parent / "new.jsonl")
    assert [row["caption"] for row in rows] == ["", "", "", "second"]
    assert all(place in caplog.text for place in ("the column 'description'", "its sidecar", "another row"))


def test_rows_and_columns_are_kept(clips):
    (clips / "list.csv").write_text("file,text,labels,licence\na.png,mine,x,cc\ngone.png,lost,y,pd\nb.png,,z,by\n")
    mark = {"labels": "model-labelled", "labelled_by": "tiny", "format": 1}
    assert caption(clips / "list.csv", clips.parent / "new.jsonl") == [
        {"path": "clips/a.png", "text": "mine", "labels": "x", "licence": "cc"},
        {"path": "clips/gone.png", "text": "lost", "labels": "y", "licence": "pd"},
        {"path": "clips/b.png", "text": "", "original_labels": "z", "licence": "by", "caption": SAID, **mark},
    ]


def test_the_mark_goes_from_sidecar_to_manifest_to_manifest(clips, tmp_path):
    (clips / "a.txt").write_text("mine")
    caption(clips)
    caption(clips, first := clips.parent / "first.jsonl")
    caption(first, second := tmp_path / "second.jsonl")
    for path in (clips, first, second):
        assert [sample.labelled_by for sample in listed(path).samples] == ["", "tiny", "tiny"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", '{"caption": "mine"}'), ("a.txt", "mine"), ("a.caption", "mine")]
)
def test_a_later_sidecar_wins(clips, name, text):
    caption(clips)
    (clips / name).write_text(text)
    assert captions(clips)["a"] == captions(clips / "a.png")["a"] == "mine"


@pytest.mark.parametrize("frames", [["1", "2"], ["first1", "last2"]])
def test_a_later_caption_in_a_folder_of_frames_wins(clips, frames):
    (walk := clips / "walk").mkdir()
    for name in frames:
        Image.new("RGB", (8, 8)).save(walk / f"{name}.png")
    caption(clips)
    assert not listed(clips).skipped
    (walk / "caption.txt").write_text("mine")
    assert captions(clips)["walk"] == captions(walk)["walk"] == "mine"


def test_a_model_s_sidecar_is_not_reported_as_a_table(clips):
    caption(clips / "a.png")
    assert [item.path.name for item in listed(clips).skipped] == ["b.png", "c.png"]


def test_a_manifest_above_the_folder_is_respected(clips, tmp_path):
    (clips.parent / "list.csv").write_text("path,caption\nclips/a.png,above\n")
    caption(clips / "a.png")
    caption(clips)
    assert sidecars(clips) == ["b.png.json", "c.png.json"]
    caption(clips, tmp_path / "new.jsonl")
    assert captions(tmp_path / "new.jsonl") == {"a": "above", "b": SAID, "c": SAID}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.xlsx", ""),
        ("words.csv", "shot,words,take\na,mine,1\n"),
        ("words.json", '[["a.png", "mine"]]'),
        ("../clips.csv", "shot,words,take\nclips/a.png,mine,1\n"),
        ("../captions.xlsx", ""),
    ],
)
def test_an_unread_table_stops_the_captioner(clips, name, text):
    (clips / name).write_text(text)
    with pytest.raises(UserError, match="may hold captions already"):
        caption(clips)
    assert not sidecars(clips)


def test_files_that_hold_no_captions_do_not_stop_it(clips):
    for name in ("a.csv", "settings.json", "../prices.csv"):
        (clips / name).write_text("{}")
    caption(clips)
    assert len(sidecars(clips)) == 3


@pytest.mark.parametrize(("path", "output"), [(".", "new.jsonl"), (".", "more/new.jsonl"), ("a.png", "new.jsonl")])
def test_the_output_may_not_lie_among_the_clips(clips, path, output):
    with pytest.raises(UserError, match="give a file outside that folder"):
        caption(clips / path, clips / output)


def test_a_crop_beyond_the_frame_is_skipped(clips, caplog):
    (clips / "list.csv").write_text('path,caption,crop\na.png,,"20,30,0,8"\n')
    assert caption(clips / "list.csv", clips.parent / "new.jsonl")[0]["caption"] == ""
    assert "leaves the frame" in caplog.text
