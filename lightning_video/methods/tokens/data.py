"""Rows of text ids and frame codes, from a row file or cut from clips."""

import hashlib
import itertools
import json
import logging
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_video.core.batches import ChunkEncoder
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, described
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.cache import Clip
from lightning_video.datasets.clips import Item, Splits
from lightning_video.datasets.file_clip import FileClip
from lightning_video.datasets.held_out import MOST_HELD_OUT
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.order import Mixture, item_at
from lightning_video.methods.tokens.row_file import TYPE, RowFile, RowFormat, write_rows

FILE_NAME = "rows.bin"
SAMPLED_ROWS = 1024  # the number of rows that are sampled to find durations and to hash the file

log = logging.getLogger(__name__)


class TokenBatch(NamedTuple):
    rows: Tensor  # [B, T + F * P]
    pixels: Tensor  # [B, 3, F, H, W] for held-out clips if the regime needs them; otherwise [B, 0]
    sample_index: Tensor
    valid: Tensor


class FileRows(Dataset[TokenBatch]):
    """The rows `numbers` of a row file: reshuffled every epoch if there is a seed, and otherwise in order."""

    def __init__(self, file: RowFile, numbers: Sequence[int] | np.ndarray, seed: int | None) -> None:
        self.file, self.numbers, self.seed = file, numbers, seed

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, sample_index: int) -> TokenBatch:
        count = len(self.numbers)
        number = self.numbers[sample_index % count if self.seed is None else item_at(sample_index, count, self.seed)]
        valid = torch.tensor(self.seed is not None or sample_index < count)
        return TokenBatch(self.file.read(np.array([number]))[0], torch.empty(0), torch.tensor(sample_index), valid)


