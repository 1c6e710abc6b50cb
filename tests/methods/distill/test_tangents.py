"""sCM's derivative, as a run takes it."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_video.backbones import tangents
from lightning_video.training.memory.fakes import AllocationTracker
from tests.tangents import NOTED, error_of_derivative
from tests.tiny import train

LORA = "lora={rank:4,alpha:8,dropout:0.3}"
BF16 = "trainer.precision=bf16-mixed"
FLOAT8 = ["+regime.student.frozen_dtype=float8", "regime.student.recompute=true"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ([LORA, "regime.student.recompute=true"], 1e-4),
        (["weights=starter:history"], 1e-4),
        (["regime.scm.derivative=difference", BF16], 0.1),
        slow([], 1e-4),
        slow([LORA, "+regime.student.lean=false"], 1e-4),
        slow(["+regime.student.attention_backend=_native_math"], 1e-4),
        slow([LORA, "regime.student.recompute=true", "+regime.student.offload=true"], 1e-4),
        slow(["regime.scm.derivative=time_difference", BF16], 0.1),
        slow([BF16], 0.05),
        slow([LORA, *FLOAT8], 0.15),
    ],
    ids=str,
)
def test_it_agrees_with_float64_differences(settings, tolerance, tmp_path):
    error = error_of_derivative(train("scm", tmp_path, *NOTED, *settings))
    print(f"{settings}: {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize("mask", [None, torch.arange(9) % 3 > 0, torch.arange(9.0)[None] / 4])
@pytest.mark.parametrize("moved", [(0, 1, 2), (0,), (1,), (2,)])
def test_attention_in_blocks_equals_torch_s(mask, moved, monkeypatch):
    monkeypatch.setattr(tangents, "QUERIES", 3)
    torch.manual_seed(0)
    at = tuple(torch.randn(2, 3, rows, 4, dtype=torch.float64) for rows in (7, 9, 9))
    along = [torch.randn_like(x) if index in moved else None for index, x in enumerate(at)]

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, attn_mask=mask if mask is None else mask.view(1, 9), scale=0.7)

    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.func.jvp(attend, at, tuple(0 * x if d is None else d for x, d in zip(at, along, strict=True)))
    torch.testing.assert_close(tangents.derivative(torch.nn.Identity(), attend, at, along), expected[1])


def test_its_memory_grows_with_the_tokens_and_not_with_their_square():
    def peak(tokens):
        tracker = AllocationTracker({})
        inputs = [tracker.fake(torch.empty(1, 12, tokens, 128, device="meta")) for _ in range(6)]
        with tracker:
            tangents.derivative(torch.nn.Identity(), F.scaled_dot_product_attention, inputs[:3], inputs[3:])
        return tracker.peak

    assert peak(10240) < 10.1 * peak(1024)
