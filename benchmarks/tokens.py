"""The token transformer's cache against none, and its windows against a dense mask: `python benchmarks/tokens.py`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import lightning_video as lv
from lightning_video.core.demo import CAPTIONS
from lightning_video.methods.tokens.attention import TEMPORAL, FullAttention
from lightning_video.methods.tokens.layout import INTERPOLATION, Layout
from lightning_video.methods.tokens.sampling import Decoder

sys.path.append(str(Path(__file__).parents[1]))
from tests.methods.tokens.tiny import greedy, without_cache

PUBLISHED = Layout(64, (20, 20), 5, 512, INTERPOLATION, 10)
HEADS, HEAD_WIDTH = 48, 64


def timed(work: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The least of three times."""
    times = []
    for _ in range(3):
        start, result = time.process_time(), work()
        times.append(time.process_time() - start)
    return min(times), result


@torch.no_grad()
def cache(clips: int) -> float:
    regime = lv.load("starter:tokens").cpu()
    network, words = regime.networks.network("transformer"), regime.words
    texts = [words.duration(regime.durations[0]) + words.encode(caption) for caption in islice(cycle(CAPTIONS), clips)]
    decoder = Decoder(network, network.layout, words.ids)
    first = decoder.frames(texts, torch.empty(clips, 0, network.layout.area, dtype=torch.long), greedy([]))
    cached, codes = timed(lambda: decoder.frames(texts, first, greedy([])))
    plain, same = timed(lambda: without_cache(network, words.ids, texts, first, greedy([])))
    assert torch.equal(codes, same)
    print(f"Batch {clips}: {plain / cached:.1f} times as fast with the cache ({cached:.2f} s, {plain:.2f}).")
    return plain / cached


def held(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    """The MiB of activations that one temporal channel keeps for its backward pass, for one sample."""
    storages: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    length = PUBLISHED.text_length + PUBLISHED.frames * PUBLISHED.area
    qkv = torch.randn(1, length, 3, HEADS, HEAD_WIDTH, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        attend(*qkv.unbind(2))
    return sum(storages.values()) / 2**20


def peak(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    """The most MiB that it holds at once, from its queries, keys and values to their gradient."""
    length = PUBLISHED.text_length + PUBLISHED.frames * PUBLISHED.area
    seed = torch.randn(1, 1, 3, HEADS, HEAD_WIDTH, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        attend(*seed.repeat(1, length, 1, 1, 1).unbind(2)).sum().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return float(max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 2**20)


def windows(layer: int, dropout: float) -> float:
    frames, text = tuple(range(PUBLISHED.frames)), torch.ones(1, PUBLISHED.text_length, dtype=torch.bool)
    slots, project = PUBLISHED.slots(frames), torch.nn.Linear(HEADS * HEAD_WIDTH, 1)
    cells = PUBLISHED.cells(slots, layer)
    mask = torch.cat([text.expand(len(slots), -1), PUBLISHED.attention_mask(slots) & (cells[:, None] == cells)], 1)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q[:, PUBLISHED.text_length :], k, v))
        return project(F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2).flatten(2))

    attention = FullAttention(PUBLISHED, frames, text, dropout=dropout)
    windowed, shares = partial(attention.slots, layer, TEMPORAL, project=project), []
    for name, measure in (("kept", held), ("at the peak", peak)):
        ours, theirs = measure(windowed), measure(dense)
        shares.append(ours / theirs)
        print(
            f"{('Plain', 'Shifted')[layer]} windows, dropout {dropout}, {name}: {shares[-1]:.2f} times the memory of "
            f"a dense mask ({ours:.0f} MiB, {theirs:.0f} MiB)."
        )
    return max(shares) if dropout else shares[0]  # a fused kernel holds no scores, so there the peaks are alike


if __name__ == "__main__":
    speeds = [cache(clips) for clips in (1, 12)]
    shares = [windows(layer, dropout) for dropout in (0.1, 0.0) for layer in (0, 1)]
    if min(speeds) < 3 or max(shares) >= 1:
        sys.exit("The cache is under 3 times as fast, or windows take no less memory than a dense mask.")
