"""Stand-ins for weights and random choices, patched in only while memory is estimated."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar
from unittest import mock

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from lightning_video.backbones import stored
from lightning_video.backbones.architecture import Stock, build_on_meta
from lightning_video.backbones.stored import Readers, Stored
from lightning_video.backbones.text import FrozenText
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.engine import networks, offload
from lightning_video.engine.role import Role
from lightning_video.methods.ldr.image_distance import ResNetPyramid, VggFeatures, VggPyramid
from lightning_video.methods.removal.video.condition import RemovalCondition
from lightning_video.training.memory.fakes import AllocationTracker

T = TypeVar("T")


class Extremes:
    """A stand-in for `Draws.shared`, whose every random value and choice falls at one end of its range."""

    def __init__(self) -> None:
        self.high: dict[str, bool] = {}  # by kind of choice
        self.asked: set[str] = set()

    def _is_high(self, kind: str) -> bool:
        self.asked.add(kind)
        return self.high.get(kind, False)

    def random(self) -> float:
        return 1 - 1e-9 if self._is_high("chance") else 0.0

    def betavariate(self, alpha: float, beta: float) -> float:
        return self.random()

    def choice(self, among: Sequence[T]) -> T:
        return among[-1 if self._is_high("pick") else 0]

    def randrange(self, *ends: int) -> int:
        return self.choice(range(*ends))

    def randint(self, low: int, high: int) -> int:
        return self.randrange(low, high + 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(random.Random(0), name)


@cache
def _meta_state(config: str, part: str) -> dict[str, Tensor]:
    values = json.loads(config)
    if values["_class_name"] == RemovalCondition.__name__:
        with torch.device("meta"):
            return dict(RemovalCondition.from_config(values).state_dict())
    part = "still_vae" if values["_class_name"] == "AutoencoderKL" else part
    return dict(build_on_meta(Stock(values, part)).state_dict())


def _fake_weights(fake: Callable[[Tensor], Tensor], source: str, part: str, config: dict[str, Any]) -> Stored:
    """Return fake weights for a frozen model that is not a role, such as a codec."""
    state = _meta_state(json.dumps(config), part) if "_class_name" in config else {}
    return Stored(config, {name: partial(fake, like) for name, like in state.items()})


def _meta_weights(build: Callable[[], nn.Module], *key: Any) -> Readers:
    with init_empty_weights(include_buffers=False):
        return {name: partial(torch.as_tensor, value) for name, value in build().state_dict().items()}


def _meta_start(role: Role, part: str) -> Stored:
    return Stored({}, _meta_weights(role.architecture(part).build))


def _fake_vgg(fake: Callable[[Tensor], Tensor]) -> nn.Module:
    with torch.device("meta"):
        network = VggFeatures()
    network.load_state_dict({name: fake(like) for name, like in network.state_dict().items()}, assign=True)
    return network


def _unknown_resnet(_: ResNetPyramid) -> nn.Module:
    raise UserError("the size of the ResNet is not known before it is loaded")


@contextmanager
def stand_ins(tracker: AllocationTracker, choices: Extremes) -> Iterator[None]:
    """Replace each function that would read, draw or fingerprint weights or copy to the host, and `Draws.shared`."""
    fake = partial(tracker.fake, kind="encoders")
    with ExitStack() as patches:
        for owner, name, replacement in (
            (stored, "read_weights", partial(_fake_weights, fake)),
            (networks, "random_weights", _meta_weights),
            (networks, "stored_weights", _meta_start),
            (offload, "on_host", tracker.offloaded),
            (Stored, "fingerprint", lambda _: ""),
            (FrozenText, "fingerprint", ""),
            (VggPyramid, "load", lambda _: _fake_vgg(fake)),
            (ResNetPyramid, "load", _unknown_resnet),
            (Draws, "shared", choices),
        ):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield
