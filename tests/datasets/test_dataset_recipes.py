"""`prepare recipe=` on the data set files of musubi-tuner and diffusion-pipe."""

import json

import pytest
from omegaconf import OmegaConf

from lightning_video.cli.dataset_recipe import translate
from lightning_video.core.errors import UserError
from tests.datasets.fine_tuning import still, surveyed
from tests.made_footage import captioned, counter
from tests.tiny import command

MUSUBI = """
[general]
resolution = [64, 32]
caption_extension = ".cap"
batch_size = 2
bucket_no_upscale = true

[[datasets]]
image_directory = 'D:\\sets\\Media'
cache_directory = "/somewhere/cache"
resolution = [96, 64]
num_repeats = 3

[[datasets]]
video_directory = "./media"
source_fps = 30.0
"""
PIPE = """
resolutions = [32, [128, 32]]
enable_ar_bucket = true
min_ar = 0.25
max_ar = 4.0
num_ar_buckets = 3
frame_buckets = [1, 9, 22]
shuffle_tags = true

[[directory]]
path = '/home/me/media'
mask_path = 'masks'
caption_prefix = "ohwx, ${x} "
num_repeats = 2
colour = "red"
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("set")
    for count in (5, 21):
        captioned(root / "media" / f"clip{count}.mp4", count, 32, 66)
    still(root / "media" / "photo.png"), still(root / "media" / "below" / "other.png"), still(root / "masks/photo.png")
    for file in (root / "media").glob("*.txt"):
        file.with_suffix(".cap").write_text(f"cap of {file.stem}")
    return root


def imported(root, text):
    (root / "set.toml").write_text(text)
    return translate(root / "set.toml")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("target_frames = [1, 10]", {5: [(0, 1)], 21: [(0, 1), (0, 9)]}),
        ('target_frames = [9]\nframe_extraction = "chunk"', {21: [(0, 9), (9, 18)]}),
        ('target_frames = [9]\nframe_extraction = "slide"\nframe_stride = 5', {21: [(0, 9), (5, 14), (10, 19)]}),
        ('target_frames = [9]\nframe_extraction = "uniform"\nframe_sample = 3', {21: [(0, 9), (6, 15), (12, 21)]}),
        ('frame_extraction = "full"\nmax_frames = 13', {5: [(0, 5)], 21: [(0, 13)]}),
    ],
)
def test_musubi_tuners_items(settings, expected, root):
    tree, ignored = imported(root, MUSUBI + settings)
    folder = surveyed(sources=tree["data"]["sources"], chunk=4)
    found = [(clip.caption, *clip.format[:2], *clip.spans, folder.repeats[clip.source]) for clip in folder.clips]
    clips = [(f"cap of clip{count}", 32, 64, span, 1) for count, spans in expected.items() for span in spans]
    assert sorted(found) == sorted([("cap of photo", 64, 96, (0, 1), 3), *clips])
    assert tree["data"]["batch_size"] == 2
    assert [name for names in ignored.values() for name in names] == [
        "bucket_no_upscale",
        "cache_directory",
        "source_fps",
    ]
    for clip in folder.clips[1:]:
        first = next(clip.chunks(clip.length))[:, 0].permute(1, 2, 0)
        assert counter((first + 1) * 127.5) == clip.spans[0][0]


@pytest.mark.parametrize(("codec", "chunk"), [("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 21), ("Lightricks/LTX-2", 11)])
def test_a_chunk_has_the_longest_length_in_any_model(codec, chunk, root):
    tree, _ = imported(root, MUSUBI + "target_frames = [33, 81]")
    assert OmegaConf.create(tree | {"codec": {"weights": codec}}).regime.window.chunk == chunk


def test_buckets_keep_the_area_and_the_resolution_itself(root):
    text = "[[datasets]]\nimage_directory = 'media'\nenable_bucket = true"
    (source,) = imported(root, text)[0]["data"]["sources"].values()
    assert source["size"][:2] == [[544, 960], [960, 544]]
    assert all(abs(height * width / (960 * 544) - 1) < 0.05 for height, width in source["size"])


def test_diffusion_pipes_items_through_the_commands(root, tmp_path, monkeypatch, capsys):
    (root / "wan.toml").write_text(PIPE, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    command("prepare", f"recipe={root}/wan.toml")
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("shuffle_tags", "colour"))
    arguments = printed.rpartition("lightning_video.run ")[2].split()
    command("prepare", *arguments, "weights=starter:wan", "dry_run=true", "output_dir=report")
    kept = json.loads((tmp_path / "report" / "report.json").read_text())["kept"]
    found = [(each["caption"], each["height"], each["width"], each["frames"], bool(each["mask"])) for each in kept]
    assert found == [
        ("ohwx, ${x} clip21", 16, 64, 21, False),
        ("ohwx, ${x} photo", 32, 32, 1, True),
        ("ohwx, ${x} clip21", 32, 128, 21, False),
        ("ohwx, ${x} photo", 64, 64, 1, True),
    ]


def test_listed_captions(root, tmp_path):
    (root / "rows.jsonl").write_text(json.dumps({"image_path": "/old/media/photo.png", "caption": "a row"}))
    still(tmp_path / "a.png").with_name("captions.json").write_text(json.dumps({"a.png": ["first", "second"]}))
    rows, _ = imported(root, "[[datasets]]\nimage_jsonl_file = 'rows.jsonl'\nresolution = 32")
    listed, ignored = imported(root, f"resolutions = [32]\n[[directory]]\npath = '{tmp_path}'")
    assert [surveyed(sources=tree["data"]["sources"]).clips[0].caption for tree in (rows, listed)] == ["a row", "first"]
    assert list(ignored) == ["an item has one caption"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epochs = 3\ndataset = 'a.toml'", "not the training's"),
        ('[[datasets]]\nimage_directory = "D:\\sets"', "single quotes"),
        ("[[datasets]]\nimage_directory = 'gone'", "number 1: image_directory: 'gone' was not found"),
        ("[[datasets]]\nvideo_directory = 'media'", "target_frames is missing"),
        ("[[datasets]]\nimage_directory = 'media'\nnum_repeats = 0.5", "num_repeats=0.5 is not valid"),
        ("[[directory]]\npath = 'media'\nresolutions = [[1, 2, 3]]", "resolutions=.* is not valid"),
    ],
)
def test_a_wrong_file_is_refused(text, cause, root):
    with pytest.raises(UserError, match=cause):
        imported(root, text)
