"""Removal on pictures as people save them."""

import shutil

import numpy as np
from PIL import Image, ImageCms

from tests.tiny import FOOTAGE, command

SAMPLES = FOOTAGE / "masks"


def test_each_picture_s_mask_is_read_by_its_own_rule(tmp_path):
    names = ("plain.png", "zero_one.png", "alpha.png")
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        for name in names:
            shutil.copy(SAMPLES / folder / name, tmp_path / folder)
    line = [f"input={tmp_path}/images", f"mask={tmp_path}/masks", f"output={tmp_path}/out", "steps=1"]
    command("generate", "run=starter:removal_image", *line)
    for name in names:
        before, after = (np.array(Image.open(tmp_path / each / name).convert("RGB")) for each in ("images", "out"))
        assert 0.05 < (before != after).any(2).mean() < 0.3


def test_a_picture_keeps_its_values_and_its_colour_profile(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    profile[red], profile[green] = profile[green], profile[red]
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png", icc_profile=bytes(profile))
    line = ["run=starter:removal_image", f"input={tmp_path}/in.png", f"mask={SAMPLES}/masks/plain.png", "steps=1"]
    command("generate", *line, f"output={tmp_path}/out.png")
    result = Image.open(tmp_path / "out.png")
    assert result.info["icc_profile"] == profile
    assert (np.array(result) == pixels).all(2).mean() > 0.7


def test_generate_never_overwrites_its_input(tmp_path, refusal):
    clip = shutil.copy(FOOTAGE / "clips" / "plain_bt709.mp4", tmp_path)
    assert "would be lost" in refusal("generate", "run=starter:ldr", f"input={clip}", f"output={clip}")
