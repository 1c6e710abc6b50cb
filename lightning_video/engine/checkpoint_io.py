"""Writing checkpoints: under a temporary name, then published by rename. A write that fails is an error."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO
from torch import Tensor

from lightning_video.core.checkpoint_file import Sharded, converted, read_checkpoint, whole, write_file
from lightning_video.core.errors import UserError
from lightning_video.core.files import discard, publishing


def failure(path: Path, cause: str) -> UserError:
    return UserError(
        f"the checkpoint {path} could not be written ({cause}); free some space or correct the folder's "
        "permissions, then resume. Earlier checkpoints are intact"
    )


class OneFile(CheckpointIO):
    """Writes a checkpoint atomically as one file. Lightning's own writer swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with publishing(Path(path)) as draft:
                write_file(checkpoint, draft)
        except OSError as error:
            raise failure(Path(path), error.strerror or str(error)) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        def own(value: Any) -> Any:
            return whole(value).clone() if isinstance(value, Tensor | Sharded) else value

        return dict(converted(read_checkpoint(Path(path)), own))

    def remove_checkpoint(self, path: Any) -> None:
        discard(Path(path))
