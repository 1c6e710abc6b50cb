"""Text files as editors and spreadsheets save them."""

import codecs
import logging
import re
from pathlib import Path

from lightning_video.core.errors import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x90].){3}")  # denser than any Western language

log = logging.getLogger(__name__)


def encoding_of(start: bytes) -> str:
    """By the byte-order mark, or by where the zero bytes of unmarked UTF-16 lie."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) and 8 * max(even, odd) > len(start[:4096]):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, or with a warning Windows-1252. Other code pages cannot be told apart."""
    raw, text = path.read_bytes(), "\0"
    encoding = encoding_of(raw[:4096])
    try:
        text = raw.decode(encoding)
    except UnicodeError:
        if encoding == "utf-8" and not _OTHER_SCRIPT.search(raw):
            text = raw.decode("cp1252", "replace").replace("\ufffd", "\0")
            if "\0" not in text:
                log.warning("%s is not UTF-8, and is read as Windows-1252; save it as UTF-8 if that is wrong.", path)
    if "\0" in text:
        raise UserError(f"{path} is in an unknown text encoding; save it as UTF-8")
    return text.replace("\ufeff", "").removesuffix("\x1a")  # files that were joined keep their marks


def lines_of(text: str) -> list[str]:
    """Split at line ends alone: `str.splitlines` also splits at characters that a caption may hold."""
    return re.split(r"\r*\n|\r", text)
