import pytest
import torch

from lightning_video.datasets.demo_world import BallClip
from lightning_video.metrics import FollowsPrompt, StartSpread

CLIPS = [BallClip("judge", number, 1) for number in range(48)]
CAPTIONS = [clip.caption for clip in CLIPS]
TRUE = torch.stack([clip.render(18) for clip in CLIPS])


def with_frame(video, index, frame):
    video = video.clone()
    video[:, :, index] = frame
    return video


WRONG = {
    "frozen": lambda v: v[:, :, :1].expand_as(v),
    "blank": lambda v: torch.full_like(v, -0.8),
    "white": torch.ones_like,
    "noise": lambda v: torch.rand_like(v) * 2 - 1,
    "not a number": lambda v: v * torch.nan,
    "other colour": lambda v: v.roll(1, 1),
    "reversed": lambda v: v.flip(2),
    "sideways": lambda v: v.transpose(3, 4),
    "twice as fast": lambda v: v[:, :, ::2],
    "half as fast": lambda v: v.repeat_interleave(2, 2),
    "two balls": lambda v: torch.maximum(v, v.roll((32, 32), (3, 4))),
    "dim": lambda v: v.clamp(max=0.4),
    "bright background": lambda v: v.clamp(min=-0.45),
    "one frame of a mixed colour": lambda v: with_frame(v, 0, torch.maximum(v, v.roll(1, 1))[:, :, 0]),
    "one blank frame": lambda v: with_frame(v, 11, -0.8),
    "a jump between chunks": lambda v: torch.cat([v[:, :, :9], v[:, :, 9:].roll((6, 6), (3, 4))], 2),
}


def test_true_clips_pass_also_with_grain():
    assert FollowsPrompt()(TRUE, CAPTIONS) == 1
    assert FollowsPrompt()(TRUE + 0.05 * torch.randn_like(TRUE), CAPTIONS) == 1


@pytest.mark.parametrize("fault", WRONG)
def test_wrong_clips_fail(fault):
    assert FollowsPrompt()(WRONG[fault](TRUE), CAPTIONS) == 0


def test_only_the_right_caption_passes():
    assert FollowsPrompt()(TRUE[:1].expand(12, -1, -1, -1, -1), CAPTIONS[:12]) == pytest.approx(1 / 12)


def test_start_spread_sees_a_collapse():
    corners = torch.stack([TRUE[0].roll((y, x), (2, 3)) for y in (0, 32) for x in (0, 32)])
    assert StartSpread()(corners) == 0.25
    assert StartSpread()(corners[[0, 1, 2, 2]]) == 0
