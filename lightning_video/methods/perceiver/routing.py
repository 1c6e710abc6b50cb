"""Choosing experts (Uni-Perceiver-MoE, arXiv 2206.04674)."""

import math
from typing import Literal

import torch
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Whole, option

_EVERY = {"odd": 2, "four": 4, "all": 1}


@option
class Capacity:
    """The most tokens of a segment that one expert takes. The words and queries of a caption are never dropped."""

    training: Positive = 3.0  # the capacity factor in training, as a multiple of an expert's even share
    evaluation: Positive = 4.0  # the capacity factor in evaluation
    least: Whole = 4  # the least capacity, in tokens
    priority: bool = True  # keep the tokens of highest weight, and not the first ones

    def kept(self, weights: Tensor, valid: Tensor, top_k: int, training: bool) -> Tensor:
        """Zero the entries of `weights` `[tokens, experts]` that exceed an expert's capacity."""
        factor = self.training if training else self.evaluation
        most = max(self.least, math.ceil(factor * top_k * int(valid.sum()) / weights.shape[1]))
        weights = weights * valid[:, None]
        claims = weights if self.priority else (weights > 0).float()
        return weights * (claims.argsort(dim=0, descending=True, stable=True).argsort(0) < most)


@option
class Experts:
    """A mixture of experts: several linear layers in place of one, of which a gate chooses a few."""

    count: Count = 8  # experts in each such layer
    top_k: Count = 2  # how many are chosen
    routing: Literal["attribute", "modality", "task", "token", "context"] = "attribute"  # the gate's input
    replaces: Literal["attention", "mlp", "both"] = "both"  # the linear layers of a block that become experts
    location: Literal["odd", "four", "all"] = "odd"  # blocks 0, 2, 4, ...; blocks 0, 4, 8, ...; or every block
    start: Whole = 0  # the first block that may have experts
    end: Count | None = None  # experts stop before this block
    noise: Literal["normal", "gumbel", "jitter"] | None = "normal"  # the gate's noise in training
    noise_std: NonNegative = 1.0  # the scale of normal and gumbel noise
    attribute_gelu: bool = False  # a GELU after the embedding of the attributes
    share_mlp_choice: bool = True  # the MLP's second layer reuses the experts of its first
    merge: bool = True  # where a whole segment takes the same experts, add up their weights and not their outputs
    capacity: Capacity | None = None  # for token and context routing

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise UserError(f"top_k={self.top_k} is more than count={self.count}; lower it")
        for name, idle, cause in (
            ("capacity", self.capacity is not None and not self.each_token, "routing"),
            ("merge", not self.merge and self.each_token, "routing"),
            ("attribute_gelu", self.attribute_gelu and self.routing != "attribute", "routing"),
            ("noise_std", self.noise_std != 1 and self.noise in (None, "jitter"), "noise"),
            ("share_mlp_choice", not self.share_mlp_choice and self.replaces == "attention", "replaces"),
        ):
            if idle:
                raise UserError(f"{name} has no effect with {cause}={getattr(self, cause)}; remove it")

    @property
    def each_token(self) -> bool:
        return self.routing in ("token", "context")

    def blocks(self, layers: int) -> list[int]:
        return [n for n in range(self.start, min(layers, self.end or layers)) if n % _EVERY[self.location] == 0]

    def noise_from(self, uniform: Tensor) -> Tensor:
        """Turn uniform draws into the noise that is added to the gate's logits."""
        uniform = uniform.clamp(1e-7, 1 - 1e-7)
        if self.noise == "normal":
            return torch.special.ndtri(uniform) * self.noise_std / self.count
        return -self.noise_std * (-uniform.log()).log()

    def choose(self, logits: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each expert's weight, 0 unless it is chosen, and its probability.

        A single weight is not renormalised, or the gate would get no gradient.
        """
        noisy = logits if noise is None else logits + noise
        probabilities = (noisy if self.noise == "normal" else logits).softmax(-1)
        weights = probabilities * torch.zeros_like(logits).scatter(-1, noisy.topk(self.top_k).indices, 1.0)
        return weights / weights.sum(-1, keepdim=True) if self.top_k > 1 else weights, probabilities


def routing_stats(weights: Tensor, probabilities: Tensor, tokens: Tensor) -> Tensor:
    """The balance loss, the importance loss and each expert's usage. `tokens` counts the tokens of each row."""
    share, count = tokens / tokens.sum(), weights.shape[1]
    mean = share @ probabilities
    first = share @ torch.zeros_like(weights).scatter(-1, weights.argmax(-1, keepdim=True), 1.0)
    usage = share @ (weights > 0).float()
    losses = count * (first * mean).sum(), mean.var(correction=0) / mean.mean() ** 2
    return torch.cat([torch.stack(losses), usage / usage.sum()])
