"""Validated, immutable settings, and the value types that they are made of."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import BeforeValidator, Field

T = TypeVar("T")
Init = TypeVar("Init", bound=Callable[..., None])

Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Location = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]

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
