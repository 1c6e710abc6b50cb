import pytest
import torch

from lightning_video.methods.removal import paste
from lightning_video.options import Paste
from tests.reference.loading import close, load


def mask_of(rows):
    return torch.tensor([[cell == "1" for cell in row] for row in rows])


@pytest.fixture
def values(request):
    return load(request.config, "removal")


def test_morphology(values):
    group = values["morphology"]
    for name in ("dilate", "close"):
        for side, expected in group[name].items():
            assert torch.equal(getattr(paste, name)(mask_of(group["mask"]), int(side)), mask_of(expected))


def test_blurred_paste_and_compensation(values):
    group = values["paste"]
    source, fill = (torch.tensor([group[name]], dtype=torch.uint8) for name in ("image", "generated"))
    mask = mask_of(group["mask"])[None]
    assert torch.equal(paste.ring(mask[0]), mask_of(group["ring"]))
    close(paste.colour_offset(source, fill, mask), group["delta"], atol=1e-4)
    close(Paste(kind="blur", dilation=0)(source, fill, mask), group["pasted"], atol=1)
    close(Paste(kind="blur", dilation=0, compensate=True)(source, fill, mask), group["compensated"], atol=1)
