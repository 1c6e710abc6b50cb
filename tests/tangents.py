"""Noting the derivative that a run takes, and checking it against float64 differences of the stock network."""

from unittest import mock

import torch

from lightning_video import regimes
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.stored import open_weights
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.angles import on_angles
from lightning_video.diffusion.flow import per_sample
from tests.tiny import UNSCORED

# The derivative is noted in the second step, when an adapter is no longer zero.
NOTED = ["regime._target_=tests.tangents.Noting", "steps=2", "checkpoint_every=1", "regime.student.ema=null", UNSCORED]
NOTED += ["regime.student.optim.lr=3e-3", "regime.student.optim.warmup=0"]


class Noting(regimes.SCMRegime):
    def losses(self, batch, role, draws):
        x, history = batch.chunks[0]
        z, flow, tau = draws.like(x).double(), draws.like(x).double(), 0.1 + 1.4 * draws.uniform().double()
        student = on_angles(self.student(batch, history), x.dtype)
        with mock.patch("lightning_video.backbones.tangents.QUERIES", 20):  # the last block is shorter
            change = self.scm.change(self.networks.network("student"), student, z, tau, flow)
        noted = z, tau, flow, batch.text, history, self.denoiser("student").window, change
        torch.save(noted, self.run_dir / f"derivative_{self.global_rank}.pt")
        return super().losses(batch, role, draws)


@torch.no_grad()
def error_of_derivative(run, rank=0, h=1e-7):
    """The largest relative error of any sample."""
    z, tau, flow, text, history, window, change = torch.load(run / f"derivative_{rank}.pt", weights_only=False)
    stored = open_weights(str(RunDir(run).checkpoint_file(1)), "transformer")
    network = Stock(stored.config, "transformer").filled(stored.tensors).double()
    denoiser = Denoiser(backbone_of(stored.config), network, network, window)
    velocity = denoiser.bind(text._replace(rows=text.rows.double()), history._replace(frames=history.frames.double()))
    field, rate = on_angles(velocity, torch.float64), tau.cos() * tau.sin()
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):  # stock's norms and timesteps are in fp32
        ahead, behind = (field(z + d * per_sample(rate) * flow, tau + d * rate) for d in (h, -h))
    expected = ((ahead - behind) / (2 * h)).flatten(1)
    return float(((change.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)).max())
