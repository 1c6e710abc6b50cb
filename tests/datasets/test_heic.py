"""HEIC photos, in the forms that an iPhone writes."""

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from lightning_video import data
from lightning_video.media import colour
from tests.made_footage import PANELS, pattern, quadrants

EXACT = {"quality": -1, "chroma": 444}


def read(path):
    (frame,) = data.read_video(path).frames.numpy()
    return frame


def test_a_tiled_photo_is_upright_and_is_a_sample(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(pattern(0, 96, 128)).save(tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), tile_size=64)
    (tmp_path / "IMG_1.txt").write_text("a photo")
    assert b"grid" in (tmp_path / "IMG_1.HEIC").read_bytes()
    (sample,) = data.scan(tmp_path).samples
    expected = np.rot90(pattern(0, 96, 128), -1)
    assert read(sample.path).shape == expected.shape
    assert np.abs(quadrants(read(sample.path)) - quadrants(expected)).max() < 4


def test_the_main_picture_is_read_whatever_its_place(tmp_path):
    other, main = Image.new("RGB", (64, 64)), Image.fromarray(pattern())
    other.save(tmp_path / "a.heic", save_all=True, append_images=[main], primary_index=1, **EXACT)
    assert np.abs(read(tmp_path / "a.heic").astype(int) - pattern()).max() <= 2


def test_a_profile_is_applied_as_in_any_other_picture(tmp_path):
    swapped = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = swapped.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    Image.fromarray(pattern()).save(tmp_path / "a.heic", icc_profile=swapped, **EXACT)
    assert np.abs(read(tmp_path / "a.heic")[0, 0].astype(int) - PANELS[0, 0, [1, 0, 2]]).max() <= 3


@pytest.mark.parametrize(
    ("primaries", "transfer", "codes", "expected"),
    [
        (1, 13, (0.8, 0.4, 0.2), (204, 102, 51)),
        (12, 13, (0.9175, 0.2003, 0.1386), (255, 0, 0)),  # sRGB's red, in Display P3
        (colour.BT2020, colour.HLG, (0.38,) * 3, (108,) * 3),  # 18% grey at 26 cd/m², by ITU-R BT.2408
        (colour.BT2020, colour.PQ, (0.38,) * 3, (108,) * 3),
    ],
)
def test_ten_bits_and_stated_colours(primaries, transfer, codes, expected, tmp_path):
    pixels = np.full((64, 64, 3), np.array(codes) * 65535, np.uint16)
    tags = {"color_primaries": primaries, "transfer_characteristics": transfer}
    pillow_heif.from_bytes("RGB;16", (64, 64), pixels.tobytes()).save(tmp_path / "a.heic", **tags, **EXACT)
    assert pillow_heif.open_heif(tmp_path / "a.heic").info["bit_depth"] == 10
    assert np.abs(read(tmp_path / "a.heic")[0, 0].astype(int) - expected).max() <= 3
