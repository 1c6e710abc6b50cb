"""The joint probability of inputs and targets (Uni-Perceiver, arXiv 2112.01522), its losses, and their inputs."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.core.option import NonNegative, Probability, option

LARGEST_SCALE = 100.0
UNLABELLED = -1


def scale_of(log_scale: Tensor) -> Tensor:
    return log_scale.float().exp().clamp(max=LARGEST_SCALE)


def cosines(inputs: Tensor, targets: Tensor) -> Tensor:
    """The cosine similarity of every input with every target, in float32."""
    with torch.autocast(inputs.device.type, enabled=False):
        return F.normalize(inputs.float(), dim=-1) @ F.normalize(targets.float(), dim=-1).T


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean over the labelled rows, or 0 if there are none. `labels` are class indices or probabilities."""
    if labels.ndim == 2:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    total = F.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum", label_smoothing=smoothing)
    return total / (labels != UNLABELLED).sum().clamp(min=1)


def contrastive(logits: Tensor, smoothing: float) -> Tensor:
    """The symmetric InfoNCE loss, summed over both directions. The positives are on the diagonal."""
    labels = torch.arange(len(logits), device=logits.device)
    return cross_entropy(logits, labels, smoothing) + cross_entropy(logits.T, labels, smoothing)


def drawn_labels(scores: Tensor, uniform: Tensor) -> Tensor:
    """Sample one label for each row, in proportion to its scores."""
    sums = scores.cumsum(1)
    labels = (sums <= uniform[:, None] * sums[:, -1:]).sum(1)
    return torch.where(labels < scores.shape[1], labels, UNLABELLED)


def mixed_targets(one_hot: Tensor, share: float, smoothing: float) -> Tensor:
    """Mixup's soft labels: each row keeps `share` and takes the rest from the mirrored row of the batch."""
    smooth = (1 - smoothing) * one_hot + smoothing / one_hot.shape[1]
    return share * smooth + (1 - share) * smooth.flip(0)


@option
class Mixup:
    """Mixup and CutMix: blends each picture or clip of a batch with another, or pastes in a box from it."""

    mixup_alpha: NonNegative = 0.8  # the Beta distribution's parameter for Mixup; 0 turns Mixup off
    cutmix_alpha: NonNegative = 1.0  # the Beta distribution's parameter for CutMix; 0 turns CutMix off
    probability: Probability = 1.0  # the chance that a batch is mixed
    cutmix_share: Probability = 0.5  # the share of mixed batches that use CutMix, if both are on

    def __post_init__(self) -> None:
        if not self.mixup_alpha and not self.cutmix_alpha:
            raise UserError("mixup_alpha and cutmix_alpha are both 0, so nothing would be mixed; set mixup=null")

    def __call__(self, pixels: Tensor, rng: random.Random) -> tuple[Tensor, float]:
        """Return the mixed batch, and the share that each sample keeps. Sample i is paired with sample B - 1 - i."""
        if rng.random() >= self.probability:
            return pixels, 1.0
        if not self.cutmix_alpha or (self.mixup_alpha and rng.random() >= self.cutmix_share):
            share = rng.betavariate(self.mixup_alpha, self.mixup_alpha)
            return share * pixels + (1 - share) * pixels.flip(0), share
        ratio, spans = math.sqrt(1 - rng.betavariate(self.cutmix_alpha, self.cutmix_alpha)), []
        for side in pixels.shape[-2:]:
            centre, half = rng.randrange(side), int(side * ratio) // 2
            spans.append(slice(max(centre - half, 0), centre + half))
        mixed, box = pixels.clone(), pixels[..., spans[0], spans[1]]
        mixed[..., spans[0], spans[1]] = box.flip(0)
        return mixed, 1 - box.numel() / pixels.numel()


@option
class Masking:
    """Whole-word masking for the masked language model."""

    probability: Probability = 0.15  # the chance that a word is chosen
    hidden: Probability = 0.8  # the share of chosen words that become SPE
    replaced: Probability = 0.1  # the share that become random tokens; the rest stay

    def __post_init__(self) -> None:
        if self.hidden + self.replaced > 1:
            raise UserError(f"hidden={self.hidden} and replaced={self.replaced} add up to more than 1; lower one")

    def __call__(
        self, words: Sequence[Sequence[int]], rng: random.Random, *, eot: int, spe: int, vocabulary: int
    ) -> tuple[list[int], list[int]]:
        """Return the corrupted ids and their labels, given each word's tokens. EOT is never chosen."""
        ids, labels = list[int](), list[int]()
        for pieces in words:
            chosen, how = rng.random() < self.probability and eot not in pieces, rng.random()
            labels += pieces if chosen else [UNLABELLED] * len(pieces)
            if chosen and how < self.hidden + self.replaced:
                pieces = [spe if how < self.hidden else rng.randrange(vocabulary) for _ in pieces]
            ids += pieces
        return ids, labels
