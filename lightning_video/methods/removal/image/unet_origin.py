"""The settings that a U-Net's weights were trained with. With others they would load, but predict nonsense."""

from typing import Any

from lightning_video.backbones.pipelines import SCHEDULER
from lightning_video.backbones.stored import read_config, read_json, record_of
from lightning_video.backbones.unet_files import BARE_CONFIG, PART
from lightning_video.core.checkpoint_file import check_format

TASK = "image_removal"  # the key in a checkpoint's record
TASK_FILE = "removal.json"  # the file that holds the same in an export
TASK_FORMAT = 1
_MOEBIUS = {"prediction": "noise", "latent_mask": "nearest", "foreground": True}


def task_of(source: str) -> dict[str, Any]:
    """Return what is known of `prediction`, `latent_mask`, and whether the `foreground` tokens were trained."""
    if (record := record_of(source)) is not None:
        return dict(record[TASK])
    if read_config(source, PART) == BARE_CONFIG:
        return dict(_MOEBIUS)
    if task := read_json(source, TASK_FILE):
        check_format(task.pop("format", None), TASK_FORMAT, f"{TASK_FILE} in {source}")
        return task
    if scheduler := read_json(source, SCHEDULER):
        return {"prediction": "velocity" if scheduler.get("prediction_type") == "v_prediction" else "noise"}
    return {}
