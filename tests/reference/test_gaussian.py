"""DMD on Gaussian data has a closed-form answer. This runs the real module under a plain Trainer."""

import itertools

import pytest
import torch
from lightning import Callback, Trainer

from lightning_video import options as o
from lightning_video.core.batches import Chunk, LatentBatch, Text
from lightning_video.regimes import DMDRegime
from tests import stand_ins

MEAN, SPREAD, NEGATIVE_MEAN = 1.5, 0.5, 1.3


def exact_velocity(mean, spread, y, t):
    sigma = t / 1000
    gain = (1 - sigma) * spread**2 / ((1 - sigma) ** 2 * spread**2 + sigma**2)
    return (y - mean - gain * (y - (1 - sigma) * mean)) / sigma


def teacher(p, y, t, text, history):
    return exact_velocity(stand_ins.mean(text), p[0], y, t)


def critic(p, y, t, text, history):
    return exact_velocity(p[0], p[1].exp(), y, t)


def student(p, y, t, text, history):
    """The clean estimate of a stage's first step, at sigma 0.999, is a + b * noise."""
    return (y - p[0] - p[1] * torch.randn_like(y)) / 0.999


class Trace(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index % module.ratio == 0:
            self.values.append(module.networks.network("student").p.detach().clone())


@pytest.mark.parametrize("guidance", [0, 3])
def test_student_reaches_the_guided_distribution(guidance, tmp_path):
    torch.manual_seed(0)
    optim = o.Optim(lr=0.02, betas=(0, 0.999), weight_decay=0, clip=None)
    window, latents, text = o.HistoryWindow(chunk=4, long=1, mid=1), torch.zeros(16, 1, 4, 4, 4), torch.ones(16, 1, 1)
    dmd = DMDRegime(
        student=stand_ins.trained(student, [0, 1], optim),
        critic=stand_ins.trained(critic, [MEAN, torch.tensor(SPREAD).log().item()], optim),
        teacher=stand_ins.frozen(teacher, [SPREAD], tmp_path),
        codec=o.Codec(),
        text=o.TextEncoder(),
        window=window,
        sampler=o.FewStepSampler(pyramid=o.Pyramid(stages=2), steps=(1, 1)),
        teacher_guidance=guidance,
    )
    chunks = [Chunk(latents, window.empty(latents))] * 2
    batch = LatentBatch(
        chunks, Text(MEAN * text, 1), Text(NEGATIVE_MEAN * text, 1), [""] * 16, torch.arange(16), torch.ones(16).bool()
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", max_steps=1500, callbacks=[trace := Trace()], **quiet)

    trainer.fit(dmd, itertools.repeat(batch))

    a, b = torch.stack(trace.values[-50:]).mean(0).tolist()
    assert len(trace.values) == 300
    assert a == pytest.approx(MEAN + guidance * (MEAN - NEGATIVE_MEAN), abs=0.02)
    assert abs(b) == pytest.approx(SPREAD, abs=0.02)
