"""Writing a model's captions beside clips that have none, or into a new manifest. No file is ever replaced."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError, about
from lightning_video.core.files import check_writable
from lightning_video.data.file_clip import printable
from lightning_video.data.listing import Sample, listed, uncaptioned

CAPTION_FORMAT = 1

log = logging.getLogger(__name__)


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            try:
                file.write(text)
                file.flush()
            except BaseException:
                path.unlink()
                raise
    except OSError as error:
        raise UserError(f"{printable(path)} cannot be written ({error.strerror}); give output=<a new .jsonl file>") from error
