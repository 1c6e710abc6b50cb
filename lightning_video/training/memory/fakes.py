"""Tensors that have a shape and no values, and a tracker of the memory that they would take.

torch's own `FakeTensorMode` makes every tensor fake, so code that reads its noise levels or masks cannot run in it.
Here small tensors stay real until they meet a fake one. Shapes come from torch's meta kernels, once for each kind of
call, which makes identical blocks cheap.
"""

import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_video.backbones.tangents import carries_tangents

MAX_REAL_ELEMENTS = 2**23  # the most elements that a tensor may have and still be computed for real

Kind = Literal[
    "frozen", "trained", "gradients", "optimizer", "averages", "encoders", "activations", "offloaded", "buffers"
]

aten = torch.ops.aten
_META = torch.device("meta")
_UNTOUCHED = (aten.empty.memory_format, aten.empty_strided.default)  # they reserve addresses, and take no memory


class NeedsValuesError(RuntimeError):
    """The code asked for something that shapes alone do not decide."""


class Memory:
    """One allocation, which a tensor shares with its views."""

    __slots__ = ("kind", "size", "tracker")

    def __init__(self, tracker: "AllocationTracker", size: int, kind: Kind) -> None:
        self.tracker, self.size, self.kind = tracker, size, kind
        tracker.add(kind, size)

    def __del__(self) -> None:
        self.tracker.add(self.kind, -self.size)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def _layout(x: Tensor) -> Layout:
    return Layout(x.shape, x.stride(), x.dtype)


