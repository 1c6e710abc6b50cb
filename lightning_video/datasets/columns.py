"""Recognising the column names of user tables, and parsing their values."""

import ast
import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from lightning_video.core.errors import UserError
from lightning_video.media import limits

# Normalised names, the likeliest first.
_TEXTS = ("caption", "prompt", "cap", "text", "description")
CAPTIONS = [kind + text + end for kind in ("", "video", "clip", "text") for text in _TEXTS for end in ("", "s")]
SPLIT = "split"
STARTS = ("startframe", "framestart")
ENDS = ("endframe", "frameend")
MARKS = frozenset({SPLIT, "cut", *STARTS, *ENDS})  # "marks" are the columns that give a split or a cut

Split = Literal["train", "validation"]
_SPLITS: dict[str, Split | Literal["test"]] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "validate", "dev", "development"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")  # as pandas, R and spreadsheets write it
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = rf"(?:np\.str_\()?({_STRING})\)?[\s,]*"
_LIST = re.compile(rf"(?:array\()?\[\s*(?:{_ITEM}(?:{_ITEM}|\.\.\.[\s,]*)*)?\](?:,\s*dtype=[^()]*\))?", re.DOTALL)


@functools.lru_cache(4096)
def plain(name: str) -> str:
    """Normalise a name by dropping case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def fields_of(record: Any) -> dict[str, Any]:
    """A record's values by normalised name. Anything but a mapping has no fields."""
    return {plain(key): value for key, value in record.items()} if isinstance(record, Mapping) else {}


def is_missing(value: Any) -> bool:
    return str(value).strip().casefold() in _MISSING


def whole(value: Any) -> int | None:
    """Parse an integer, also as 12.0 or 1,200. Returns None otherwise, and for 1,000, which is 1 in some countries."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}([., ])\d{3}(\1\d{3})*", text) and isinstance(value, str):
        text = re.sub(r"\D", "", text)
    with suppress(ValueError):
        if (number := float(text.replace(",", "."))).is_integer():
            return int(number)
    return None


def names_a_split(fields: Mapping[str, Any]) -> bool:
    return plain(str(fields.get(SPLIT))) in _SPLITS


def split_in(fields: Mapping[str, Any]) -> Split | Literal["test"] | None:
    if is_missing(value := fields.get(SPLIT)):
        return None
    if (name := plain(str(value))) not in _SPLITS:
        raise UserError(f"its split is '{value}'; write train, validation or test, or rename the column")
    return _SPLITS[name]


def _ranges(values: Any, key: str, layout: str) -> tuple[int, ...] | None:
    if is_missing(values) or values == "[]":
        return None
    parts = re.findall(r"[^\s,;\[\]()]+", values) if isinstance(values, str) else values
    numbers = [-1 if (n := whole(part)) is None else n for part in parts] if isinstance(parts, list) else []
    if len(numbers) != layout.count(",") + 1 or not all(map(lambda a, b: 0 <= a < b, numbers[::2], numbers[1::2])):
        raise UserError(f"its {key} is {values}; write [{layout}] as rising whole numbers")
    return tuple(numbers)


def cut_in(fields: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The row's frame range, if any. A missing end, or -1, means the end of the clip."""
    cut = _ranges(fields.get("cut"), "cut", "first, end")
    start, end = (
        next((fields[name] for name in names if name in fields and not is_missing(fields[name])), None)
        for names in (STARTS, ENDS)
    )
    bounds = [start or 0, limits.MOST_FRAMES if end is None or whole(end) == -1 else end]
    if list(map(whole, bounds)) == [0, limits.MOST_FRAMES]:
        return cut
    span = _ranges(bounds, "[start_frame, end_frame]", "first, end")
    if cut not in (None, span):
        raise UserError(f"its cut is {fields['cut']}, but its start_frame and end_frame are {bounds}; remove either")
    return span


def crop_in(fields: Mapping[str, Any]) -> tuple[int, ...] | None:
    return _ranges(fields.get("crop"), "crop", "x0, x1, y0, y1")


def tidy(text: str) -> str:
    """Collapse whitespace and normalise Unicode to NFC."""
    text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    return " ".join(unicodedata.normalize("NFC", text).split())


def first_text(value: Any) -> str:
    """Return the text, or the first of a list. A cell may hold a list in Python, NumPy or JSON notation."""
    if isinstance(value, str) and (listed := _LIST.fullmatch(value.strip())):
        if (first := listed[1]) is None:
            return ""
        with suppress(ValueError):
            return str(json.loads(first))
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(first))
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else ""


def caption_column(fields: Mapping[str, Any]) -> str | None:
    return next((name for name in CAPTIONS if name in fields), None)


def caption_in(fields: Mapping[str, Any]) -> str:
    return first_text(fields.get(caption_column(fields) or "caption"))
