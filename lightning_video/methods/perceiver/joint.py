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
    """Of every pair, in float32."""
    with torch.autocast(inputs.device.type, enabled=False):
        return F.normalize(inputs.float(), dim=-1) @ F.normalize(targets.float(), dim=-1).T


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean over the labelled rows, and 0 if there is none. `labels` are numbers, or rows of probabilities."""
    if labels.ndim == 2:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    total = F.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum", label_smoothing=smoothing)
    return total / (labels != UNLABELLED).sum().clamp(min=1)


def contrastive(logits: Tensor, smoothing: float) -> Tensor:
    """Both directions, summed. Row i belongs with column i."""
    labels = torch.arange(len(logits), device=logits.device)
    return cross_entropy(logits, labels, smoothing) + cross_entropy(logits.T, labels, smoothing)


def drawn_labels(scores: Tensor, uniform: Tensor) -> Tensor:
    """A target of each row, in proportion to its score."""
    sums = scores.cumsum(1)
    labels = (sums <= uniform[:, None] * sums[:, -1:]).sum(1)
    return torch.where(labels < scores.shape[1], labels, UNLABELLED)


def mixed_targets(one_hot: Tensor, share: float, smoothing: float) -> Tensor:
    """Each row keeps `share`, and takes the rest from its partner."""
    smooth = (1 - smoothing) * one_hot + smoothing / one_hot.shape[1]
    return share * smooth + (1 - share) * smooth.flip(0)


@option
class Mixup:
    """Mixes each picture or clip of a batch with another, by blending them or by pasting a box."""

    mixup_alpha: NonNegative = 0.8  # of the Beta distribution of a blend's share; 0 for no blending
    cutmix_alpha: NonNegative = 1.0  # the same for a pasted box
    probability: Probability = 1.0  # that a batch is mixed
    cutmix_share: Probability = 0.5  # of mixed batches, if both kinds are on

    def __post_init__(self) -> None:
        if not self.mixup_alpha and not self.cutmix_alpha:
            raise UserError("mixup_alpha and cutmix_alpha are both 0, so nothing would be mixed; set mixup=null")

    def __call__(self, pixels: Tensor, stream: random.Random) -> tuple[Tensor, float]:
        """The mixed batch, and the share of each sample that is its own. Sample i is paired with B - 1 - i."""
        if stream.random() >= self.probability:
            return pixels, 1.0
        if not self.cutmix_alpha or (self.mixup_alpha and stream.random() >= self.cutmix_share):
            share = stream.betavariate(self.mixup_alpha, self.mixup_alpha)
            return share * pixels + (1 - share) * pixels.flip(0), share
        ratio, spans = math.sqrt(1 - stream.betavariate(self.cutmix_alpha, self.cutmix_alpha)), []
        for side in pixels.shape[-2:]:
            centre, half = stream.randrange(side), int(side * ratio) // 2
            spans.append(slice(max(centre - half, 0), centre + half))
        mixed, box = pixels.clone(), pixels[..., spans[0], spans[1]]
        mixed[..., spans[0], spans[1]] = box.flip(0)
        return mixed, 1 - box.numel() / pixels.numel()


@option
class Masking:
    """How whole words are hidden for the masked language model."""

    probability: Probability = 0.15  # that a word is chosen
    hidden: Probability = 0.8  # the share of chosen words that become SPE
    replaced: Probability = 0.1  # the share that become random tokens; the rest stay

    def __post_init__(self) -> None:
        if self.hidden + self.replaced > 1:
            raise UserError(f"hidden={self.hidden} and replaced={self.replaced} add up to more than 1; lower one")

    def __call__(
        self, words: Sequence[Sequence[int]], stream: random.Random, *, eot: int, spe: int, vocabulary: int
    ) -> tuple[list[int], list[int]]:
        """The corrupted ids and their labels, given the pieces of each word. An EOT is never chosen."""
        ids, labels = list[int](), list[int]()
        for pieces in words:
            chosen, how = stream.random() < self.probability and eot not in pieces, stream.random()
            labels += pieces if chosen else [UNLABELLED] * len(pieces)
            if chosen and how < self.hidden + self.replaced:
                pieces = [spe if how < self.hidden else stream.randrange(vocabulary) for _ in pieces]
            ids += pieces
        return ids, labels