class TokenRows(RegimeData):
    """A file of int32 rows, as `prepare` writes it for the token experiments. It is memory-mapped.

    Args:
        path: The row file. A JSON file of the same stem, if there is one, describes it.
        validation_rows: The rows at its end that are held out. By default those that `prepare` held out, or else a
            tenth of the file, up to 64.
    """

    @described
    def __init__(
        self,
        path: Location,
        *,
        validation_rows: Whole | None = None,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.file, self.validation_rows = RowFile(absolute(path)), validation_rows

    def grid(self) -> list[int] | None:
        with about("data.path"):
            return self.file.facts.get("grid")

    def open(self, form: RowFormat, durations: Mapping[float, list[int]]) -> None:
        """Open and check the file. The regime calls this instead of `check`, since rows have no frame size or rate.

        `durations` maps each duration that sampling will use to its token ids.
        """
        with about("data.path"):
            self.file.open(form)
        count, held_out = self.file.count, self.validation_rows
        if held_out is None:
            held_out = self.file.facts.get("held_out", min(count // 10, MOST_HELD_OUT))
        if held_out >= count:
            raise UserError(f"data.validation_rows: {held_out} would leave none of the {count} rows; hold out fewer")
        self.first_held_out = count - held_out
        sampled = np.array(random.Random(0).sample(range(count), min(count, SAMPLED_ROWS)))
        texts = [text[text != form.pad].tolist() for text in self.file.read(sampled)[:, : form.text_length]]
        if unseen := [each for each, ids in durations.items() if not any(text[: len(ids)] == ids for text in texts)]:
            log.warning(
                "regime.durations has %s, which sampling will ask for, but no text in %d rows of %s begins with that. "
                "Set it to the durations that the rows were made with.",
                *(unseen, len(texts), self.file.path),
            )

    def _hash_rows(self, count: int) -> str:
        """Hash a sample of the file's first `count` rows."""
        some = self.file.read(np.linspace(0, count - 1, SAMPLED_ROWS).astype(int)).numpy()
        return hashlib.sha256(some.tobytes()).hexdigest()

    def _starts_with_past_rows(self, past: dict[str, Any]) -> bool:
        count, _, digest = past["rows"]
        return bool(count <= self.file.count and self._hash_rows(count) == digest)

    def datasets(self, regime: Learner) -> tuple[FileRows, FileRows]:
        count, past = self.file.count, self.past
        self.held_out = range(self.first_held_out, count)
        self.comparable = past is None or self._starts_with_past_rows(past)
        if past is not None and self.comparable:
            self.held_out = range(past["rows"][1], past.get("held_out_to", past["rows"][0]))
        elif past is not None:
            log.warning("%s has other rows now, and the run may have seen those that are held out.", self.file.path)
        if not (held_out := self.held_out):
            log.warning("No row is held out, so there will be no validation and no samples.")
        training = range(held_out.start) if held_out.stop == count else np.r_[: held_out.start, held_out.stop : count]
        return FileRows(self.file, training, regime.seed), FileRows(self.file, held_out, None)

    def changes(self, regime: Learner) -> str | None:
        if self.past is None:
            return None
        if not self._starts_with_past_rows(self.past):
            return f"{self.file.path.name} has other rows"
        added = self.file.count - self.past["rows"][0]
        return f"{added} rows added" if added else ""

    def state_dict(self) -> dict[str, Any]:
        count = self.file.count
        return {"rows": [count, self.held_out.start, self._hash_rows(count)], "held_out_to": self.held_out.stop}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["rows"] != self.state_dict()["rows"]:
            log.warning("%s has changed since the checkpoint; training goes on with its new rows.", self.file.path)


class Spacing(NamedTuple):
    """How rows of one duration are cut from a clip."""

    text: list[int]  # the duration's token ids, which precede the caption
    offsets: list[int]  # each frame's offset from the row's first, at the data's frame rate


def offsets_of(duration: float, frames: int, fps: float) -> list[int]:
    """Space `frames` offsets evenly over `duration`, each rounded to the nearest frame."""
    return [int(duration * fps * frame / max(frames - 1, 1) + 0.5) for frame in range(frames)]


class ClipRows(Dataset[TokenBatch]):
    """Rows cut from clips. Training picks a random duration and start; held-out items cycle through the durations."""

    def __init__(self, items: list[Item], builder: "RowBatchBuilder", order: Mixture | None) -> None:
        self.items, self.order, self.form, self.spacings = items, order, builder.form, builder.spacings
        self.captions = {caption: builder.encode(caption) for caption in {item.clip.caption for item in items}}
        self.with_pixels, self.chunk = builder.with_pixels and order is None, builder.chunk
        self._pixels: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.items)

    def starts(self, item: Item, spacing: Spacing) -> range:
        """The frames at which a row may start. It may cross chunk boundaries but must stay within the item."""
        return range(item.chunks.start * self.chunk, item.chunks.stop * self.chunk - spacing.offsets[-1])

    def rows(self, item: Item, spacing: Spacing, starts: range) -> Tensor:
        first, last = starts[0] // self.chunk, (starts[-1] + spacing.offsets[-1]) // self.chunk
        frames = item.entry.read(slice(first, last + 1)).flatten(0, 2).long()
        codes = frames[torch.tensor(starts)[:, None] + torch.tensor(spacing.offsets) - first * self.chunk].flatten(1)
        text = spacing.text + self.captions[item.clip.caption] + [self.form.pad] * self.form.text_length
        return torch.cat([torch.tensor(text[: self.form.text_length]).expand(len(codes), -1), codes], 1)

    def _true_frames(self, index: int, spacing: Spacing) -> Tensor:
        if index not in self._pixels:
            clip, chunks = self.items[index].clip, self.items[index].chunks
            chunk = next(itertools.islice(clip.chunks(self.chunk), chunks.start, None))
            self._pixels[index] = chunk[:, spacing.offsets]
        return self._pixels[index]

    def __getitem__(self, sample_index: int) -> TokenBatch:
        if self.order is None:
            index = sample_index % len(self.items)
            item, spacing, skipped = self.items[index], self.spacings[index % len(self.spacings)], 0
        else:
            rng = random.Random(seed_of(self.order.seed, "row", sample_index))
            item, spacing = self.items[self.order.at(sample_index)], rng.choice(self.spacings)
            skipped = rng.randrange(len(self.starts(item, spacing)))
        row = self.rows(item, spacing, self.starts(item, spacing)[skipped : skipped + 1])[0]
        pixels = self._true_frames(index, spacing) if self.with_pixels else torch.empty(0)
        valid = self.order is not None or sample_index < len(self)
        return TokenBatch(row, pixels, torch.tensor(sample_index), torch.tensor(valid))


class RowBatchBuilder(NamedTuple):
    """How a token regime's rows are made from clips."""

    codec: ChunkEncoder
    encode: Callable[[str], list[int]]
    form: RowFormat
    spacings: Sequence[Spacing]
    with_pixels: bool
    ready: Callable[[torch.device], None]

    @property
    def chunk(self) -> int:
        """The number of frames that the longest row spans."""
        return max(spacing.offsets[-1] for spacing in self.spacings) + 1

    def samples(self, items: list[Item], order: Mixture | None) -> ClipRows:
        samples = ClipRows(items, self, order)
        room = self.form.text_length - max(len(spacing.text) for spacing in self.spacings)
        if order is not None and (cut := [i.clip.name for i in items if len(samples.captions[i.clip.caption]) > room]):
            names = ", ".join(cut[:10]) + ", ..." * (len(cut) > 10)
            log.warning("%d captions are cut to the %d tokens that model.text_length leaves: %s", len(cut), room, names)
        if order is not None and self.with_pixels and (uneven := [i.clip for i in items if self._is_uneven(i.clip)]):
            log.warning(
                "In %d clips, such as %s, a row's steps are no whole numbers of the file's own frames, which teaches "
                "judder. Give regime.durations whose steps are.",
                *(len(uneven), uneven[0].name),
            )
        return samples

    def _is_uneven(self, clip: Clip) -> bool:
        """Whether a row's step is not a whole number of the file's own frames, so that resampling causes judder."""
        if not isinstance(clip, FileClip) or clip.own_fps is None:
            return False
        steps = [spacing.offsets[1] * clip.own_fps / clip.format.fps for spacing in self.spacings]
        return not all(math.isclose(step, round(step), rel_tol=0.01) for step in steps)

    def check(self, folder: Path) -> None:
        """Refuse to overwrite anything but a row file that `write` made."""
        rows = folder / FILE_NAME
        if not (taken := [path for path in (rows, rows.with_suffix(".json")) if os.path.lexists(path)]):
            return
        with suppress(OSError, ValueError, TypeError, KeyError):
            metadata = json.loads(rows.with_suffix(".json").read_bytes())
            form = RowFormat(**{key: metadata[key] for key in RowFormat._fields if key != "vocabulary"}, vocabulary=0)
            if rows not in taken or rows.stat().st_size == metadata["rows"] * form.width * TYPE.itemsize:
                return
        raise UserError(f"output_dir: {taken[0]} is not as prepare wrote it; move it away, or give a new folder")

    def write(self, folder: Path, splits: Splits) -> None:
        """Write every row that training could sample, followed by the held-out rows."""
        training = self.samples(splits.training, Mixture([[range(len(splits.training))]], [1], 1, 0))
        held_out = self._replace(with_pixels=False).samples(splits.validation, None)

        def blocks() -> Iterator[Tensor]:
            for item, spacing in itertools.product(training.items, self.spacings):
                yield training.rows(item, spacing, training.starts(item, spacing))
            yield from (held_out[sample_index].rows[None] for sample_index in range(len(held_out)))

        if len({item.source for item in splits.training}) > 1:
            log.warning("A row file holds each row once, so data=rows will not follow the weights of data.sources.")
        if (folder / FILE_NAME).exists():
            log.warning("%s is replaced with the rows of these settings.", folder / FILE_NAME)
        try:
            count = write_rows(folder / FILE_NAME, blocks(), self.form, len(held_out))
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {folder} ({error}); free space or give another") from error
        log.info("Rows:          %s (%d, the last %d held out)", folder / FILE_NAME, count, len(held_out))
