"""The memory of sCM's derivative at 1 and 10 times the tokens: `python benchmarks/derivative.py`.

The baseline is torch's own forward-mode attention, which holds all the scores at once.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from _measure import DEVICE, peak_mb, reset_peak
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_video import options as o
from lightning_video.backbones import tangents
from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.denoiser import Denoiser

SIZE = o.Wan(num_layers=2, num_attention_heads=2, attention_head_dim=64, ffn_dim=512, text_dim=64)
M_MMAP_THRESHOLD = -3
FRAMES = (2, 20)  # of 16 x 16 tokens


@torch.no_grad()
def all_at_once(network: Any, function: Callable[..., Tensor], at: list[Tensor], along: list[Tensor]) -> Any:
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, at, along))).tangent


def main() -> None:
    if sys.platform == "linux":  # freed tensors go back to the system at once, so that each peak is its own
        ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 2**14)
    backbone, network = backbone_of(SIZE.config()), SIZE.build().to(DEVICE)
    backbone.prepare(network, lean=True)
    text = torch.randn(1, 16, SIZE.text_dim, device=DEVICE)
    velocity = partial(Denoiser(backbone, network, network, None), text=text, history=None)

    def run(derivative: Callable[..., Tensor], frames: int) -> None:
        at = [torch.randn(1, SIZE.in_channels, frames, 32, 32, device=DEVICE), torch.full((1,), 0.5, device=DEVICE)]
        derivative(network, velocity, at, [torch.ones_like(x) for x in at])

    print("| Attention | Tokens | Peak MB |\n|---|--:|--:|")
    for name, derivative in (("In blocks of queries", tangents.derivative), ("All at once", all_at_once)):
        run(derivative, 1)
        for frames in FRAMES:
            reset_peak()
            before = peak_mb()
            run(derivative, frames)
            print(f"| {name} | {256 * frames} | {peak_mb() - before:.0f} |")


if __name__ == "__main__":
    main()
