"""Random weights that are drawn when they are read equal those of a plain build."""

import pytest
import torch
from torch import nn

from lightning_video import options as o
from lightning_video.engine import random_start
from lightning_video.engine.random_start import random_weights, seeded
from tests.lean import SIZE


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled, self.refilled, self.copy, self.tied = (nn.Linear(7, 5) for _ in range(4))
        self.table, self.tied.weight = nn.Embedding(6, 4, padding_idx=1), self.refilled.weight
        self.register_buffer("turned", torch.empty(3, 8).normal_().T[2:])
        self.scaled.weight.data.mul_(3)
        nn.init.normal_(self.refilled.weight, std=0.1)
        nn.init.trunc_normal_(self.scaled.bias)
        self.copy.load_state_dict(self.scaled.state_dict())
        self.last = nn.Parameter(torch.randn(3))


@pytest.mark.parametrize("build", [Awkward, SIZE.build, o.WanVae(base_dim=4, dim_mult=(1, 1, 1)).build])
def test_every_value_is_that_of_a_plain_build(build, monkeypatch):
    monkeypatch.setattr(random_start, "LEAST_DEFERRED", 1)
    with seeded(3, "net"):
        expected = build().state_dict()
    before, readers = torch.get_rng_state(), random_weights(build, 3, "net")
    torch.testing.assert_close({name: read() for name, read in reversed(readers.items())}, expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_large_layer_is_not_written_while_it_is_built():
    def build():
        layer = nn.utils.skip_init(nn.Linear, 512, 256)
        built.append(nn.init.zeros_(layer.weight))
        layer.reset_parameters()
        return layer

    built = []
    assert random_weights(build, 0)["weight"]().all()
    assert not built[0].any()
