"""A network's random starting weights, read one tensor at a time so that no rank holds all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_video.backbones.stored import Readers
from lightning_video.core.draws import seed_of

LEAST_DEFERRED = 2**18  # bytes
_ATEN = torch.ops.aten
_FILLS = (_ATEN.uniform_.default, _ATEN.normal_.default)


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_of(*key))
        yield


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


class _Fill(NamedTuple):
    write: Callable[[Tensor], Tensor]
    state: Tensor  # of the generator, before it

    def into(self, x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.state)
            return self.write(x)


class _Deferring(TorchDispatchMode):
    """Notes each random fill of a whole large tensor, and leaves the tensor unwritten, so that it takes no memory.

    The generator moves on as usual, and any other use of the tensor fills it first. So no value changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fills: WeakKeyDictionary[torch.UntypedStorage, _Fill] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FILLS and not kwargs.get("generator") and _is_deferred(x := args[0]):
            settings, dtype = args[1:], x.dtype
            fill = _Fill(lambda into: func(into.view(dtype), *settings), torch.get_rng_state())
            self.fills[x.untyped_storage()] = fill
            fill.write(_bytes(x.nbytes))
            return x
        for x in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and (earlier := self.fills.pop(x.untyped_storage(), None)):
                earlier.into(_bytes(0).set_(x.untyped_storage()))
        return func(*args, **kwargs)

    def read(self, x: Tensor) -> Tensor:
        if (fill := self.fills.get(storage := x.untyped_storage())) is None:
            return x
        values = fill.into(_bytes(storage.nbytes()))
        return values.as_strided(x.shape, x.stride(), x.storage_offset())


def _is_deferred(x: Tensor) -> bool:
    return x.is_cpu and x.is_contiguous() and LEAST_DEFERRED <= x.nbytes == x.untyped_storage().nbytes()


def random_weights(build: Callable[[], nn.Module], *key: int | str) -> Readers:
    """Return readers of the weights that `build` gives under the seed of `key`."""
    with seeded(*key), _Deferring() as deferred:
        state = build().state_dict()
    return {name: partial(deferred.read, value) for name, value in state.items()}
