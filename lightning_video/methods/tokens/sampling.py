"""Sampling frames code by code, and doubling a clip's frame rate by interpolation."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, option
from lightning_video.methods.tokens.attention import Cache
from lightning_video.methods.tokens.layout import Layout, Specials, inputs_of

TEXT_BOOST = 1.4
KMEANS_ROUNDS = 25


@option
class Clusters:
    """Sample a cluster of similar codes first, and then a code within it."""

    count: Count = 500  # the number of k-means clusters of the tokenizer's codebook
    temperature: Positive = 0.89  # multiplies the sampler's temperature within the cluster


@option
class TokenSampler:
    """How a token transformer's codes are sampled. The defaults are CogVideo's for interpolation, without clusters."""

    top_k: Count = 12  # sample from this many of the likeliest codes or clusters; 1 is greedy
    temperature: Positive = 1.05  # divides the logits
    clusters: Clusters | None = None  # sample a cluster before the code; None samples codes directly
    guidance: Positive | None = None  # the classifier-free guidance scale, against the generic caption
    text_boost: NonNegative = TEXT_BOOST  # added to the attention scores of text, where there is no guidance
    suffix: str = ""  # appended to the prompt, such as a space and a style

    def __post_init__(self) -> None:
        if self.guidance is not None and self.text_boost not in (0, TEXT_BOOST):
            raise UserError("text_boost has no effect with guidance; set guidance=null, or remove it")

    def probabilities(self, logits: Tensor, labels: Tensor | None) -> Tensor:
        """The probability of each code, `[B, V]`. `labels` gives each code's cluster, numbered from 0 without gaps."""
        logits = (logits.double() - logits.amax(1, keepdim=True)) / self.temperature
        if self.clusters is None or labels is None:
            return _top_k(logits.softmax(1), self.top_k)
        index, empty = labels.expand_as(logits), logits.new_zeros(len(logits), int(labels.max()) + 1)
        chosen = _top_k(empty.scatter_add(1, index, logits.softmax(1)), self.top_k)
        peaks = empty.scatter_reduce(1, index, logits, "amax", include_self=False)
        inside = ((logits - peaks[:, labels]) / self.clusters.temperature).exp()
        return inside * (chosen / empty.scatter_add(1, index, inside))[:, labels]


def _top_k(mass: Tensor, count: int) -> Tensor:
    values, index = mass.topk(min(count, mass.shape[1]))
    return torch.zeros_like(mass).scatter(1, index, values / values.sum(1, keepdim=True))


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Sample codes by inverse CDF from `uniform`, which is in [0, 1)."""
    total = probabilities.cumsum(1)
    return (total <= uniform[:, None] * total[:, -1:]).sum(1)


def kmeans(vectors: Tensor, count: int) -> Tensor:
    """Return each vector's cluster, numbered without gaps. The result is deterministic."""
    if count >= len(vectors):
        return torch.arange(len(vectors))
    vectors = vectors.double().cpu()
    centres = vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:count]]
    for _ in range(KMEANS_ROUNDS):
        labels = torch.cdist(vectors, centres).argmin(1)
        index = labels[:, None].expand_as(vectors)
        centres = centres.scatter_reduce(0, index, vectors, "mean", include_self=False)
    return torch.as_tensor(labels.unique(return_inverse=True)[1])


class Decoder(NamedTuple):
    """Autoregressive decoding with one transformer."""

    network: Callable[..., Tensor]
    layout: Layout
    ids: Specials

    def frames(
        self,
        texts: Sequence[Sequence[int]],
        given: Tensor,
        choose: Callable[[Tensor, int], Tensor],
        *,
        guides: Sequence[Sequence[int]] = (),
        guidance: float | None = None,
        text_boost: float = 0.0,
    ) -> Tensor:
        """Decode the frames `[B, N, P]` that follow `given`. With none given, decode a first frame spatially only.

        `choose` takes the logits and the number of the step, and returns the codes.
        """
        layout, first, copies = self.layout, not given.shape[1], 1 if guidance is None else 2
        settings = {"cache": Cache(), "text_boost": text_boost, "spatial_only": first}
        texts = texts if guidance is None else [*texts, *guides]
        inputs = inputs_of(texts, given.repeat(copies, 1, 1), () if first else layout.given, layout, self.ids)
        self.network(**inputs._asdict(), **settings)
        slots, codes = layout.slots([0] if first else layout.predicted), list[Tensor]()
        begin = given.new_full((len(given),), self.ids.boi)
        for slot, position in zip(slots.tolist(), layout.positions(slots).to(given.device), strict=True):
            fed = (codes[-1] if slot % layout.area else begin).repeat(copies)[:, None]
            logits = self.network(input_ids=fed, position_ids=position.expand_as(fed), slot=slot, **settings)[:, 0]
            if guidance is not None:
                conditional, unconditional = logits.float().chunk(2)
                logits = unconditional + guidance * (conditional - unconditional)
            codes.append(choose(logits.float(), len(codes)))
        return torch.stack(codes, 1).unflatten(1, (-1, layout.area))


def halvings(first: float, least: float) -> Iterator[float]:
    """Yield the duration of each round of interpolation, halving from `first` down to `least`."""
    while first >= least * (1 - 1e-6):
        yield first
        first /= 2


def doubled(clip: Tensor, gaps: int, fill: Callable[[Tensor], Tensor]) -> Tensor:
    """Interpolate `[B, N, ...]` to `[B, 2N - 1, ...]`. `fill` maps `[B, G, gaps + 1, ...]` to `[B, G, gaps, ...]`.

    Neighbouring groups share their end frames. If the clip does not divide evenly, the last group overlaps more.
    """
    count = clip.shape[1]
    starts = [min(start, count - 1 - gaps) for start in range(0, count - 1, gaps)]
    filled = fill(torch.stack([clip[:, start : start + gaps + 1] for start in starts], 1))
    result = clip.repeat_interleave(2, 1)[:, :-1].clone()
    for group, start in reversed(list(enumerate(starts))):
        result[:, 2 * start + 1 : 2 * (start + gaps) : 2] = filled[:, group]
    return result
