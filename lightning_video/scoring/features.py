"""Metrics that use a network, which may be any callable. A video is `[B, 3, T, H, W]` in [-1, 1]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_kernel

from lightning_video.core.errors import UserError
from lightning_video.scoring.base import ClipMetric, check_video, joined

Features = Callable[[Tensor], Tensor]  # a video to [B, D]
Judge = Callable[[Tensor, Sequence[str]], Tensor]  # a video and its captions to [B]


class _Shared:
    """Keeps a network out of a metric's copies, and out of the checkpoints of the module that holds the metric."""

    def __init__(self, call: Callable[..., Tensor]) -> None:
        self.call = call

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shared":
        return self


class _Distance(Metric):
    higher_is_better = False
    full_state_update = False
    real: list[Tensor]
    generated: list[Tensor]
    width: Tensor

    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features = _Shared(features)
        self.add_state("real", [], "cat")
        self.add_state("generated", [], "cat")
        self.add_state("width", torch.tensor(0), "max")

    @torch.no_grad()
    def update(self, video: Tensor, real: bool) -> None:
        check_video(video)
        if len(video):
            features = self.features.call(video).float().to(self.device)
            (self.real if real else self.generated).append(features.flatten())
            self.width = self.width.new_tensor(features.shape[1])

    def _sets(self) -> tuple[Tensor, Tensor]:
        real, generated = (joined(rows).double().view(-1, int(self.width) or 1) for rows in (self.real, self.generated))
        if min(len(real), len(generated)) < 2:
            raise UserError(
                f"{type(self).__name__} has {len(real)} real clips and {len(generated)} others; give 2 or more of each "
                "(a run holds out the share data.validation), or evaluate without a backbone"
            )
        return real, generated


class FrechetDistance(_Distance):
    """`update(video, real)`: the Fréchet distance between Gaussians fitted to the features of two sets of clips.

    It is not FVD, which is this distance on one particular network. It is too high for small sets, so compare only
    figures from sets of the same sizes.
    """

    def compute(self) -> Tensor:
        real, generated = self._sets()
        given: Any = nn.Identity()
        given.num_features = real.shape[1]
        stock = FrechetInceptionDistance(given, sync_on_compute=False).to(real.device)
        stock.update(real, real=True)
        stock.update(generated, real=False)
        return stock.compute().clamp(min=0)


class KernelDistance(_Distance):
    """`update(video, real)`: the squared maximum mean discrepancy of features, under the cubic kernel of KID.

    The estimate is unbiased, so it suits small sets and may fall below 0. It uses every clip, and no random subsets.
    """

    def compute(self) -> Tensor:
        def within(x: Tensor) -> Tensor:
            return poly_kernel(x, x).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1))

        real, generated = self._sets()
        return within(real) + within(generated) - 2 * poly_kernel(real, generated).mean()


class PerceptualDistance(ClipMetric):
    """`update(video, target)`: LPIPS (Zhang et al., 2018) without its learned weights, on any `layers`.

    `layers` maps a clip to tensors `[..., channels]`, as `VideoFeatures.layers` does. Their vectors are scaled to unit
    length, and the mean squared distances of all layers are added.
    """

    higher_is_better = False

    def __init__(self, layers: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.layers = _Shared(layers)

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        ours, true = ([F.normalize(x.float(), dim=-1) for x in self.layers.call(each)] for each in (clip, *more))
        return torch.stack([(a - b).square().sum(-1).mean() for a, b in zip(ours, true, strict=True)]).sum()


class TextSimilarity(ClipMetric):
    """`update(video, captions)`: the mean of what `judge(video, captions)` gives each clip, such as a cosine."""

    higher_is_better = True

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.judge = _Shared(judge)

    def update(self, video: Tensor, captions: Sequence[str]) -> None:
        super().update(video, captions)

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        (caption,) = more
        return self.judge.call(clip[None].float(), [caption])[0].float().to(clip.device)
