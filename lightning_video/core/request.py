"""The settings of `generate`. Each regime subclasses `Request` with those that it takes, and refuses all others."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, explained, option


@option
class Request:
    """What `generate` takes. A regime of your own may subclass it, as its `request_kind`."""

    input: Location | None = None  # a picture, a clip or a frame folder
    frames: Count | None = None  # the number of frames to generate
    seed: Whole = 0  # the seed of the noise

    @property
    def source(self) -> Path | None:
        return None if self.input is None else absolute(self.input)

    @classmethod
    def of(cls, settings: Mapping[str, Any], regime: str) -> Self:
        """Validate `settings`, treating None as not given."""
        given = {name: value for name, value in settings.items() if value is not None}
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in known:
                raise UserError(f"{name} is not a setting of {regime}'s generate; {suggestion(name, known)}")
        with explained("", given):
            return cls(**given)
