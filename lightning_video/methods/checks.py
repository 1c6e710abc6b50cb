"""Checks of a regime's roles and data, made before any weights are loaded."""

from typing import TYPE_CHECKING

from lightning_video.backbones.architecture import build_on_meta
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.loras import LoraStart
from lightning_video.backbones.pipelines import check_trainable
from lightning_video.backbones.text import FrozenText
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import spaced
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.plain import Plain
from lightning_video.engine.offload import check_blocks
from lightning_video.methods.history_layers import convert_wan_to_helios

if TYPE_CHECKING:
    from lightning_video.methods.base import Regime


def refuse_own_modules(regime: "Regime") -> None:
    for name, role in regime.roles.items():
        if role.own is not None:
            raise UserError(
                f"{name}: {type(regime).__name__} does not know how to call a {type(role.own.module).__name__}; "
                "give it weights or an architecture from options, or subclass Regime for a module of your own"
            )


def check_data_kind(regime: "Regime", data: RegimeData) -> None:
    if not isinstance(data, kind := regime.data_kind):
        kinds = ", ".join(sorted(each.__name__ for each in kind.__subclasses__() if not issubclass(each, Plain)))
        raise UserError(
            f"data: {type(regime).__name__} cannot train on {type(data).__name__}; "
            f"choose data of the kind {kinds or kind.__name__}"
        )


def check_roles(regime: "Regime") -> None:
    """Check each role's architecture, LoRA and offloading, after any conversion from Wan to Helios."""
    if regime.part == "transformer":
        regime.roles = convert_wan_to_helios(regime.roles, regime.uses_history)
    for name, role in regime.roles.items():
        config = regime.config_of(name)
        if role.lora is not None or role.offload or role.is_quantised:
            check_blocks(name, role, network := build_on_meta(role.architecture(regime.part)))
        if role.lora is not None:
            LoraStart.of(role.lora, network, config)
        role.patches()


def check_prefix(regime: "Regime") -> None:
    """Refuse to begin a run whose trigger word would run into each caption, unless its weights were trained so."""
    if not isinstance(text := getattr(regime, "text", None), FrozenText):
        return
    apart, weights = spaced(text.prefix), regime.roles[regime.main_role].weights
    if apart != text.prefix and text.prefix != inherited(weights, "text.prefix"):
        raise UserError(
            f"text.prefix would run into each caption, as in '{text.prefix}a cat'; "
            f'end it with a space, as in "text.prefix={apart}"'
        )


def check_bases(regime: "Regime") -> None:
    """Refuse to begin a run on a model that it would train wrongly."""
    if regime.part != "transformer":
        return
    for name, role in convert_wan_to_helios(regime.roles, regime.uses_history).items():
        if role.weights is not None and role.own is None:
            with about(f"regime.{name}.weights"):
                check_trainable(role.weights, role.architecture(regime.part).config())
