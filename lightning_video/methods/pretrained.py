"""Deriving a regime's constructor arguments from pretrained weights, for `from_pretrained`."""

import dataclasses
import inspect
import os
import typing
from collections.abc import Mapping
from typing import Any

from lightning_video.backbones.as_trained import as_trained
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.stored import read_config
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.building import TARGET, build, check_keys, with_weights
from lightning_video.core.errors import UserError, about
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.weights.lora import Lora

# The settings that any regime inherits from the weights.
_INHERITED: dict[str, tuple[type, tuple[str, ...]]] = {
    "codec": (Codec, ("weights",)),
    "text": (TextEncoder, ("weights", "length", "negative", "prefix", "dropped")),
    "image_encoder": (ImageEncoder, ("weights",)),
    "window": (HistoryWindow, ("chunk", "long", "mid", "short")),
}


def settings_of(weights: str, section: str, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the named settings in `section` that are recorded with `weights`."""
    return {name: value for name in names if (value := inherited(weights, f"{section}.{name}")) is not None}


def whole_window(weights: str) -> dict[str, HistoryWindow]:
    """Return the `window` argument whose chunk is as long as the model's published videos, if that is known."""
    chunk = settings_of(weights, "model", ("chunk",))
    return (
        {"window": HistoryWindow(**settings_of(weights, "window", ("long", "mid", "short")), **chunk)} if chunk else {}
    )


def _is_role(parameter: inspect.Parameter) -> bool:
    return Role in (parameter.annotation, *typing.get_args(parameter.annotation))


def _run_arguments(kind: Any, weights: str, wanted: set[str], trust: bool) -> dict[str, Any] | None:
    """Rebuild the arguments of the run at `weights`, or return None unless `kind` or a base class trained it."""
    saved = regime_of(weights)
    if str(saved.get(TARGET)).rpartition(".")[2] not in {base.__name__ for base in kind.__mro__}:
        return None
    saved = with_weights(as_trained(run := RunDir.open(weights), wanted), run.needed)
    names = (wanted & saved.keys()) - {"accumulate"}  # accumulate depends on the machine
    return {name: build(saved[name], f"regime.{name}", trust=trust) for name in names}


def pretrained_arguments(
    kind: Any, weights: str, lora: Lora | None, optim: Optim, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return constructor arguments for the regime class `kind`, whose first role starts from `weights`."""
    signatures = (inspect.signature(base.__init__).parameters for base in kind.__mro__)
    parameters = next((each for each in signatures if any(map(_is_role, each.values()))), None)
    if parameters is None:
        raise UserError(f"{kind.__name__} takes no Role; call from_pretrained on a regime such as HistoryRegime")
    main_role, *others = (name for name, parameter in parameters.items() if _is_role(parameter))
    if main_role in given:
        raise UserError(f"from_pretrained makes {main_role} from the weights; remove it, or call {kind.__name__}(...)")
    given = dict(given)
    trust, of_role = given.pop("trust", False), {field.name for field in dataclasses.fields(Role)} - parameters.keys()
    fields = {name: given.pop(name) for name in given.keys() & of_role}
    check_keys(given, kind, "regime")
    with about("weights"):
        read_config(weights, kind.part)
    given = {k: Role(weights=v) if k in others and isinstance(v, str | os.PathLike) else v for k, v in given.items()}  # type: ignore[arg-type]
    role = Role(weights=weights, lora=lora, optim=optim, **fields)
    wanted = parameters.keys() - given.keys() - {main_role}
    found = _run_arguments(kind, weights, wanted, trust)
    if found is None:
        recorded = {name: (option, settings_of(weights, name, keys)) for name, (option, keys) in _INHERITED.items()}
        found = {name: option(**known) for name, (option, known) in recorded.items() if known and name in wanted}
        found |= kind.defaults_for(given, role)
    arguments = kind.fill_pretrained_arguments({**found, **given, main_role: role}, given)
    required = [name for name, each in parameters.items() if each.default is each.empty and name != "self"]
    if missing := [name for name in required if name not in arguments]:
        raise UserError(f"{weights} does not say which {' and '.join(missing)} to use; pass that to from_pretrained")
    return arguments
