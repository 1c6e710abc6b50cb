"""Reading the reference values' tensor encodings, and replaying their recorded draws."""

import functools
import json
import math
import zlib
from types import SimpleNamespace

import torch

from lightning_video.backbones.architecture import Stock
from lightning_video.core.batches import History, Text
from lightning_video.core.draws import Draws
from lightning_video.options import HistoryWindow
from tests.lean import denoiser_for, make_lean


@functools.cache
def _read(path):
    return json.loads(path.read_text())


def load(config, name):
    return _read(config.getoption("--reference-dir") / f"{name}.json")


def fill(shape, key, scale):
    n = torch.arange(math.prod(shape)) + 977 * key
    return (scale * (((31 * n * n + 17 * n + key) % 10007).double() / 5003 - 1)).float().view(shape)


def tensor(value):
    if "fill" in value:
        return fill(**value["fill"])
    if "wave" in value:
        k, i = value["wave"], torch.arange(math.prod(value["shape"]), dtype=torch.float64)
        return (math.sqrt(2) * torch.sin(k + (0.61 + 0.173 * k) * i + 0.011 * i**2)).view(value["shape"])
    return torch.tensor(value["data"]).view(value["shape"])


def close(actual, expected, atol=1e-5, rtol=0.0):
    expected = tensor(expected) if isinstance(expected, dict) else torch.tensor(expected, dtype=torch.float64)
    actual = torch.as_tensor(actual, dtype=torch.float64).detach()
    torch.testing.assert_close(actual.flatten(), expected.double().flatten(), atol=atol, rtol=rtol)


def window_of(sizes, chunk):
    return HistoryWindow(chunk=chunk, **dict(zip(("long", "mid", "short"), sizes, strict=True)))


def history_of(anchor, frames):
    joined = torch.cat([anchor, frames], 2)
    return History(joined, torch.ones(len(joined), joined.shape[2], dtype=torch.bool))


def as_text(rows):
    return Text.padded(rows, rows.shape[1])


def text_of(group):
    text = tensor(group["text"])
    return as_text(text * (torch.arange(text.shape[1]) < torch.tensor(group["text_lengths"])[:, None])[..., None])


def denoiser_of(group, chunk, overrides=()):
    network = Stock(
        {"_class_name": "HeliosTransformer3DModel", **group["config"], **dict(overrides)}, "transformer"
    ).build()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            key = group["weight_key"] + zlib.crc32(name.encode()) % 1000
            offset = name.endswith(("norm_q.weight", "norm_k.weight", "norm2.weight"))
            parameter.copy_(fill(parameter.shape, key, group["weight_scale"]) + offset)
    make_lean(network)
    return denoiser_for(network, window_of(group["history_sizes"], chunk))


def check_gradient_norms(network, expected):
    for name, norm in expected.items():
        close(network.get_parameter(name).grad.norm(), norm, atol=5e-4)


class Replay(Draws):
    """Hands out recorded draws in order, and checks that each has the shape that is asked for."""

    device = "cpu"

    def __init__(self, normal=(), uniform=(), blocks=(), integers=(), beta=(), shared=()):
        self.queues = {"normal": normal, "uniform": uniform, "blocks": blocks, "integers": integers, "beta": beta}
        self.queues = {name: list(values) for name, values in self.queues.items()} | {"shared": list(shared)}
        self.shared = SimpleNamespace(randrange=lambda count: self.queues["shared"].pop(0), random=lambda: 0.0)

    def _next(self, name, shape):
        value = self.queues[name].pop(0)
        if not isinstance(value, torch.Tensor):
            value = tensor(value) if isinstance(value, dict) else torch.tensor(value, dtype=torch.float64)
        assert value.shape[1:] == tuple(shape), f"{name} draw of {tuple(shape)}, recorded {tuple(value.shape[1:])}"
        return value

    def normal(self, *shape):
        return self._next("normal", shape)

    def uniform(self, *shape):
        return self._next("uniform", shape)

    def blocks(self, x, gamma):
        return self._next("blocks", x.shape[1:])

    def integers(self, count):
        return self._next("integers", ()).long()

    def beta(self, a, b):
        return self._next("beta", ())

    def branch(self, name):
        return self

    def used_up(self):
        return not any(self.queues.values())
