"""Retrieval over a whole validation set."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.retrieval import RetrievalHitRate
from torchmetrics.utilities import dim_zero_cat

from lightning_video.core.draws import seed_of
from lightning_video.methods.perceiver.joint import cosines

RANKS = (1, 5, 10)


def _recalls(scores: Tensor, relevant: Tensor, name: str) -> dict[str, Tensor]:
    """Recall at each of `RANKS`, with a query in each row. Only the top candidates are passed to the metric."""
    best = scores.topk(min(max(RANKS), scores.shape[1])).indices
    order = torch.arange(best.shape[1], 0, -1, device=best.device).expand_as(best) / best.shape[1]
    queries, found = torch.arange(len(best), device=best.device)[:, None].expand_as(best), {}
    for rank in RANKS:
        metric = RetrievalHitRate(top_k=rank, sync_on_compute=False)
        metric.update(order, relevant.gather(1, best), queries)
        found[f"{name}_r{rank}"] = 100 * metric.compute()
    return found | {f"{name}_rmean": torch.stack(list(found.values())).mean()}


class Recall(Metric):
    """Recall in per cent, from pictures or clips to texts and back, and the cosines' typical value and spread.

    Equal captions are one candidate, which is right for every item that has it. Where no candidate is wrong, any
    model would score 100, so there are no scores.
    """

    full_state_update = False
    visual: list[Tensor]
    text: list[Tensor]
    counts: list[Tensor]
    keys: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        for name in ("visual", "text", "counts", "keys"):
            self.add_state(name, [], "cat")

    def update(self, visual: Tensor, text: Tensor, captions: Sequence[Sequence[str]]) -> None:
        """`text` holds the features of every item's `captions`, concatenated in order."""
        keys = [seed_of(caption) for own in captions for caption in own]
        self.visual.append(visual)
        self.text.append(text)
        self.counts.append(torch.tensor(list(map(len, captions)), dtype=torch.long, device=visual.device))
        self.keys.append(torch.tensor(keys, dtype=torch.long, device=visual.device))

    def compute(self) -> dict[str, Tensor]:
        visual, text, counts, keys = (dim_zero_cat(x).cpu() for x in (self.visual, self.text, self.counts, self.keys))
        distinct, column = keys.unique(return_inverse=True)
        first = torch.zeros_like(distinct).scatter_reduce(
            0, column, torch.arange(len(keys)), "amin", include_self=False
        )
        scores = cosines(visual, text[first])
        relevant = torch.zeros_like(scores, dtype=torch.bool)
        relevant[torch.repeat_interleave(counts), column] = True
        if relevant.all():
            return {}
        standard = {"cosine_typical": scores[relevant].mean(), "cosine_spread": scores.std(correction=0)}
        return _recalls(scores, relevant, "to_text") | _recalls(scores.T, relevant.T, "from_text") | standard
