"""The config reference, from the source: `python -m lightning_video.cli.reference docs/reference`."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import yaml

from lightning_video import config
from lightning_video.cli.command import CONF
from lightning_video.cli.help import settings_text, summary_of

_NOTE = "Written from the source by `make reference`; a test keeps it in step."
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_PLAIN: dict[Any, str] = {type(None): "null", float: "number", str: "text", Any: "any", Ellipsis: "..."}
_PAGES = {
    "regimes": ("Regimes", "The keys under `regime.`, which are also the constructors' arguments."),
    "options": ("Options", "The objects in `lightning_video.options`. `null` turns an optional one off."),
    "data": ("Data", "The keys under `data.`, which are also the constructors' arguments."),
    "engine": ("Strategies and loggers", "The keys under `strategy.` and `logger.`."),
}
# Arguments that mean the same in every class that has them and does not explain them.
_COMMON = {
    "accumulate": "Batches whose gradients are averaged into one update.",
    "batch_size": "Samples in a batch, on each rank.",
    "validation_batch_size": "Samples in a validation batch, on each rank.",
    "workers": "Loader processes on each rank.",
    "cache": "The cache's folder; `~/.cache/lightning_video` by default.",
    "weights": "A run directory, a diffusers folder, a Hub id or `starter:<name>`.",
    "student": "The network that is trained.",
    "transformer": "The network that is trained.",
    "teacher": "A frozen network to learn from.",
    "critic": "A network that learns the student's distribution. It starts from the teacher's weights.",
    "ode_teacher": "A pyramid model, which makes the pairs.",
    "weight": "The weight of this term in the loss.",
}


class Field(NamedTuple):
    name: str
    kind: Any
    default: Any
    meaning: str


def classes(module: str) -> list[type]:
    found = importlib.import_module(f"lightning_video.{module}")
    return [each for name in sorted(found.__all__) if isinstance(each := getattr(found, name), type)]


def _page_of(kind: type) -> str | None:
    return next((module for module in _PAGES if kind in classes(module)), None)


def _type_text(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        limits = [limit for part in parts[1:] for limit in getattr(part, "metadata", [part])]
        bounds = [f"{sign} {getattr(each, k):g}" for each in limits for k, sign in _BOUNDS.items() if hasattr(each, k)]
        return " ".join([_type_text(parts[0]), ", ".join(bounds)]).strip()
    if origin is Literal:
        return " or ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_type_text, parts)))
    if origin in (tuple, list):
        return f"[{', '.join(map(_type_text, parts + (...,) * (origin is list)))}]"
    if origin is dict:
        return f"{{name: {_type_text(parts[1])}}}"
    if isinstance(kind, type) and (page := _page_of(kind)):
        return f"[{kind.__name__}]({page}.md#{kind.__name__.lower()})"
    return _PLAIN.get(kind) or str(getattr(kind, "__name__", kind))


def _default_text(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    described = config.describe(value)
    if dataclasses.is_dataclass(value):
        own = {field.name: field.default for field in _fields(type(value))}
        changed = [f"{name}={getattr(value, name)}" for name, default in own.items() if getattr(value, name) != default]
        return f"`{type(value).__name__}({', '.join(changed)})`"
    return f"`{yaml.safe_dump([described], default_flow_style=True, width=1000).strip()[1:-1]}`"


def _comments(kind: type) -> dict[str, str]:
    """Each field's trailing comment, and those on the lines above it."""
    source = textwrap.dedent(inspect.getsource(kind))
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body[0].body:  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            notes = [line.partition("  # ")[2] for line in lines[first : node.end_lineno]]
            found[node.target.id] = " ".join(filter(None, notes))
    return {name: text for name, text in found.items() if text}


def _documented(kind: type) -> dict[str, str]:
    """The entries under `Args:`."""
    entries = re.findall(
        r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", inspect.cleandoc(kind.__doc__ or "").partition("Args:")[2]
    )
    return {name: " ".join(text.split()) for name, text in entries}


