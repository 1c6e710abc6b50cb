"""Decoding without the cache, which the tests and the benchmark hold the cache against."""

import torch

from lightning_video.methods.tokens.layout import INTERPOLATION, inputs_of


def greedy(seen):
    """A `choose` that keeps each step's logits in `seen`."""

    def choose(logits, step):
        seen.append(logits)
        return logits.argmax(1)

    return choose


def without_cache(network, ids, texts, given, choose):
    """What `Decoder.frames` gives, by a pass for each slot over the given frames and those begun so far."""
    layout = network.layout
    codes, known, step = given.new_zeros(len(given), layout.frames, layout.area), [*layout.given], 0
    codes[:, known] = given
    for frame in layout.predicted:
        known.append(frame)
        frames = sorted(known) if layout.stage == INTERPOLATION else known
        for place in range(layout.area):
            logits = network(**inputs_of(texts, codes[:, frames], frames, layout, ids)._asdict())
            codes[:, frame, place] = choose(logits[:, frames.index(frame) * layout.area + place], step)
            step += 1
    return codes[:, layout.predicted]


def scrambled(network):
    """Weights so large that every visible token shows in the logits."""
    stream = torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        parameter.data = 0.4 * torch.randn(parameter.shape, generator=stream) + ("ln" in name and "weight" in name)
    return network.double()
