"""Writing model-made captions for clips that have none, as sidecars or a new manifest. Nothing is overwritten."""

import errno
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError, about
from lightning_video.core.files import check_writable
from lightning_video.datasets import manifests
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.file_clip import printable
from lightning_video.datasets.listing import Folder, Sample, Uncaptioned
from lightning_video.datasets.locating import MEDIA_SUFFIXES
from lightning_video.methods.perceiver.data.visuals import OnDisk
from lightning_video.methods.perceiver.existing_captions import Entry, ExistingCaptions

CAPTION_FORMAT = 1
_FIX = "output=<a new .jsonl file>"

Captioner = Callable[[Iterable[Sample]], Iterator[str]]

log = logging.getLogger(__name__)


def _write_new(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Write JSON lines to a new file. Exclusive creation fails if the name has been taken in the meantime."""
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


def _provenance(model: str) -> dict[str, Any]:
    return {"labels": manifests.MODEL_LABELLED, "labelled_by": model, "format": CAPTION_FORMAT}


def _check_output_folder(output: Path, path: Path, entries: list[Entry]) -> None:
    """Refuse to put the manifest among the clips, where it would change how their folder is read."""
    folder = output.parent.resolve()
    clips = (item.path for item, _ in entries if item.path.suffix.lower() in MEDIA_SUFFIXES)
    if folder.is_relative_to(path.resolve()) or folder in map(Path.resolve, {clip.parent for clip in clips}):
        raise UserError(
            f"output: {output} lies among the clips, where it would change how their folder is read; "
            "give a file outside that folder"
        )
    if os.access(folder, os.R_OK) and (others := Folder(folder).manifests()):
        log.warning("%s holds %s too, so give data.path the manifest, and not that folder.", folder, others[0].name)


def _record(entry: Entry, folder: Path) -> dict[str, Any] | None:
    """Convert an entry to a row of a manifest in `folder`. An existing row keeps all its columns, even if unusable."""
    item, row = entry
    path = os.path.relpath(item.path, folder)
    if row is not None:
        elsewhere = ":" in row.name and not os.path.lexists(item.path)  # a URL, or a drive of another machine
        return None if row.fault else manifests.moved(row, row.name if elsewhere else path)
    if isinstance(item, Sample):
        marks = {name: value for name in ("cut", "crop", "split") if (value := getattr(item, name))}
        provenance = _provenance(item.labelled_by) if item.labelled_by else {}
        return {"path": path, "caption": item.caption, **marks, **provenance}
    return None


class Captioning:
    """Captions the uncaptioned clips under `path`. The constructor reads only file names and existing captions."""

    def __init__(self, path: Path, output: Path | None) -> None:
        if output is not None:
            if output.suffix != ".jsonl" or os.path.lexists(output):
                raise UserError(f"output: {output} must be a .jsonl file that does not exist yet; give another name")
            with about("output"):
                check_writable(output)
        with about("path"):
            self.entries, self.output = (existing := ExistingCaptions(path)).entries, output
            existing.check_tables([item.path for item, _ in self.entries if isinstance(item, Uncaptioned)])
        if not self.entries:
            raise UserError(f"path: '{printable(path)}' holds no clips; give a folder of clips or a manifest")
        if output is not None:
            _check_output_folder(output, path, self.entries)

    def _uncaptioned(self) -> Iterator[tuple[int, Sample]]:
        for number, (item, _) in enumerate(self.entries):
            if isinstance(item, Sample):
                continue
            try:
                if not isinstance(item, Uncaptioned):
                    raise UserError(item.reason)
                if self.output is None and not item.takes_sidecar:
                    raise UserError(f"{item.reason}, or have it captioned with {_FIX}")
                OnDisk(item.sample, Cache(None)).span()
                yield number, item.sample
            except UserError as error:
                log.warning("Skipped %s: %s", printable(item.path), printable(error))

    def _records(self, folder: Path, done: dict[int, dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for number, entry in enumerate(self.entries):
            record = _record(entry, folder)
            if number in done:
                record = record or {"path": os.path.relpath(entry.item.path, folder)}
                yield manifests.with_columns(record, done[number])
            elif record is not None:
                yield record
            else:
                log.warning("Not in the new manifest: %s", printable(entry.row.where if entry.row else entry.item.path))

    def run(self, captioner: Captioner, model: str, dry: bool) -> None:
        wanted, done = dict(self._uncaptioned()), {}
        for (number, sample), caption in zip(wanted.items(), captioner(wanted.values()), strict=True):
            if not caption:
                log.warning("Skipped %s: the model's caption is empty", printable(sample.path))
                continue
            log.info("%s: %s", printable(sample.path), caption)
            done[number] = {"caption": caption, **_provenance(model)}
            if self.output is None and not dry:
                _write_new(sample.path.with_name(f"{sample.path.name}.json"), [done[number]])
        if self.output is not None:
            records = list(self._records(self.output.parent, done))
            if not dry:
                _write_new(self.output, records)
                log.info("Manifest: %s", self.output)
        kept = sum(isinstance(item, Sample) for item, _ in self.entries)
        log.info(
            "%s %d model-labelled captions; %d were there already, and %d files are skipped.",
            "Would write" if dry else "Wrote",
            len(done),
            kept,
            len(self.entries) - kept - len(done),
        )
