"""Files of prompts."""

from pathlib import Path

from lightning_video.core.errors import UserError
from lightning_video.data.listing import read_text


def read_prompts(path: Path) -> list[str]:
    """One prompt on each line, taken as it stands. Blank lines are passed over."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; give a text file with one prompt on each line")
    if not (prompts := [line.strip() for line in read_text(path).splitlines() if line.strip()]):
        raise UserError(f"{path} holds no prompt; write one on each line")
    return prompts
