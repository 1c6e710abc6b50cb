"""Reading a recipe, and tracking whether each setting is translated, ignored for a reason, or refused."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_video.core.errors import UserError, suggestion
from lightning_video.datasets.text_files import read_text
from lightning_video.media import limits


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _count_values(root: yaml.Node) -> int:
    """Count values as if aliases and `${references}` were expanded, since a few lines can expand to millions."""
    nodes, seen, named = [root], {root}, defaultdict(list)
    for node in nodes:
        nodes += (new := set(_children(node)) - seen)
        seen |= new
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            named[str(key.value)].append(value)
    counts: dict[yaml.Node, int] = {}

    def count(node: yaml.Node) -> int:
        if node not in counts:
            counts[node] = 1  # guards against cycles
            names = re.findall(r"([^.{}:]+)\}", node.value) if isinstance(node, yaml.ScalarNode) else []
            counts[node] += sum(map(count, _children(node))) + sum(max(map(count, named[n]), default=0) for n in names)
        return counts[node]

    return count(root)


def _load(path: Path) -> dict[str, Any]:
    """Read the settings by dotted key. This uses OmegaConf, as Helios does, since plain YAML reads 5e-5 as text."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; give a Helios training YAML")
    limits.check_bytes(path, limits.LARGEST_RECIPE, "give a Helios training YAML")
    try:
        root = yaml.compose(text := read_text(path), yaml.SafeLoader)
        if root is not None and _count_values(root) > limits.MOST_RECIPE_VALUES:
            raise UserError(
                f"{path} is too large: the limit is {limits.MOST_RECIPE_VALUES} values, with its aliases and "
                "references written out; give a Helios training YAML"
            )
        groups = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply, or holds itself; give a Helios training YAML") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise UserError(f"{path} is not valid YAML; correct it. {error}") from error
    if not isinstance(groups, dict) or not groups:
        raise UserError(f"{path} holds no settings; give a Helios training YAML")
    values: dict[str, Any] = {}
    for name, group in groups.items():
        values |= {f"{name!s}.{k!s}": v for k, v in group.items()} if isinstance(group, dict) else {str(name): group}
    return values


def _fits(value: Any, default: Any) -> bool:
    if default is None or isinstance(value, bool) != isinstance(default, bool):
        return default is None
    return isinstance(value, int | float) if isinstance(default, float) else isinstance(value, type(default))


class Recipe:
    """A recipe's settings. Translators read even those that are off, so that any setting left unread is unknown."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.translated = values, set[str]()
        self.reasons: dict[str, str] = {}  # why a setting is ignored, unless it is also translated
        self._off: list[str] = []
        self._depths: dict[str, int] = {}

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Recipe":
        """Merge these files; later ones override earlier ones."""
        return cls({key: value for path in paths for key, value in _load(path).items()})

    @property
    def active(self) -> bool:
        return not self._off

    def get(self, key: str, default: Any) -> Any:
        """`default` is what Helios takes where a recipe leaves the setting out."""
        if self.active:
            self.translated.add(key)
        else:
            if len(self._off) <= self._depths.get(key, len(self._off)):  # keep the reader that is nearest to being on
                self.reasons[key], self._depths[key] = self._off[0], len(self._off)
        if not _fits(value := self.values.get(key, default), default):
            raise UserError(f"{key}={value!r} is of the wrong type; write a value like {default!r}")
        return value

    def train(self, name: str, default: Any) -> Any:
        return self.get(f"training_config.{name}", default)

    def model(self, name: str, default: Any) -> Any:
        return self.get(f"model_config.{name}", default)

    def data(self, name: str, default: Any) -> Any:
        return self.get(f"data_config.{name}", default)

    def validation(self, name: str, default: Any) -> Any:
        return self.get(f"validation_config.{name}", default)

    def choice(self, name: str, default: str, choices: Sequence[str]) -> str:
        value: str = self.train(name, default)
        self.refuse(value not in choices, f"{name}={value} is not known; {suggestion(value, choices)}")
        return value

    def refuse(self, wrong: Any, message: str) -> None:
        if wrong and self.active:
            raise UserError(message)

    @contextmanager
    def when(self, on: Any, otherwise: str) -> Iterator[bool]:
        """Unless `on`, mark the settings that are read in this block as ignored, for the reason `otherwise`."""
        before, self._off = self._off, self._off + [otherwise] * (not on)
        try:
            yield self.active
        finally:
            self._off = before

    @contextmanager
    def switch(self, name: str) -> Iterator[bool]:
        with self.when(self.train(name, False), f"{name} is off") as on:
            yield on

    def ignored(self) -> dict[str, str]:
        """Return the reason for each setting that was not translated. Raises for one that nothing has read."""
        for key in self.values.keys() - self.translated - self.reasons.keys():
            raise UserError(f"{key} is not a setting of Helios; {suggestion(key, {*self.translated, *self.reasons})}")
        return {key: self.reasons[key] for key in self.values if key not in self.translated}
