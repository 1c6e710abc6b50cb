"""The tracker against sums that can be done by hand."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_video.training.memory.fakes import AllocationTracker, Fake, NeedsValuesError, replay_without_gradient

SIDE = 2**20  # a square of it takes 4 TB
SQUARE = 4 * SIDE**2


def square(tracker, kind=None):
    return tracker.fake(torch.empty(SIDE, SIDE, device="meta"), kind)


def test_memory_lives_as_long_as_any_view_of_it():
    with AllocationTracker({}) as tracker:
        x = square(tracker)
        row = (x @ x).relu_().t()[0]
        del x
        assert (tracker.peak, tracker.total, row.shape) == (2 * SQUARE, SQUARE, (SIDE,))
        assert row.unsqueeze_(0).shape == (1, SIDE)
        del row
        assert tracker.total == 0


def test_a_share_counts_in_part():
    tracker = AllocationTracker({"frozen": 1 / 8})
    held = square(tracker, "frozen"), square(tracker)
    assert tracker.peak == SQUARE / 8 + SQUARE
    tracker.relabel(held[1], "frozen")
    assert tracker.total == SQUARE / 4


@pytest.mark.parametrize(("recompute", "kept"), [(False, 9), (True, 2)])
def test_a_graph_holds_what_it_saves(recompute, kept):
    def sines(x):
        for _ in range(8):
            x = x.sin()
        return x

    with AllocationTracker({}) as tracker:
        x = square(tracker).requires_grad_()
        y = checkpoint(sines, x, use_reentrant=False) if recompute else sines(x)
        assert tracker.total == pytest.approx(kept * SQUARE)
        y.sum().backward()
        assert tracker.total == pytest.approx(3 * SQUARE)  # x, its gradient and y


def test_small_tensors_keep_their_values_and_large_ones_are_never_made():
    with AllocationTracker({}) as tracker:
        mask = torch.arange(SIDE) % 4 == 0
        assert int(mask.sum()) == SIDE // 4
        large = torch.zeros(SIDE, SIDE)
        assert type(large) is Fake
        assert large[mask].shape == (SIDE // 4, SIDE)
        assert type(mask[:, None] & mask) is Fake
        assert tracker.total == pytest.approx(SQUARE, rel=1e-5)


@pytest.mark.parametrize("read", [lambda x: x[x > 0], lambda x: int(x.argmax()), lambda x: x.numpy()])
def test_what_hangs_on_values_is_refused(read):
    with AllocationTracker({}) as tracker, pytest.raises(NeedsValuesError):
        read(square(tracker))


def test_a_replayed_call_peaks_as_the_first_did_unless_it_fills_a_cache():
    class Network(nn.Module):
        calls = 0

        def forward(self, x, cache=None):
            self.calls += 1
            if cache is not None:
                cache["keys"] = x.cos()
            return x.sin() + x.cos()

    with AllocationTracker({}) as tracker, torch.no_grad():
        replay_without_gradient(network := Network(), tracker)
        x = square(tracker)
        first = network(x)
        assert tracker.peak == 4 * SQUARE
        assert network(x).shape == first.shape
        assert (network.calls, tracker.peak) == (1, 5 * SQUARE)
        caches = [{}, {}]
        for cache in caches:
            network(x, cache=cache)
        assert all(caches)
