"""Finding which checkpoint of a base run was trained on, when the config names only that run's directory."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.still_codec import StillCodec
from lightning_video.backbones.stored import open_weights, recorded_start
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir


def _fingerprint(run: RunDir, name: str, source: str, record: dict[str, Any], section: dict[str, Any]) -> str | None:
    with suppress(UserError):  # a damaged checkpoint is not the one
        if name != "codec":
            return recorded_start(run, source, section, record).fingerprint()
        if record["part"] == "token_transformer":
            return open_weights(source, "vae").fingerprint()
        return StillCodec(Codec(weights=source)).fingerprint
    return None


def as_trained(run: RunDir, only: Collection[str] | None = None) -> dict[str, Any]:
    """Return the run's regime config, with each base run replaced by its checkpoint of the recorded fingerprint.

    Args:
        only: The roles or encoders to look for; by default all.
    """
    regime = dict(run.read_config()["regime"])
    for name, section in regime.items():
        source = section.get("weights") if isinstance(section, dict) and (only is None or name in only) else None
        if not (isinstance(source, str) and (meanings := run.meanings(source)[1:]) and run.checkpoints()):
            continue
        with suppress(UserError):  # loading the run reports any fault in it
            record = run.record()
            if wanted := record["fingerprints"].get(name):
                found = (each for each in meanings if _fingerprint(run, name, each, record, section) == wanted)
                regime[name] = section | {"weights": next(found, source)}
    return regime
