"""Annotations, mask presets and the rules that give a picture its hole."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from lightning_video.core.errors import UserError
from lightning_video.data import ImageFolder, MaskedVideos
from lightning_video.datasets.changes import differences, packed
from lightning_video.methods.removal.annotations import read_annotations
from lightning_video.methods.removal.image.crops import square_around
from lightning_video.methods.removal.mask_presets import FOLDER, NAMES
from lightning_video.methods.removal.video.sources import RowClip
from lightning_video.options import RandomMasks
from tests.made_footage import captioned, counter, pattern

BACKGROUND = {"image": "a.png", "prompt": "background"}
FOREGROUND = {"image": "b.png", "prompt": "foreground", "mask": "top.png"}


@pytest.fixture
def annotated(tmp_path):
    """Writes rows beside two pictures, which are white on the left, and masks of their left and top halves."""
    y, x = np.mgrid[:32, :32]
    for name, marked in {"a": x < 16, "b": x < 16, "left": x < 16, "top": y < 16, "blank": x < 0}.items():
        (note := PngImagePlugin.PngInfo()).add_text("name", name)  # so that none is a copy of another
        Image.fromarray(marked).save(tmp_path / f"{name}.png", pnginfo=note)

    def write(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return tmp_path / name

    return write


def samples(path, count=60, **settings):
    data = ImageFolder(path, size=32, validation=0, **settings)
    return [data.training_sample(place, 0, random.Random(place)) for place in range(count)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rows_as_people_save_them(annotated, encoding, tmp_path):
    path = annotated()
    path.write_bytes(f"\r\n{json.dumps(BACKGROUND)}\r\n  \r\n{json.dumps([7, FOREGROUND])}".encode(encoding))
    first, second = read_annotations(path, "image")
    assert first[:4] == (tmp_path / "a.png", False, None, None)
    assert second[:3] == (tmp_path / "b.png", True, tmp_path / "top.png")
    assert second.where.endswith("line 4")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (str(BACKGROUND), "not valid JSON"),
        (BACKGROUND | {"prompt": "backgrund"}, "did you mean 'background'"),
        (BACKGROUND | {"prompt": "foreground"}, 'needs a "mask"'),
        (BACKGROUND | {"target": "b.png"}, 'needs a "mask"'),
        (BACKGROUND | {"image": 3}, "write a path"),
        ({"video": "a.mp4", "prompt": "background"}, 'no "image"'),
        ("[1]", "not an object"),
    ],
)
def test_a_malformed_line_is_refused_by_number(annotated, line, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        read_annotations(annotated(BACKGROUND, line), "image")


def test_unusable_rows_are_reported_once(annotated, tmp_path, caplog):
    (tmp_path / "broken.png").write_text("no picture")
    Image.new("L", (16, 8), 255).save(tmp_path / "wide.png")
    bad = [BACKGROUND | {"image": "gone.png"}, BACKGROUND | {"image": "broken.png"}]
    bad += [BACKGROUND | {"mask": "blank.png"}, BACKGROUND | {"mask": "wide.png"}]
    assert len(samples(annotated(*bad, BACKGROUND), 12)) == 12
    for number, cause in enumerate(("does not exist", "cannot be read", "reads as empty", "16x8, but"), 1):
        (message,) = [text for text in caplog.messages if f"line {number}:" in text]
        assert cause in message
    with pytest.raises(UserError, match="none of 3 rows"):
        ImageFolder(annotated(*bad), validation=0).check()


def test_the_recipe_dilates_and_flips_a_foreground_mask_with_its_picture(annotated):
    stills = [s for s in samples(annotated(BACKGROUND, FOREGROUND | {"mask": "left.png"}), 120) if s.foreground]
    assert len(stills) == 60
    assert all(still.mask[still.target[..., 0] > 128].all() for still in stills)
    assert {int(still.mask[0].sum()) - 16 for still in stills} - {0} == {1, 2, 3, 4, 6}
    assert {bool(still.mask[0, 0]) for still in stills} == {False, True}


def test_background_holes_by_each_rule(annotated):
    path, plain = annotated(BACKGROUND | {"mask": "left.png"}), {"data_type": "RemovalDataset"}

    def areas(**settings):
        return [int(still.mask.sum()) for still in samples(path, **settings)]

    lender = annotated(FOREGROUND, name="extra.jsonl")
    assert set(areas(**plain, use_rand_mask=False)) == {512}
    assert set(areas(**plain, use_rand_mask=False, extra_masks_path=lender)) == {256, 512}
    intersected = areas(**plain)
    assert 0 < min(intersected) < max(intersected) == 512
    assert 20 < sum(bool((still.mask == still.mask[0]).all()) for still in samples(path)) < 40  # its own, half the time
    with pytest.raises(UserError, match="no foreground row"):
        areas(use_extra_fg_mask=True)


def test_a_held_out_picture_is_in_no_training_row(annotated):
    data = ImageFolder(annotated(BACKGROUND, BACKGROUND, *[BACKGROUND | {"image": "b.png"}] * 2), size=32)
    assert (len(data.rows.training), data.held_out) == (2, 1)
    assert data.rows.validation[0].source not in {row.source for row in data.rows.training}
    still = data.validation_sample(0)
    assert (still.source[still.mask] == 128).all()
    assert torch.equal(still.source[~still.mask], still.target[~still.mask])


@pytest.mark.parametrize(("at", "starts"), [(0, {0}), (10, set(range(6, 10))), (19, {15})])
def test_the_square_keeps_the_mask_in_reach(at, starts):
    mask, rng = torch.zeros(4, 20, dtype=torch.bool), random.Random(0)
    mask[1, at] = True
    assert {square_around(mask, rng)[1].start for _ in range(40)} == starts
    assert {square_around(mask.T, rng)[0].start for _ in range(40)} == starts


@pytest.mark.parametrize("name", NAMES)
def test_presets_scale_to_any_size(name):
    masks, rng = RandomMasks(preset=name), random.Random(0)
    for size in ((1, 1), (2, 9), (17, 5)):
        assert all(mask.shape == size and mask.any() for mask in (masks.draw(*size, rng) for _ in range(20)))
    small, large = (np.mean([masks.draw(s, s, rng).numpy().mean() for _ in range(150)]) for s in (64, 192))
    assert small == pytest.approx(large, abs=0.07)


def test_preset_files(tmp_path):
    def drawn(text, **settings):
        (path := tmp_path / "random_thin_256.yaml").write_text(text)
        return RandomMasks(preset=path, **settings).draw(64, 64, random.Random(0))

    text = (FOLDER / "thin_256.yaml").read_text()
    inert = "  variants_n: 5\n  segm_proba: 0\nmax_tamper_area: 0.01\ncropping: {out_min_size: 256}\n"
    assert torch.equal(drawn(text + inert), RandomMasks(preset="thin_256").draw(64, 64, random.Random(0)))
    assert torch.equal(drawn(text + "  invert_proba: 1"), ~drawn(text))
    assert 0.4 <= drawn(text, area=(0.4, 0.45)).float().mean() <= 0.45
    assert 0 < drawn(text.replace("irregular", "squares")).sum() < drawn(text).sum()
    for addition, message in (("  segm_proba: 0.1", "set segm_proba to 0"), ("  box_prob: 1", "'box_proba'")):
        with pytest.raises(UserError, match=message):
            drawn(text + addition)
    with pytest.raises(UserError, match="widen area"):
        RandomMasks(preset="thin_512", area=(0.99, 1)).draw(40, 40, random.Random(0))


def test_keys_in_any_case(annotated, tmp_path):
    rows = [
        {"Image": "a.png", "PROMPT": "Background", key: "top.png", "Target": "b.png"} for key in ("Mask", "mask_path")
    ]
    for row in read_annotations(annotated(*rows), "image"):
        assert row[:4] == (tmp_path / "a.png", False, tmp_path / "top.png", tmp_path / "b.png")
    with pytest.raises(UserError, match="a second mask"):
        read_annotations(annotated(rows[0] | {"mask": "left.png"}), "image")


@pytest.mark.parametrize("kind", ["image", "video"])
def test_rows_keep_to_their_split(kind, annotated, monkeypatch, caplog):
    sides = {"a": "train", "b": "val", "left": "test", "top": None, "blank": "dev"}
    path = annotated(*({kind: f"{name}.png", "prompt": "background", "split": side} for name, side in sides.items()))
    if kind == "image":
        found = ImageFolder(path).rows[:2]
    else:
        monkeypatch.setattr(RowClip, "is_usable", lambda self, frames: True)
        found = [[clip.row for clip in side] for side in MaskedVideos(path).split(1)]
    assert [{row.source.stem for row in side} for side in found] == [{"a", "top"}, {"b", "blank"}]
    assert "Left out 1 rows" in caplog.text


def bitmaps(folder, count, first=0):
    """All of one name and size."""
    for number in range(count):
        (folder / f"s{number}").mkdir(exist_ok=True)
        Image.fromarray(pattern(first + number, 16, 16) + number // 64).save(folder / f"s{number}" / "0001.bmp")


def sides(data):
    return [[row.source.parent.name for row in side] for side in data.rows[:2]]


def test_held_out_pictures_are_known_by_their_content(tmp_path):
    bitmaps(tmp_path, 10)
    training, held_out = sides(first := ImageFolder(tmp_path, validation=0.3))
    assert (len(training), held_out) == (7, ["s6", "s9", "s0"])
    shutil.copy(tmp_path / "s6" / "0001.bmp", tmp_path / "s1" / "copy.bmp")
    (tmp_path / "s9" / "0001.bmp").rename(tmp_path / "s9" / "renamed.bmp")
    resumed = ImageFolder(tmp_path, validation=0.3)
    resumed.past = first.state_dict()
    assert (sides(resumed), resumed.comparable) == ([training, held_out], True)
    fresh = ImageFolder(tmp_path, validation=0.5).rows
    assert {row.source.read_bytes() for row in fresh.training}.isdisjoint(r.source.read_bytes() for r in fresh[1])


def test_the_inventory_tells_pictures_of_the_same_name_and_size_apart(tmp_path):
    bitmaps(tmp_path, 3)
    before = packed(ImageFolder(tmp_path).inventory())
    bitmaps(tmp_path, 2, first=20)
    assert differences(before, packed(ImageFolder(tmp_path).inventory())) == "2 replaced (0001.bmp, 0001.bmp)"


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("kind", ["image", "video"])
def test_every_marked_row_is_scored(kind, share, annotated, tmp_path):
    bitmaps(tmp_path, 69)
    rows = [{kind: f"s{n}/0001.bmp", "prompt": "background", "split": "val" if n else "train"} for n in range(69)]
    path = annotated(*rows, rows[1] | {"mask": "top.png"})
    if kind == "image":
        found = ImageFolder(path, validation=share).rows[:2]
    else:
        found = MaskedVideos(path, validation=share).split(1)
    assert list(map(len, found)) == [1, 69]


def test_a_removal_row_takes_its_cut(annotated, tmp_path):
    captioned(tmp_path / "a.mp4", 20)
    captioned(tmp_path / "b.mp4", 20, first=30)
    row = {"video": "a.mp4", "target": "b.mp4", "mask": "top.png", "prompt": "background"}
    Image.fromarray(np.mgrid[:48, :64][0] < 9).save(tmp_path / "top.png")
    cuts = (0, 10, "train"), (8, 13, "train"), (10, 15, "val")
    path = annotated(*(row | {"start_frame": first, "End_Frame": end, "split": side} for first, end, side in cuts))
    (training,), (held_out,) = MaskedVideos(path, size=(48, 64)).split(5)
    assert [counter(frame) for shot in training.shots(5) for frame in shot.source] == [*range(10)]
    assert [counter(frame) for shot in held_out.shots(5) for frame in shot.target] == [*range(40, 45)]
    assert training.key != held_out.key
    with pytest.raises(UserError, match=r"line 1.*rising whole numbers"):
        read_annotations(annotated(row | {"start_frame": 9, "end_frame": 3}), "video")


def test_a_run_that_never_read_splits_keeps_its_choice(annotated):
    rows = [BACKGROUND | {"image": f"{name}.png"} for name in ("a", "b", "left", "top")]
    chosen = ImageFolder(annotated(*rows)).rows.validation
    past = {"fps": 16}
    for _ in range(2):
        data = ImageFolder(annotated(*(row | {"split": "val"} for row in rows)))
        data.past = past
        assert (len(data.rows.training), data.rows.validation) == (3, chosen)
        past = data.state_dict()


def test_an_object_s_mask_that_is_nearly_full_warns_once(annotated, tmp_path, caplog):
    Image.fromarray(np.arange(1024).reshape(32, 32) > 9).save(tmp_path / "full.png")
    samples(annotated(BACKGROUND, FOREGROUND | {"mask": "full.png"}), 6)
    assert caplog.text.count("full.png marks 99%") == 1
