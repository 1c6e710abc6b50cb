"""Convolutional heads that turn the critic's output and features into logits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_video.core.errors import UserError

GROUPS = 32


def head(channels: int, width: int, size: Sequence[int]) -> nn.Sequential:
    """Build a head for inputs of `size` (T, H, W). A downsampling layer is left out if a side is already 1."""
    convolutions = [nn.Conv3d(channels, width, 3, padding=1)]
    for _ in range(2):
        if min(size) >= 2:
            convolutions.append(nn.Conv3d(width, width, 4, stride=2, padding=1))
            size = [side // 2 for side in size]
    convolutions += [nn.Conv3d(width, width, 3, stride=(2, 1, 1), padding=1) for _ in range(2)]
    convolutions.append(nn.Conv3d(width, width, (1, 3, 3), padding=(0, 1, 1)))
    if width == GROUPS and size[0] <= 4 and size[1] * size[2] == 1:
        raise UserError(f"width={width} leaves one value to normalise at this latent size; use 64 or more")
    layers = [layer for conv in convolutions for layer in (conv, nn.GroupNorm(GROUPS, width), nn.SiLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, 1))


class GanHeads(nn.Module):
    def __init__(self, inputs: Sequence[Sequence[int]], width: int) -> None:
        """Build one head for each input shape (C, T, H, W)."""
        super().__init__()
        self.heads = nn.ModuleList(head(channels, width, size) for channels, *size in inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([head(x) for head, x in zip(self.heads, inputs, strict=True)], 1).float()
