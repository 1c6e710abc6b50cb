"""Validated, immutable settings, and the value types that they are made of."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from lightning_video.core.errors import UserError

T = TypeVar("T")
Init = TypeVar("Init", bound=Callable[..., None])

Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Location = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]


def spaced(prefix: str) -> str:
    """Add the space without which a trigger word would run into the text after it."""
    return re.sub(r"(?<=[A-Za-z0-9,])\Z", " ", prefix)


Prefix = Annotated[str, AfterValidator(spaced)]

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
def option(cls: type[T]) -> type[T]:
    """Make a frozen, keyword-only dataclass that checks its types and ranges and refuses unknown names."""
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_CONFIG))


def described(init: Init) -> Init:
    """Validate a constructor's arguments and keep them in `self.arguments`, from which configs are written."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def record(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        init(self, *args, **kwargs)
        self.arguments = dict(list(bound.arguments.items())[1:])

    return cast(Init, pydantic.validate_call(config=_CONFIG)(record))


def recording(init: Init) -> Init:
    """Keep the arguments of a constructor that is not `described`, with those that it hands on as `**keywords`."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def record(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        self.arguments = {}
        for name, value in list(bound.arguments.items())[1:]:
            if (kind := signature.parameters[name].kind) is not inspect.Parameter.VAR_POSITIONAL:
                self.arguments |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}

    return cast(Init, record)


def global_seed() -> int:
    """The seed that Lightning's `seed_everything` was given, or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def joined(key: str, name: Any) -> str:
    return f"{key}.{name}".removeprefix(".")


def _explained(error: pydantic.ValidationError, key: str, arguments: Mapping[str, Any]) -> UserError:
    first = error.errors()[0]
    if not first["loc"]:
        return UserError(f"{key}: {first['msg'].removeprefix('Value error, ')}")
    name = str(first["loc"][0])
    if name not in arguments:
        return UserError(f"{joined(key, name)} is missing; set it")
    fixes = dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in error.errors() if e["loc"][:1] == (name,))
    value = "null" if arguments[name] is None else repr(arguments[name])
    return UserError(f"{joined(key, name)}={value} is not valid; it must be {', or '.join(fixes)}")


@contextmanager
def explained(key: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Turn pydantic's refusal of `arguments` into a line that names the dotted key."""
    try:
        yield
    except pydantic.ValidationError as error:
        raise _explained(error, key, arguments) from None
