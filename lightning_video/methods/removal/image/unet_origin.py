"""The settings that a U-Net's weights were trained with. With others they would load, but predict nonsense."""

import json
from pathlib import Path
from typing import Any

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.still_codec import StillCodec
from lightning_video.backbones.stored import read_config, record_of, root_of
from lightning_video.backbones.unet_files import BARE_CONFIG, PART
from lightning_video.core.checkpoint_file import check_format
from lightning_video.core.errors import UserError
from lightning_video.core.hub import is_hub_id

TASK = "image_removal"  # the key in a checkpoint's record
TASK_FILE = "removal.json"  # the file that holds the same in an export
TASK_FORMAT = 1
_MOEBIUS = {"prediction": "noise", "latent_mask": "nearest", "foreground": True}


def _mapping(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}); restore it") from error


def task_of(source: str) -> dict[str, Any]:
    """Return what is known of `prediction`, `latent_mask`, and whether the `foreground` tokens were trained."""
    if (record := record_of(source)) is not None:
        return dict(record[TASK])
    if read_config(source, PART) == BARE_CONFIG:
        return dict(_MOEBIUS)
    root = root_of(source, [TASK_FILE, "scheduler/*.json"])
    if (file := root / TASK_FILE).is_file():
        check_format((task := _mapping(file)).pop("format", None), TASK_FORMAT, file)
        return task
    if (file := root / "scheduler" / "scheduler_config.json").is_file():
        return {"prediction": "velocity" if _mapping(file).get("prediction_type") == "v_prediction" else "noise"}
    return {}


def check_codec(role: str, source: str | None, codec: StillCodec) -> None:
    """Refuse a codec that differs from the run's, or from the one in the diffusers folder."""
    if source is None or is_hub_id(source):
        return
    if (record := record_of(source)) is not None:
        expected, where = record["fingerprints"]["codec"], "the one in that run's config.yaml"
    elif (root_of(source) / "vae").is_dir():
        expected, where = StillCodec(Codec(weights=source)).fingerprint, source
    else:
        return
    if expected != codec.fingerprint:
        raise UserError(f"codec.weights: the {role} was trained with another codec; set codec.weights to {where}")
