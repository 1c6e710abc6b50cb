"""Checking what stored weights were trained with, since a wrong encoder can give the right shapes."""

import logging
from collections.abc import Mapping
from typing import Any

from lightning_video.backbones.codec import Codec, FrozenCodec
from lightning_video.backbones.stored import record_of, root_of
from lightning_video.core.errors import UserError
from lightning_video.core.hub import is_hub_id
from lightning_video.core.run_dir import RunDir

log = logging.getLogger(__name__)


def regime_of(source: str | None) -> dict[str, Any]:
    """Return the regime's config if `source` is a run, and otherwise an empty dict."""
    if source is None or is_hub_id(source) or not (run := RunDir(root_of(source))).exists():
        return {}
    return dict(run.read_config()["regime"])


def step_list_of(source: str | None) -> dict[str, Any]:
    """Return the `sampler` and `history` of a run that was distilled to a step list, and otherwise nothing."""
    regime = regime_of(source)
    is_listed = "timesteps" in regime.get("sampler", {})
    return {"sampler": regime["sampler"], "history": regime.get("history", True)} if is_listed else {}


def warn_of_changes(role: str, source: str | None, settings: Mapping[str, Any]) -> None:
    """Warn where `settings`, by dotted key under the regime, differ from those that `source` trained with."""
    regime = regime_of(source)
    for key, now in settings.items():
        then: Any = regime
        for name in key.split("."):
            then = then.get(name) if isinstance(then, dict) else None
        if then is not None and then != now:
            typed = key if key.startswith("text.") else f"regime.{key}"
            log.warning(
                "The %s was trained with %s=%r and now gets %r, which changes what it predicts. Set it back unless "
                "that is meant.",
                role,
                typed,
                then,
                now,
            )


def check_encoders(role: str, source: str | None, fingerprints: Mapping[str, str], codec: Any = FrozenCodec) -> None:
    """Refuse a codec or text encoder other than a run's, or a codec other than the one in a diffusers folder."""
    if source is None or is_hub_id(source):
        return
    if (record := record_of(source)) is not None:
        own, where = record["fingerprints"], "the one in that run's config.yaml"
    elif (root_of(source) / "vae").is_dir():
        own, where = {"codec": codec(Codec(weights=source)).fingerprint}, source
    else:
        return
    for part, fingerprint in fingerprints.items():
        if own.get(part, fingerprint) != fingerprint:
            raise UserError(
                f"{part}.weights: the {role} was trained with another {part}; set {part}.weights to {where}"
            )
