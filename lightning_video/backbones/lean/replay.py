"""Selective gradient checkpointing: a recomputed block gets the results of its dearest operations back.

torch's own selective checkpointing cannot leave out an operation whose result nothing reads, and refuses a second
backward pass. Here a result that has been handed back once is computed again.
"""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def is_attention(operation: Any) -> bool:
    """Whether this is a fused attention kernel, of torch or of another library, that returns new tensors."""
    return any(word in operation.name() for word in ("attention", "flash")) and not operation._schema.is_mutable


class Replay(TorchDispatchMode):
    """A stretch of code that runs more than once. Its linear layers are numbered as they run, without adapters.

    Args:
        layers: The layers whose results are kept.
        attention: Whether attention's results are kept.
        unread: A layer whose result the backward pass does not read, and which therefore runs only once.
    """

    def __init__(self, layers: Collection[int] = (), attention: bool = False, unread: int | None = None) -> None:
        super().__init__()
        self.layers, self.attention, self.unread = layers, attention, unread
        self.runs, self.seen = 0, Counter[bool]()
        self.results: dict[tuple[bool, int], Any] = {}

    def running(self) -> AbstractContextManager[Any]:
        self.runs += 1
        self.seen.clear()
        has_work = self.layers or self.attention or (self.runs > 1 and self.unread is not None)
        return self if has_work else nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = func is torch.ops.aten.addmm.default and args[0].ndim == 1
        if not (is_layer or (self.attention and is_attention(func))):
            return func(*args, **kwargs or {})
        key = is_layer, (number := self.seen[is_layer])
        self.seen[is_layer] += 1
        if key in self.results:
            return self.results.pop(key)
        if is_layer and number == self.unread and self.runs > 1:
            return args[1].new_zeros(len(args[1]), len(args[0]))
        result = func(*args, **kwargs or {})
        if self.runs == 1 and (not is_layer or number in self.layers):
            self.results[key] = tree_map_only(Tensor, torch.detach, result)
        return result


class Tape:
    """How one call of a block is recomputed.

    Args:
        feed_forward: One for each slice of the tokens.
        checkpoint: Recomputes each of several slices on its own, so that one at a time holds the hidden layer.
    """

    def __init__(
        self, attention: Replay, text: Replay, feed_forward: list[Replay], checkpoint: Callable[..., Any]
    ) -> None:
        self.attention, self.text, self.feed_forward, self.checkpoint = attention, text, feed_forward, checkpoint
