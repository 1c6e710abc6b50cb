"""Writing a model's captions beside clips that have none, or into a new manifest. No file is ever replaced."""

import errno
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError, about
from lightning_video.core.files import check_writable
from lightning_video.data.cache import Cache
from lightning_video.data.file_clip import printable
from lightning_video.data.listing import Sample, Uncaptioned, listed
from lightning_video.data.task_visuals import OnDisk

CAPTION_FORMAT = 1
_FIX = "output=<a new .jsonl file>"

Captioner = Callable[[Iterable[Sample]], Iterator[str]]

log = logging.getLogger(__name__)


def _write_new(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """One record a line. The system refuses a name that has been taken meanwhile."""
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb", buffering=0) as file:
            try:
                if file.write(data := text.encode(errors="backslashreplace")) != len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            except BaseException:
                path.unlink()
                raise
    except OSError as error:
        raise UserError(f"{printable(path)} cannot be written ({error.strerror}); give {_FIX} elsewhere") from error


def _sidecar(sample: Sample) -> Path:
    """A `.txt` file that is written later wins over it."""
    return sample.path.with_name(f"{sample.path.name}.json")


def _mark(sample: Sample) -> dict[str, Any]:
    """That of a caption which an earlier call wrote beside the clip, so that a manifest keeps it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (record := json.loads(_sidecar(sample).read_bytes()))["caption"] == sample.caption:
            return {key: record[key] for key in ("labels", "labelled_by", "format")}
    return {}


class Captioning:
    """The constructor only reads names and captions."""

    def __init__(self, path: Path, output: Path | None) -> None:
        if output is not None:
            if output.suffix != ".jsonl" or os.path.lexists(output):
                raise UserError(f"output: {output} must be a .jsonl file that does not exist yet; give another name")
            with about("output"):
                check_writable(output)
        with about("path"):
            self.kept, self.skipped = listed(path)
        if not self.kept and not self.skipped:
            raise UserError(f"path: '{printable(path)}' holds no clips; give a folder of clips or a manifest")
        self.output = output

    def _wanted(self) -> Iterator[Sample]:
        for item in self.skipped:
            try:
                if not isinstance(item, Uncaptioned):
                    raise UserError(item.reason)
                if self.output is None and not item.takes_sidecar:
                    raise UserError(f"{item.reason}, or have it captioned with {_FIX}")
                OnDisk(item.sample, Cache(None)).span()
                yield item.sample
            except UserError as error:
                log.warning("Skipped %s: %s", printable(item.path), printable(error))

    def _row(self, sample: Sample, mark: dict[str, Any]) -> dict[str, Any]:
        assert self.output is not None
        part = {key: value for key, value in (("cut", sample.cut), ("crop", sample.crop)) if value}
        return {"path": os.path.relpath(sample.path, self.output.parent), "caption": sample.caption, **part, **mark}

    def run(self, captioner: Captioner, model: str, dry: bool) -> None:
        mark = {"labels": "model-labelled", "labelled_by": model, "format": CAPTION_FORMAT}
        wanted, done = list(self._wanted()), []
        for sample, caption in zip(wanted, captioner(wanted), strict=True):
            if not caption:
                log.warning("Skipped %s: the model's caption is empty", printable(sample.path))
                continue
            log.info("%s: %s", printable(sample.path), caption)
            done.append(sample._replace(caption=caption))
            if self.output is None and not dry:
                _write_new(_sidecar(sample), [{"caption": caption, **mark}])
        if self.output is not None and not dry:
            rows = [self._row(sample, _mark(sample)) for sample in self.kept]
            _write_new(self.output, rows + [self._row(sample, mark) for sample in done])
            log.info("Manifest: %s", self.output)
        verb, left = "Would write" if dry else "Wrote", len(self.skipped) - len(done)
        log.info(
            "%s %d model-labelled captions; %d were there already, and %d files are skipped.",
            verb,
            len(done),
            len(self.kept),
            left,
        )
