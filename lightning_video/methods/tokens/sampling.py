"""Drawing frames code by code, and the rounds in which interpolation doubles a clip's rate."""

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
    """Draw a cluster of similar codes first, and then a code in it."""

    count: Count = 500  # of k-means on the tokenizer's codebook
    temperature: Positive = 0.89  # multiplies the sampler's, inside the cluster


@option
class TokenSampler:
    """How a token transformer's codes are drawn. The defaults are CogVideo's for interpolation, without clusters."""

    top_k: Count = 12  # the likeliest codes, or clusters, that may be drawn; 1 is greedy
    temperature: Positive = 1.05  # divides the logits
    clusters: Clusters | None = None  # without them, every code is a cluster of its own
    guidance: Positive | None = None  # the scale with which logits move away from those for the generic caption
    text_boost: NonNegative = TEXT_BOOST  # added to the attention scores of text, where there is no guidance
    suffix: str = ""  # put after the prompt, such as a space and a style

    def __post_init__(self) -> None:
        if self.guidance is not None and self.text_boost not in (0, TEXT_BOOST):
            raise UserError("text_boost has no effect with guidance; set guidance=null, or remove it")

    def probabilities(self, logits: Tensor, labels: Tensor | None) -> Tensor:
        """Of each code, `[B, V]`. `labels` are the codes' clusters, numbered from 0 without gaps."""
        logits = (logits.double() - logits.amax(1, keepdim=True)) / self.temperature
        if self.clusters is None or labels is None:
            return _heaviest(logits.softmax(1), self.top_k)
        index, empty = labels.expand_as(logits), logits.new_zeros(len(logits), int(labels.max()) + 1)
        chosen = _heaviest(empty.scatter_add(1, index, logits.softmax(1)), self.top_k)
        peaks = empty.scatter_reduce(1, index, logits, "amax", include_self=False)
        inside = ((logits - peaks[:, labels]) / self.clusters.temperature).exp()
        return inside * (chosen / empty.scatter_add(1, index, inside))[:, labels]


def _heaviest(mass: Tensor, count: int) -> Tensor:
    values, index = mass.topk(min(count, mass.shape[1]))
    return torch.zeros_like(mass).scatter(1, index, values / values.sum(1, keepdim=True))


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The code at which the running sum passes each value of U[0, 1)."""
    total = probabilities.cumsum(1)
    return (total <= uniform[:, None] * total[:, -1:]).sum(1)


def kmeans(vectors: Tensor, count: int) -> Tensor:
    """A cluster for each vector, numbered without gaps. The same vectors always give the same clusters."""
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
    """One transformer, ready to write frames."""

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
        """The predicted frames `[B, N, P]`, after `given` ones. With none given, a first frame by space alone.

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
                own, generic = logits.float().chunk(2)
                logits = generic + guidance * (own - generic)
            codes.append(choose(logits.float(), len(codes)))
        return torch.stack(codes, 1).unflatten(1, (-1, layout.area))


def halvings(first: float, least: float) -> Iterator[float]:
    """The duration of each round of interpolation: the span of one group."""
    while first >= least * (1 - 1e-6):
        yield first
        first /= 2


def doubled(clip: Tensor, gaps: int, fill: Callable[[Tensor], Tensor]) -> Tensor:
    """`[B, N, ...]` frames as `[B, 2N - 1, ...]`. `fill` turns `[B, G, gaps + 1, ...]` into `[B, G, gaps, ...]`.

    Groups share their end frames. Where they do not come out even, the last one reaches further back.
    """
    count = clip.shape[1]
    starts = [min(start, count - 1 - gaps) for start in range(0, count - 1, gaps)]
    filled = fill(torch.stack([clip[:, start : start + gaps + 1] for start in starts], 1))
    result = clip.repeat_interleave(2, 1)[:, :-1].clone()
    for group, start in reversed(list(enumerate(starts))):
        result[:, 2 * start + 1 : 2 * (start + gaps) : 2] = filled[:, group]
    return result