def _summary(kind: type) -> str:
    text = inspect.cleandoc(kind.__doc__ or "").partition("Args:")[0]
    return (
        ""
        if text.startswith(f"{kind.__name__}(")
        else "\n\n".join(" ".join(p.split()) for p in text.strip().split("\n\n"))
    )


def _fields(kind: type) -> list[Field]:
    meanings = dict(_COMMON)
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("lightning_video")]):
        meanings |= _documented(base) | (_comments(base) if dataclasses.is_dataclass(base) else {})
    if not dataclasses.is_dataclass(kind):
        found = [(p.name, p.annotation, p.default) for p in inspect.signature(kind).parameters.values()]
    else:
        hints, own = typing.get_type_hints(kind, include_extras=True), kind.__pydantic_fields__  # type: ignore[attr-defined]
        found = [(name, hints[name], _default_of(field)) for name, field in own.items()]
    return [Field(name, hint, default, meanings.get(name, "")) for name, hint, default in found]


def _default_of(field: pydantic.fields.FieldInfo) -> Any:
    return inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def meaning_of(field: Field) -> str:
    """A field's description. One that has none falls back to the first sentence of its option class."""
    held = [each for each in (field.kind, *typing.get_args(field.kind)) if isinstance(each, type) and _page_of(each)]
    text = field.meaning or next((re.split(r"(?<=\.)\s", _summary(each))[0] for each in held), "")
    starts_with_name = re.match(r"\S*[_=.\d(]|[a-z]\b(?<!a)", text.partition(" ")[0].rstrip(".,;:"))
    text = text if starts_with_name else text[:1].upper() + text[1:]
    return text + "." * bool(text and not text.endswith("."))


def _section(kind: type) -> str:
    rows = [[f"`{f.name}`", _type_text(f.kind), _default_text(f.default), meaning_of(f)] for f in _fields(kind)]
    cells = [["Key", "Type", "Default", "Meaning"], ["---"] * 4, *rows]
    table = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells)
    text = "\n\n".join(filter(None, [f"## {kind.__name__}", _summary(kind), table if rows else ""]))
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", text)


def unexplained() -> list[str]:
    kinds = [kind for module in _PAGES for kind in classes(module)]
    return [f"{kind.__name__}.{field.name}" for kind in kinds for field in _fields(kind) if not meaning_of(field)]


def _commands() -> str:
    parts = [f"# Commands\n\nThe root keys of each command, with their defaults. `???` marks a required one. {_NOTE}"]
    for file in sorted(CONF.glob("[a-z]*.yaml"), key=lambda file: (file.stem != "config", file.stem)):
        name = {"config": "run", "recipe": "prepare recipe=..."}.get(file.stem, file.stem)
        parts += [f"## {name}", f"```yaml\n{settings_text(file)}\n```"]
    rows = [f"| `{file.stem}` | {summary_of(file)} |" for file in sorted(CONF.glob("experiment/*.yaml"))]
    parts += ["## Experiments", "\n".join(["| `+experiment=` | Trains |", "|---|---|", *rows])]
    groups = sorted({file.parent for file in CONF.glob("*/**/[a-z]*.yaml")})
    rows = [
        f"| `{name}` | {', '.join(sorted(f'`{file.stem}`' for file in group.glob('[a-z]*.yaml')))} |"
        for group in groups
        if (name := group.relative_to(CONF).as_posix()) not in ("experiment", "published", "data/by_regime")
    ]
    parts += ["## Groups", "\n".join(["| Group | Choices |", "|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


def pages() -> dict[str, str]:
    """Each page's text, by its file name."""
    written = {"commands.md": _commands()}
    for module, (title, about) in _PAGES.items():
        head = f"# {title}\n\n{about} Defaults are the classes'; `--cfg job` shows an experiment's own. {_NOTE}"
        written[f"{module}.md"] = "\n\n".join([head, *map(_section, classes(module))]) + "\n"
    return written


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name, text in pages().items():
        (folder / name).write_text(text, encoding="utf-8")
    if missing := unexplained():
        sys.exit(f"These have no comment or entry under Args: {', '.join(missing)}")
