"""The world that the starters for real footage are trained on."""

from lightning_video.data import PhotoWorld
from lightning_video.diffusion.flow import psnr


def test_no_held_out_clip_resembles_one_that_is_trained_on():
    world = PhotoWorld(clips=10, validation_clips=5, whole=0.5, size=(32, 32))
    training, held_out = ([clip.render(1)[None] for clip in clips] for clips in (world.training, world.validation))
    assert sum(clip.whole for clip in world.training) == 5
    assert max(psnr(one, other) for one in held_out for other in training) < 20
