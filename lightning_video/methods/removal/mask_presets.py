"""Preset files of random masks, in the layout that LaMa (Suvorov et al., 2022) and Moebius use."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import yaml

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.option import Count, NonNegative, Probability, Whole, explained, option

FOLDER = Path(__file__).parents[2] / "mask_presets"
NAMES = tuple(f"{kind}_{size}" for kind in ("thin", "medium", "thick") for size in (256, 512))
_KEY = "mask_generator_kwargs"
_IGNORED = ("generator_kind", "variants_n", "max_tamper_area", "cropping", "max_masks_per_image")
_UNSUPPORTED = ("segm", "superres", "outpainting")


@option
class Strokes:
    min_times: Whole
    max_times: Whole
    max_len: Count
    max_width: Count
    max_angle: Count = 4

    def __post_init__(self) -> None:
        if self.min_times > self.max_times:
            raise UserError("min_times is above max_times; swap them")


@option
class Boxes:
    min_times: Count
    max_times: Count
    bbox_min_size: Count
    bbox_max_size: Count
    margin: Whole = 0

    def __post_init__(self) -> None:
        if self.min_times > self.max_times or self.bbox_min_size > self.bbox_max_size:
            raise UserError("a min is above its max; swap them")


@option
class Preset:
    """Lengths are in pixels. Each `_proba` is the weight of one kind of mask."""

    irregular_proba: NonNegative = 0
    irregular_kwargs: Strokes | None = None
    box_proba: NonNegative = 0
    box_kwargs: Boxes | None = None
    squares_proba: NonNegative = 0
    squares_kwargs: Strokes | None = None
    invert_proba: Probability = 0

    def __post_init__(self) -> None:
        if not any(self.weights.values()):
            raise UserError("no kind of mask has a weight; set irregular_proba, box_proba or squares_proba")
        for kind, weight in self.weights.items():
            if weight and getattr(self, f"{kind}_kwargs") is None:
                raise UserError(f"{kind}_proba={weight:g} needs {kind}_kwargs; add them")

    @property
    def weights(self) -> dict[str, float]:
        return {"irregular": self.irregular_proba, "box": self.box_proba, "squares": self.squares_proba}


def _settings(node: Any, known: list[str], key: str) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise UserError(f"{key} is missing or is not a mapping; write it as in {FOLDER / 'medium_512.yaml'}")
    for name in node:
        if name not in (*known, *_IGNORED):
            raise UserError(f"{name} is not a setting of {key}; {suggestion(str(name), known)}")
    return {name: value for name, value in node.items() if name in known}


def _built(kind: Any, node: Any, key: str) -> Any:
    given = _settings(node, [field.name for field in dataclasses.fields(kind)], key)
    for name, inner in (("irregular_kwargs", Strokes), ("box_kwargs", Boxes), ("squares_kwargs", Strokes)):
        if given.get(name) is not None:
            given[name] = _built(inner, given[name], f"{key}.{name}")
    with explained(key, given):
        return kind(**given)


@functools.cache
def _parsed(content: bytes) -> Preset:
    try:
        settings = _settings(yaml.safe_load(content), [_KEY], "the file").get(_KEY)
    except yaml.YAMLError as error:
        raise UserError(f"it is not valid YAML ({' '.join(str(error).split())}); correct it") from error
    for kind in _UNSUPPORTED if isinstance(settings, dict) else ():
        settings.pop(f"{kind}_kwargs", None)  # type: ignore[union-attr]
        if settings.pop(f"{kind}_proba", 0):  # type: ignore[union-attr]
            raise UserError(f"{kind} masks are not drawn; set {kind}_proba to 0, and name such masks in annotations")
    preset: Preset = _built(Preset, settings, _KEY)
    return preset


def read_preset(source: str) -> Preset:
    """Read a preset, given as one of `NAMES` or as a YAML file."""
    path = FOLDER / f"{source}.yaml" if source in NAMES else Path(source)
    if not path.is_file():
        raise UserError(f"'{source}' is neither a preset nor a file; {suggestion(path.name, NAMES)}")
    with about(str(path)):
        return _parsed(path.read_bytes())