class Fake(Tensor):
    """A CPU tensor without values. A number that is read from it is 1, and a condition holds."""

    memory: Memory
    layout_key: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(layout: Layout, memory: Memory) -> "Fake":
        fake: Fake = Tensor._make_wrapper_subclass(Fake, layout.shape, layout.stride, dtype=layout.dtype)
        fake.memory, fake.layout_key = memory, layout
        return fake

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _signature((args, tuple((kwargs or {}).values())), tensors := list[Any]())
        return next(x for x in tensors if type(x) is Fake).memory.tracker.__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fake({list(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        raise NeedsValuesError("it looks at the values that a network has computed")

    def tolist(self) -> Any:
        if not self.is_floating_point() and self.dtype != torch.bool:
            raise NeedsValuesError("it reads whole numbers that a network has computed")
        with no_dispatch():
            return torch.ones(self.shape, dtype=self.dtype).tolist()


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """Return a hashable key of all that decides a call's result shapes. Append its tensors to `tensors`."""
    kind = type(value)
    if kind is Fake:
        tensors.append(value)
        return value.layout_key
    if kind is tuple or kind is list:
        return tuple([_signature(each, tensors) for each in value])
    if kind is float:
        return float
    if isinstance(value, Tensor):
        tensors.append(value)
        return _layout(value)
    return None if kind is torch.Generator else (kind, value)


def _converted(value: Any, convert: Callable[[Any], Any], kind: type) -> Any:
    if isinstance(value, kind):
        return convert(value)
    return type(value)(_converted(each, convert, kind) for each in value) if type(value) in (list, tuple) else value


class Result(NamedTuple):
    """One tensor that a call returns."""

    layout: Layout
    size: int
    source: int | None  # the argument whose memory it shares
    same: bool  # whether it is that argument itself


def _inferred(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    metas: list[Tensor] = []

    def on_meta(x: Tensor) -> Tensor:
        metas.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META))
        return metas[-1]

    def result(x: Tensor) -> Result:
        source = next((n for n, meta in enumerate(metas) if meta.untyped_storage() is x.untyped_storage()), None)
        return Result(_layout(x), x.untyped_storage().nbytes(), source, source is not None and metas[source] is x)

    args, kwargs = _converted(args, on_meta, Tensor), {k: _converted(v, on_meta, Tensor) for k, v in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs["device"] = _META
    try:
        return _converted(func(*args, **kwargs), result, Tensor)
    except NotImplementedError as error:
        raise NeedsValuesError(f"the result of {func} depends on values that a network has computed") from error


_results: dict[Any, Any] = {}


@functools.cache
def _only_writes(func: Any) -> bool:
    """Whether it changes the values of its first argument, and returns that or nothing."""
    name = func.__name__.partition(".")[0]  # that of an operator, such as `__rshift__`, has this ending too
    return name.endswith("_") and func._schema.is_mutable and torch.Tag.inplace_view not in func.tags


def _by_position(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replace real boolean masks with indices, since a meta kernel cannot know how many they select."""
    masks = [x is not None and type(x) is not Fake and x.dtype == torch.bool for x in indices]
    parts = (x.nonzero().unbind(1) if mask and x is not None else [x] for x, mask in zip(indices, masks, strict=True))
    return [x for part in parts for x in part]


class AllocationTracker(TorchDispatchMode):
    """Counts the bytes of the tensors that are made while it is entered, for as long as they live.

    Args:
        shares: The part of each kind that one device holds, if not all.
    """

    def __init__(self, shares: Mapping[str, float]) -> None:
        super().__init__()
        self.shares, self.live, self.total = shares, Counter[str](), 0.0
        self.kind: Kind = "activations"  # the kind that new tensors are counted as
        self._real: dict[int, tuple[Memory, Any]] = {}  # by storage
        self.most_offloaded = 0
        self.restart()

    def restart(self) -> None:
        """Reset the peak to the current total."""
        self.peak, self.at_peak = self.total, dict(self.live)

    def add(self, kind: Kind, size: int) -> None:
        self.live[kind] += size
        self.total += size * self.shares.get(kind, 1)
        if self.total > self.peak:
            self.restart()

    @contextmanager
    def counting(self, kind: Kind) -> Iterator[None]:
        before, self.kind = self.kind, kind
        try:
            yield
        finally:
            self.kind = before

    def fake(self, like: Tensor, kind: Kind | None = None) -> Fake:
        return Fake.of(_layout(like), Memory(self, like.nbytes, kind or self.kind))

    def offloaded(self, like: Tensor) -> Fake:
        """Stand in for a copy to the host."""
        self.most_offloaded = max(self.most_offloaded, self.live["offloaded"] + like.nbytes)
        return self.fake(like, "offloaded")

    def memory_of(self, x: Tensor) -> Memory:
        if type(x) is Fake:
            return x.memory
        storage, real = x.untyped_storage(), self._real
        if (key := id(storage)) not in real:
            real[key] = Memory(self, storage.nbytes(), self.kind), weakref.ref(storage, lambda _: real.pop(key, None))
        return real[key][0]

    def relabel(self, x: Tensor, kind: Kind) -> None:
        memory = self.memory_of(x)
        self.add(memory.kind, -memory.size)
        memory.kind = kind
        self.add(kind, memory.size)

    def _computed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outputs = func(*args, **kwargs)
        _converted(outputs, lambda x: x.is_meta or self.memory_of(x), Tensor)
        return outputs

    def _made(self, result: Result, tensors: list[Tensor]) -> Tensor:
        if result.source is None:
            narrowed = result.layout.dtype == torch.float8_e4m3fn  # a weight, after its layer's call
            return Fake.of(result.layout, Memory(self, result.size, "frozen" if narrowed else self.kind))
        source = tensors[result.source]
        if not result.same:
            return Fake.of(result.layout, self.memory_of(source))
        if type(source) is Fake and source.layout_key != result.layout:  # as by `squeeze_`
            with no_dispatch():
                source.as_strided_(result.layout.shape, result.layout.stride)
            source.layout_key = result.layout
        return source

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.index.Tensor:
            args = args[0], _by_position(args[1])
        tensors: list[Tensor] = []
        key = func, _signature(args, tensors), *kwargs, _signature(tuple(kwargs.values()), tensors)
        if not any(type(x) is Fake for x in tensors):
            small = tensors and _is_small_call(func, tensors)
            made = not tensors and (func in _UNTOUCHED or _is_small(args) or kwargs.get("device") == _META)
            if small or made or func.is_view or kwargs.get("device") == _META:
                return self._computed(func, args, kwargs)
        if func is aten._local_scalar_dense.default:
            return Fake.tolist(args[0].view(()))
        if _only_writes(func):
            return args[0] if func._schema.returns else None
        if kwargs.get("device") == _META:
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device=_META)
        if (results := _results.get(key)) is None:
            results = _results[key] = _inferred(func, args, kwargs)
        if type(results) is Result:
            return self._made(results, tensors)
        return _converted(results, lambda result: self._made(result, tensors), Result)


def _is_small_call(func: Any, tensors: list[Tensor]) -> bool:
    """Whether a call on real tensors is small enough to compute, allowing for broadcasting."""
    if any(x.is_meta for x in tensors):
        return True
    if torch.Tag.pointwise in func.tags and len(tensors) > 1:
        sides = itertools.zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
        return bool(math.prod(map(max, sides)) <= MAX_REAL_ELEMENTS)
    return all(x.numel() <= MAX_REAL_ELEMENTS for x in tensors)


def _is_small(args: Any) -> bool:
    """Whether a factory call, such as `torch.zeros`, makes a tensor that is small enough to be real."""
    return all(torch.Size(each).numel() <= MAX_REAL_ELEMENTS for each in args if isinstance(each, list | tuple))


def _state(value: Any) -> Any:
    """Like `_signature`, but it also looks into mappings and objects, such as a cache that a call is handed."""
    if isinstance(value, dict | list | tuple):
        return [_state(each) for each in (value.values() if isinstance(value, dict) else value)]
    is_plain = isinstance(value, Tensor | nn.Module) or not hasattr(value, "__dict__")
    return _signature(value, []) if is_plain else _state(vars(value))


def replay_without_gradient(network: nn.Module, tracker: AllocationTracker) -> None:
    """Memoise no-grad calls that keep nothing but their result, since a sampler repeats them hundreds of times."""
    forward, seen, modules = network.forward, dict[str, Any](), list(network.modules())
    adapted = [vars(module) for module in modules if "_active_adapter" in vars(module)][:1]

    def replaying(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or carries_tangents():
            return forward(*args, **kwargs)
        state = sum(len(module._forward_hooks) for module in modules), [layer["_active_adapter"] for layer in adapted]
        if (key := repr((_state([args, list(kwargs), kwargs]), state))) in seen:
            rise, outputs = seen[key]
            Memory(tracker, rise, tracker.kind)
            return _converted(outputs, tracker.fake, Tensor)
        before, peak, at_peak = tracker.total, tracker.peak, tracker.at_peak
        tracker.restart()
        outputs = forward(*args, **kwargs)
        rise = round(tracker.peak - before)
        if peak > tracker.peak:
            tracker.peak, tracker.at_peak = peak, at_peak
        _signature(outputs, tensors := list[Any]())
        if {type(x) for x in tensors} == {Fake} and tracker.total - before < 1 + sum(x.memory.size for x in tensors):
            seen[key] = rise, _converted(outputs, lambda x: x.to(_META), Tensor)
        return outputs

    network.forward = functools.update_wrapper(replaying, forward)
