"""Text files as editors and spreadsheets save them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import chardet

from lightning_video.core.errors import UserError
from lightning_video.media import limits

START = 2**20  # the number of characters from which a file's format is detected
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLANKED = bytes.maketrans(bytes(range(3, 32)), b" " * 29)  # chardet takes text with colour codes for binary data

log = logging.getLogger(__name__)


def _encoding(raw: bytes, path: Path) -> str:
    found = chardet.detect(raw.translate(_BLANKED), max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise _not_text(path)
    return found["encoding"]


def _not_text(path: Path) -> UserError:
    return UserError(f"{path} is not text, or is in an unknown text encoding; save it as UTF-8")


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "its permissions" if isinstance(error, PermissionError) else "the path"
        raise UserError(f"{path} cannot be read ({error.strerror}); correct {fix}") from error
    except UnicodeError as error:
        raise _not_text(path) from error


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, or with a warning Windows-1252. Line endings become line feeds."""
    with _opening(path):
        raw = path.read_bytes()
        text = raw.decode(encoding := _encoding(raw, path))
    if "\0" in text:
        raise _not_text(path)
    if encoding == "Windows-1252" and (odd := re.search(r"[^\0-\x7f].{0,20}", text)):
        log.warning("%s is not UTF-8, and is read as Windows-1252; save it as UTF-8 if %r is wrong.", path, odd[0])
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # concatenated files keep their byte-order marks
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _stream(path: Path) -> TextIO:
    with path.open("rb") as file:
        return path.open(encoding=_encoding(file.read(2**16), path), errors="replace")


@contextmanager
def skimmed(path: Path) -> Iterator[TextIO]:
    """Open a stream, guessing the encoding from its start. The structure is right, but non-ASCII text may not be."""
    with _opening(path):
        limits.check_bytes(path, limits.LARGEST_MANIFEST, "split it")
        with _stream(path) as stream:
            yield stream


def start_of(path: Path, size: int = START) -> str:
    """The first `size` characters, or "" for a file that is not text or cannot be read."""
    with suppress(UserError), _opening(path), _stream(path) as stream:
        return stream.read(size)
    return ""


def skimmed_lines(path: Path) -> Iterator[str]:
    with skimmed(path) as stream:
        while line := stream.readline(limits.LONGEST_LINE + 1):
            if len(line) > limits.LONGEST_LINE:
                raise UserError(
                    f"{path} has too long a line: the limit is {limits.LONGEST_LINE // 2**20} MiB; split it"
                )
            yield line


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank. `str.splitlines` would also split at characters inside a caption."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank, after checking the file against the limits on tables."""
    with _opening(path):
        limits.check_table(path, (line for line in skimmed_lines(path) if line.strip()))
    return lines_of(read_text(path))
