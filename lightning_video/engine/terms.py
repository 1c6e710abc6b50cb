"""Refusing loss terms that would train nothing, and modules that nothing would train."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from lightning_video.core.errors import UserError
from lightning_video.core.option import joined
from lightning_video.engine.networks import Networks


def outside_roles(value: Any, key: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """Yield each parameter outside the roles that requires a gradient, with the name of its holder."""
    if isinstance(value, Networks):
        return
    if isinstance(value, nn.Module | nn.Parameter):
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        yield from ((key, parameter) for parameter in parameters if parameter.requires_grad)
    elif isinstance(value, Mapping | list | tuple):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from outside_roles(each, joined(key, name))
    elif dataclasses.is_dataclass(value) or (callable(value) and hasattr(value, "__dict__")):
        yield from outside_roles({k: v for k, v in vars(value).items() if isinstance(v, nn.Module)}, key)


def check_untrained(parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    for name, parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = None  # so that the same module passes once it is frozen
            raise UserError(
                f"{name} gets gradients, but no optimizer would train it and no checkpoint hold it; freeze it with "
                "requires_grad_(False), or in a regime of your own make it a role: Role(model=..., optim=...)"
            )


def no_gradient(names: Iterable[str], role: str) -> UserError:
    return UserError(
        f"the loss term {', '.join(names)} has no gradient, so it cannot train {role}; compute it from the network's "
        "output without detach, item or no_grad, or have losses return it as a Figure, which is only logged"
    )
