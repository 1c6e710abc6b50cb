"""Mixture-of-experts gates and linear layers."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.methods.perceiver.batches import ROUTES
from lightning_video.methods.perceiver.packing import Layout, Segment
from lightning_video.methods.perceiver.routing import Experts, routing_stats

TABLE_STD = 0.02
JITTER = 0.01


def table(*shape: int, std: float = TABLE_STD) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape))


def xavier(layer: nn.Linear, parts: int = 1) -> None:
    """Xavier-initialise a weight that stacks `parts` matrices, with the fan-out of one of them."""
    bound = (6 / (layer.in_features + layer.out_features // parts)) ** 0.5
    nn.init.uniform_(layer.weight, -bound, bound)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def linear(inputs: int, outputs: int, bias: bool = True, parts: int = 1) -> nn.Linear:
    xavier(layer := nn.Linear(inputs, outputs, bias), parts)
    return layer


class Choice(NamedTuple):
    weights: Tensor  # [tokens or runs, experts]; 0 for those that are not chosen
    runs: list[tuple[int, Hashable]] | None  # for each run that shares a choice: its row count and cache key


class Gate(nn.Module):
    def __init__(self, width: int, inputs: int, experts: Experts, name: str) -> None:
        super().__init__()
        self.experts, self.name = experts, name
        if experts.routing == "attribute":
            self.embed, self.ln = linear(8, width), nn.LayerNorm(width)
        elif experts.routing == "context":
            self.query = table(inputs)
        elif experts.routing != "token":
            self.route_table = table(2 if experts.routing == "modality" else len(ROUTES), width)
        self.router = linear({"token": inputs, "context": 2 * inputs}.get(experts.routing, width), experts.count, False)

    def _key(self, segment: Segment) -> str | int:
        if self.experts.routing == "attribute":
            return segment.attributes
        return int(segment.visual) if self.experts.routing == "modality" else list(ROUTES).index(segment.tokens.route)

    def _router_input(self, x: Tensor, layout: Layout) -> Tensor:
        if self.experts.routing == "token":
            return x.float()
        if self.experts.routing == "context":  # a deep prompt sees only itself
            own, prompts = x.float().tensor_split([sum(layout.rows)])
            return torch.cat([x.float(), torch.cat([layout.pooled(own, self.query, self.name), prompts])], 1)
        keys = list(map(self._key, layout.segments))
        if self.experts.routing != "attribute":
            return self.route_table[torch.tensor(keys, device=x.device)]
        embedded = self.embed(torch.tensor([list(map(float, str(key))) for key in keys], device=x.device))
        return torch.as_tensor(self.ln(F.gelu(embedded) if self.experts.attribute_gelu else embedded))

    def _uniform(self, layout: Layout, rows: int, width: int) -> Tensor:
        if self.experts.each_token:
            drawn = layout.uniform(self.name, width, each_token=True)
            return F.pad(drawn, (0, 0, 0, rows - len(drawn)), value=0.5)
        return torch.stack([s.tokens.shared_uniform(f"{self.name} {s.visual}", width) for s in layout.segments])

    def forward(self, x: Tensor, layout: Layout) -> tuple[Choice, Tensor]:
        """Return the choice of experts and its `routing_stats`. Rows of `x` beyond the layout's are deep prompts."""
        experts, training = self.experts, layout.tokens[0].draws is not None
        with torch.autocast(x.device.type, enabled=False):
            u, noise = self._router_input(x, layout), None
            if training and experts.noise == "jitter":
                u = u * (1 + JITTER * (2 * self._uniform(layout, *u.shape) - 1))
            elif training and experts.noise is not None:
                noise = experts.noise_from(self._uniform(layout, len(u), experts.count))
            weights, probabilities = experts.choose(self.router(u), noise)
            valid = [segment.valid(x.device).flatten() for segment in layout.segments]
            tokens = torch.cat(valid) if experts.each_token else torch.stack([each.sum() for each in valid])
            stats = routing_stats(weights[: len(tokens)], probabilities[: len(tokens)], tokens.float())
        if experts.each_token:
            return self._route_tokens(weights, valid, layout), stats
        return self._route_segments(weights, layout), stats

    def _route_tokens(self, weights: Tensor, valid: list[Tensor], layout: Layout) -> Choice:
        if (capacity := self.experts.capacity) is None:
            return Choice(weights, None)
        *parts, prompts = weights.split([*layout.rows, len(weights) - sum(layout.rows)])
        for index, segment in enumerate(layout.segments):
            if not segment.causal:  # a capacity limit would leak later words to a causal query
                training = segment.tokens.draws is not None
                parts[index] = capacity.kept(parts[index], valid[index], self.experts.top_k, training)
        return Choice(torch.cat([*parts, prompts]), None)

    def _route_segments(self, weights: Tensor, layout: Layout) -> Choice:
        """Route whole segments. Deep prompts use the experts of their batch's first segment."""
        segments, rows = [*range(len(weights)), *layout.firsts], layout.rows + layout.deep
        if not self.experts.merge:
            return Choice(weights[segments].repeat_interleave(torch.tensor(rows, device=weights.device), 0), None)
        return Choice(
            weights[segments], [(n, self._key(layout.segments[s])) for n, s in zip(rows, segments, strict=True)]
        )


class ExpertLinear(nn.Linear):
    """A linear layer with several experts, whose matrices are stacked along the rows of `weight`."""

    def __init__(self, inputs: int, outputs: int, count: int, bias: bool = True, parts: int = 1) -> None:
        super().__init__(inputs, count * outputs, bias)
        xavier(self, count * parts)
        self.count, self.outputs = count, outputs
        self.merged: dict[Hashable, tuple[Tensor, Tensor | None]] | None = None  # a cache, for frozen weights

    def _merged(self, weights: Tensor, key: Hashable) -> tuple[Tensor, Tensor | None]:
        key = key, weights.device
        if self.merged is not None and key in self.merged:
            return self.merged[key]
        with torch.autocast(weights.device.type, enabled=False):
            matrix = (weights @ self.weight.view(self.count, -1).float()).view(self.outputs, -1)
            bias = None if self.bias is None else weights @ self.bias.view(self.count, -1).float()
        if self.merged is not None:
            self.merged[key] = matrix.detach(), None if bias is None else bias.detach()
        return matrix, bias

    def forward(self, x: Tensor, choice: Choice) -> Tensor:  # type: ignore[override]
        """`choice` may have more rows than `x`: those of deep prompts, which only the QKV projection takes."""
        if choice.runs is not None:
            parts = x.tensor_split(torch.tensor([rows for rows, _ in choice.runs]).cumsum(0)[:-1])
            runs = zip(parts, choice.weights, choice.runs, strict=True)
            return torch.cat(
                [F.linear(part, *self._merged(weights, key)) for part, weights, (_, key) in runs if len(part)]
            )
        result = x.new_zeros(len(x), self.outputs, dtype=torch.float32)
        biases = [None] * self.count if self.bias is None else self.bias.chunk(self.count)
        for weights, matrix, bias in zip(
            choice.weights[: len(x)].T, self.weight.chunk(self.count), biases, strict=True
        ):
            (rows,) = weights.nonzero(as_tuple=True)
            result = result.index_add(0, rows, weights[rows, None] * F.linear(x.index_select(0, rows), matrix, bias))
        return result
