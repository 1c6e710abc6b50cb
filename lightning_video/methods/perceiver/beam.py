"""Beam search."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_video.core.option import Count, option

Step = Callable[[int, Tensor, Tensor], Tensor]  # (position, beam parents, last tokens) -> log-probabilities


@option
class BeamSearch:
    """How captions are decoded."""

    beam: Count = 2  # the beam width; 1 is greedy
    length_penalty: float = 0.0  # at the end, a caption's log-probability is divided by its length to this power
    steps: Count = 21  # the most tokens in a caption

    def __call__(
        self, first: Tensor, step: Step, eot: int, keep_going: Callable[[Tensor], bool] = bool
    ) -> tuple[Tensor, Tensor]:
        """Return the best ids `[B, steps]` and their log-probability. `first` `[B, V]` scores the first token.

        `keep_going` gets whether any local beam is unfinished and decides whether to continue, so ranks can agree.
        """
        count, vocabulary = first.shape
        rows = torch.arange(count, device=first.device)[:, None]
        sums, words = first.topk(min(self.beam, vocabulary))
        ids, parents = words[..., None], rows.expand_as(words)
        finished = torch.full_like(first[0], -torch.inf).index_fill(0, words.new_tensor(eot), 0.0)
        for position in range(1, self.steps):
            if not keep_going((words != eot).any()):
                break
            log_probs = step(position, parents.flatten(), words.flatten()).view(*words.shape, vocabulary)
            log_probs = torch.where((words == eot)[..., None], finished, log_probs)
            sums, best = (sums[..., None] + log_probs).flatten(1).topk(words.shape[1])
            beams, words = best // vocabulary, best % vocabulary
            ids, parents = torch.cat([ids[rows, beams], words[..., None]], 2), rows * words.shape[1] + beams
        winner = (sums / ((ids != eot).sum(2) + 1) ** self.length_penalty).argmax(1, keepdim=True)
        padded = torch.nn.functional.pad(ids[rows, winner][:, 0], (0, self.steps - ids.shape[2]), value=eot)
        return padded, sums[rows, winner][:, 0]
