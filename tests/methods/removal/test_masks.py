"""Masks as people save them."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

from lightning_video.core.errors import UserError
from lightning_video.data import read_mask
from lightning_video.media.video_out import write_video
from lightning_video.methods.removal.paste import bounds
from lightning_video.methods.removal.request import RemovalRequest
from tests.profiles import FOOTAGE

EXPECTED = json.loads((FOOTAGE / "masks" / "expected.json").read_text())["files"]
SEQUENCE = FOOTAGE / "masks" / "sequence"
HOLE = np.zeros((48, 64), bool)
HOLE[4:18, 6:26] = True


def box_of(mask):
    top, bottom, left, right = bounds(mask)
    return [left, top, right, bottom]


def paired(source, mask):
    return torch.stack([mask for _, mask in RemovalRequest(input=source, mask=mask).edit])


def painted(inside, outside, dtype=np.uint8):
    return Image.fromarray(np.where(HOLE[..., None], inside, outside).astype(dtype).squeeze())


def indexed(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


@pytest.mark.parametrize("name", [name for name, entry in EXPECTED.items() if entry["kind"] == "mask"])
def test_sample_masks(name):
    entry = EXPECTED[name]
    (mask,) = paired(FOOTAGE / entry["image"], FOOTAGE / name)
    assert mask.shape == (entry["height"], entry["width"])
    assert box_of(mask) == pytest.approx(entry["box_xyxy"], abs=entry["box_tol"])
    for read in (mask, read_mask(FOOTAGE / name)):
        assert read.dtype == torch.bool
        assert float(read.float().mean()) == pytest.approx(entry["coverage"], abs=entry["coverage_tol"])


def test_a_sequence_reads_alike_from_a_folder_a_video_and_a_gif(tmp_path):
    entry, masks = EXPECTED["masks/sequence/masks"], read_mask(SEQUENCE / "masks")
    assert masks.shape == (entry["frames"], entry["height"], entry["width"])
    for index, mask in enumerate(masks):
        assert box_of(mask) == list(np.add(entry["box_xyxy"], np.array([1, 0, 1, 0]) * index * entry["box_step_x"]))
    write_video(tmp_path / "masks.mp4", masks[..., None].expand(-1, -1, -1, 3).byte() * 255, 16)
    first, *rest = (indexed(~mask.numpy(), [255, 255, 255, 0, 0, 0, 9, 0, 0]) for mask in masks)
    first.save(tmp_path / "masks.gif", save_all=True, append_images=rest, optimize=False)
    for path in (SEQUENCE / "masks", tmp_path / "masks.mp4", tmp_path / "masks.gif"):
        assert torch.equal(paired(SEQUENCE / "frames", path), masks)


@pytest.mark.parametrize(
    ("name", "codec", "layout"), [("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")]
)
def test_a_black_matte_on_a_transparent_video(name, codec, layout, tmp_path):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, rate=16, width=64, height=48, pix_fmt=layout)
        for alpha in (0, 255):
            frame = av.VideoFrame.from_ndarray(np.array(painted([0, 0, 0, alpha], [0] * 4)), format="rgba")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert np.array_equal(read_mask(tmp_path / name), [np.zeros_like(HOLE), HOLE])


FORMS = {
    "one_bit.png": lambda: Image.fromarray(HOLE),
    "sixteen_bit.png": lambda: painted(40000, 300, np.uint16),
    "sixteen_bit_zero_one.png": lambda: painted(1, 0, np.uint16),
    "float.tif": lambda: painted(0.9, 0.1, np.float32),
    "red.png": lambda: painted([255, 0, 0], [0, 0, 0]),
    "white_on_transparent.png": lambda: painted([255, 255, 255, 255], [255, 255, 255, 0]),
    "grey_and_alpha.png": lambda: painted([0, 200], [0, 100]),
    "constant_alpha.png": lambda: painted([255, 255, 255, 90], [0, 0, 0, 90]),
    "grey_palette.png": lambda: indexed(~HOLE, [255, 255, 255, 0, 0, 0]),
    "palette.gif": lambda: indexed(HOLE, [0, 0, 0, 0, 0, 90]),
    "upper_case.BMP": lambda: painted(255, 0),
    "lossy.webp": lambda: painted(255, 0),
    "cmyk.jpg": lambda: painted(255, 0).convert("CMYK"),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms(name, tmp_path):
    FORMS[name]().save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name)[0], HOLE)
    assert np.array_equal(read_mask(tmp_path / name, invert=True)[0], ~HOLE)


def test_palette_transparency_orientation_and_labels(tmp_path):
    indexed(~HOLE, [0, 0, 0, 9, 0, 0]).save(tmp_path / "clear.png", transparency=1)
    assert np.array_equal(read_mask(tmp_path / "clear.png")[0], HOLE)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(HOLE)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read_mask(tmp_path / "turned.png")[0], HOLE)
    labels = 2 * HOLE + np.roll(HOLE, 20, 0)
    indexed(labels, [0, 0, 0, 128, 0, 0, 0, 128, 0]).save(tmp_path / "objects.png")
    Image.fromarray(labels.astype(np.uint8)).save(tmp_path / "levels.png")
    assert np.array_equal(read_mask(tmp_path / "objects.png")[0], labels > 0)
    for name in ("objects.png", "levels.png"):
        assert np.array_equal(read_mask(tmp_path / name, labels=[2])[0], HOLE)
    with pytest.raises(UserError, match=r"no pixel with labels=\[7\]"):
        read_mask(tmp_path / "objects.png", labels=[7])


def test_one_rule_serves_a_whole_sequence(tmp_path):
    """Alone, the first would be read by its colour as full, and the second as 0 and 1."""
    for name, frames in {
        "alpha": [painted([255] * 3 + [0], [255] * 3 + [0]), painted([255] * 4, [255] * 3 + [0])],
        "levels": [painted(1, 0), painted(255, 0)],
    }.items():
        (folder := tmp_path / name).mkdir()
        for index, frame in enumerate(frames):
            frame.save(folder / f"{index}.png")
        assert np.array_equal(read_mask(folder), [np.zeros_like(HOLE), HOLE])


def test_marks_that_would_be_lost_are_refused_and_blanks_are_not(tmp_path):
    for name, image in {
        "dim.png": painted(60, 0),
        "one.jpg": painted(1, 0),
        "faint.png": painted([0, 60], [0, 0]),
    }.items():
        image.save(tmp_path / name, quality=100)
        with pytest.raises(UserError, match=f"{name} is not blank"):
            read_mask(tmp_path / name)
    painted(0, 0).save(tmp_path / "blank.png")
    assert not read_mask(tmp_path / "blank.png").any()
    (tmp_path / "cut.png").write_bytes((tmp_path / "dim.png").read_bytes()[:60])
    with pytest.raises(UserError, match=r"cut\.png cannot be read"):
        read_mask(tmp_path / "cut.png")


def test_polarity_is_questioned_but_never_guessed(tmp_path, caplog):
    painted(0, 255).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png")[0], ~HOLE)
    assert "91% of the picture as the hole, with its whole border" in caplog.text
    assert "invert=true" in caplog.text


def test_a_thin_line_survives_scaling_down(tmp_path):
    line = np.zeros((480, 640), bool)
    line[:, 333] = True
    Image.fromarray(line).save(tmp_path / "line.png")
    assert box_of(paired(FOOTAGE / "masks/images/plain.png", tmp_path / "line.png")[0]) == [33, 0, 34, 48]


def test_another_shape_or_count_is_refused_with_both_figures(tmp_path):
    for size in ((64, 64), (48, 64), (65, 48)):
        painted(255, 0).resize(size).save(tmp_path / "mask.png")
        with pytest.raises(UserError, match=rf"mask: .* is {size[0]}x{size[1]}, but .* is 64x48"):
            paired(SEQUENCE / "frames", tmp_path / "mask.png")
    with pytest.raises(UserError, match=r"has 21 masks, but .* has 33 frames"):
        paired(FOOTAGE / "clips/plain_bt709.mp4", SEQUENCE / "masks")
    masks = shutil.copytree(SEQUENCE / "masks", tmp_path / "masks")
    (masks / "7.png").rename(tmp_path / "7.png")
    with pytest.raises(UserError, match=r"has 20 masks, but .* has 21 frames \(without a partner: frames/7.png\)"):
        paired(SEQUENCE / "frames", masks)
    (tmp_path / "7.png").rename(masks / "22.png")
    with pytest.raises(UserError, match=r"frames/7.png, masks/22.png"):
        paired(SEQUENCE / "frames", masks)


def test_one_nearly_full_mask_in_a_folder_is_named(tmp_path, caplog):
    for number in range(4):
        (painted(0, 255) if number == 2 else painted(255, 0)).save(tmp_path / f"{number}.png")
    read_mask(tmp_path)
    assert "2.png marks 91% of the picture as the hole" in caplog.text
