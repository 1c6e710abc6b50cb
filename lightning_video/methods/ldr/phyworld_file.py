"""PhyWorld's HDF5 files and split files. No handle outlives a call, so loader workers share nothing."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import h5py
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.files import absolute, check_writable, publishing, write_text
from lightning_video.datasets.json_files import read_json
from lightning_video.methods.ldr.phyworld import FRAME_TIME, GIVEN, TASKS, Task, Truth, truth_of
from lightning_video.methods.ldr.simulator import FRAMES, SIZE, draw_scene, paint, simulate

VIDEO, POSITION, INIT, RADIUS = (f"{name}_streams" for name in ("video", "position", "init", "radius"))
SHARD_CLIPS = 1000
_INIT_WIDTH = {"uniform": 2, "parabola": 2, "collision": 4, "bouncing": 2, "looming": 3, "billiards": 2}
_PROBED = 16  # clips of each shard whose motion is checked against the task


class Entry(NamedTuple):
    shard: str
    row: int
    in_distribution: bool


def shard_name(shard: str | int) -> str:
    """YAML and the command line turn some names, such as 00000, into numbers."""
    return f"{shard:05d}" if isinstance(shard, int) else shard


def _decode(data: bytes) -> Tensor:
    """Decode an MP4 on one thread. A forked loader worker would deadlock on the threads of PyAV's shared converter."""
    converter = VideoReformatter()
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        (stream := container.streams.video[0]).codec_context.thread_count = 1
        frames = [converter.reformat(frame, format="rgb24", threads=1) for frame in container.decode(stream)]
    return torch.from_numpy(np.stack([frame.to_ndarray() for frame in frames]))


def _encode(frames: Tensor) -> np.ndarray:
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate=round(1 / FRAME_TIME), options={"crf": "18"})
        stream.height = stream.width = SIZE
        for frame in frames.numpy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return np.frombuffer(buffer.getvalue(), np.uint8)


def _possible_tasks(init: np.ndarray, positions: np.ndarray) -> list[Task]:
    """Infer which tasks the labels could belong to, since files do not name theirs. Zero columns may be padding."""
    if positions.ndim == 4:
        return ["collision"]
    if init[:, 2:].any():
        return ["looming"]
    heights = positions[..., 1]
    if np.ptp(heights, axis=1).max() < 0.05:
        return ["uniform", "looming"]
    if np.diff(heights).max() > 0.01:
        return ["bouncing", "billiards"]
    return ["parabola"] if heights.min() < 0 else ["parabola", "bouncing", "billiards"]


def _open_unlocked(path: Path) -> h5py.File:
    """Open without a lock if possible. If this process has the file open already, HDF5 requires the same locking."""
    for locking in (False, "best-effort"):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


class PhyWorldFile:
    def __init__(self, path: str | Path) -> None:
        self.path = absolute(path)

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        if not self.path.is_file():
            problem = "is a folder" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {problem}; give an HDF5 file")
        try:
            with _open_unlocked(self.path) as file:
                yield file
        except OSError as error:
            if isinstance(error, PermissionError):
                raise UserError(f"{self.path} cannot be read; correct its permissions") from error
            if "already open" in str(error):
                raise UserError(f"{self.path} is open for writing ({error}); close it in that program") from error
            raise UserError(f"{self.path} is damaged or not HDF5 ({error}); copy or download it again") from error

    def _group(self, file: h5py.File, name: str) -> h5py.Group:
        if not isinstance(group := file.get(name), h5py.Group):
            found = ", ".join(file) or "nothing"
            raise UserError(f"{self.path} has no group {name} (it holds {found}); give a file in PhyWorld's layout")
        return group

    def _stream(self, file: h5py.File, name: str, shard: str) -> h5py.Dataset:
        if not isinstance(stream := self._group(file, name).get(shard), h5py.Dataset):
            raise UserError(f"{self.path} has no dataset {name}/{shard}; {suggestion(shard, file[name])}")
        return stream

    def _bad_shape(self, stream: h5py.Dataset, needed: str) -> UserError:
        return UserError(
            f"{self.path}: {stream.name[1:]} is {list(stream.shape)} of {stream.dtype}, but must be {needed}; "
            "give a file in PhyWorld's layout"
        )

    def _videos(self, file: h5py.File, shard: str) -> h5py.Dataset:
        videos = self._stream(file, VIDEO, shard)
        if videos.ndim != 1 or h5py.check_vlen_dtype(videos.dtype) != np.uint8:
            raise self._bad_shape(videos, "[clips] of variable-length uint8, each an MP4 file")
        return videos

    def shards(self) -> list[str]:
        with self._opened() as file:
            if not (names := sorted(self._group(file, VIDEO))):
                raise UserError(f"{self.path} has no shard in {VIDEO}; give a file with clips")
            return names

    def check(self, task: Task, frames: int, shards: Sequence[str]) -> dict[str, int]:
        """Check each shard's layout against the task, without decoding video, and return its number of clips."""
        with self._opened() as file:
            return {shard: self._check_shard(file, shard, task, frames) for shard in shards}

    def _check_shard(self, file: h5py.File, shard: str, task: Task, frames: int) -> int:
        count = len(self._videos(file, shard))
        init, positions = self._stream(file, INIT, shard), self._stream(file, POSITION, shard)
        if init.dtype.kind not in "fiu" or init.shape not in [(count, width) for width in (2, 3, 4)]:
            raise self._bad_shape(init, f"[{count}, 2 to 4] numbers")
        if positions.dtype.kind not in "fiu" or positions.shape[2:] not in ((2,), (2, 2)) or len(positions) != count:
            raise self._bad_shape(positions, f"[{count}, frames, 2] numbers, or [{count}, frames, 2, 2] for collision")
        if (length := positions.shape[1]) < frames:
            raise UserError(f"{self.path}: shard {shard} has clips of {length} frames; lower regime.frames={frames}")
        if count and task not in (shown := _possible_tasks(init[:_PROBED], positions[:_PROBED])):
            raise UserError(
                f"{self.path}: shard {shard} looks like {shown[0]}, not {task}; "
                "list the file under that task, or choose among its shards with shards=[...]"
            )
        if init.shape[1] < _INIT_WIDTH[task]:
            raise self._bad_shape(init, f"[{count}, {_INIT_WIDTH[task]}] for {task}")
        if task == "looming" and (radii := self._stream(file, RADIUS, shard)).shape != (count, length):
            raise self._bad_shape(radii, f"[{count}, {length}]")
        return count

    def video(self, shard: str, row: int) -> Tensor:
        """uint8 `[T, H, W, 3]`."""
        with self._opened() as file:
            if row >= len(videos := self._videos(file, shard)):
                raise UserError(f"{self.path}: shard {shard} has {len(videos)} clips, so no row {row}; rows start at 0")
            data = videos[row].tobytes()
        try:
            return _decode(data)
        except (av.FFmpegError, ValueError, IndexError) as error:
            raise UserError(f"{self._named(shard, row)} is no MP4 that can be decoded; restore the file") from error

    def _named(self, shard: str, row: int) -> str:
        return f"{self.path}: row {row} of shard {shard}"

    def clip(self, task: Task, shard: str, row: int, frames: int) -> tuple[Tensor, Truth]:
        """The first `frames` of a clip in a shard that has been checked."""
        if len(video := self.video(shard, row)) < frames:
            raise UserError(f"{self._named(shard, row)} has {len(video)} frames; lower regime.frames={frames}")
        with self._opened() as file:
            labels = [file[INIT][shard][row, : _INIT_WIDTH[task]], file[POSITION][shard][row, :frames]]
            labels += [file[RADIUS][shard][row, :frames]] if task == "looming" else []
        if not all(np.isfinite(label).all() for label in labels):
            raise UserError(f"{self._named(shard, row)} has labels that are not finite; correct them")
        return video[:frames], truth_of(task, *(label.astype(np.float64) for label in labels))


def read_split(path: str | Path) -> list[Entry]:
    form = 'write a JSON list of [shard, row, is_id], such as [["00000", 0, true]]'
    rows = read_json(absolute(path))
    if not isinstance(rows, list) or not rows:
        raise UserError(f"{path} lists no clips; {form}")
    entries: dict[tuple[str, int], Entry] = {}
    for number, listed in enumerate(rows, 1):
        shard, row, is_id = listed if isinstance(listed, list) and len(listed) == 3 else (None, None, None)
        if type(shard) not in (str, int) or type(row) is not int or row < 0 or is_id not in (False, True):
            raise UserError(f"{path}: entry {number} is {json.dumps(listed)[:60]}; {form}")
        entry = Entry(shard_name(shard), row, bool(is_id))  # type: ignore[arg-type]
        if entries.setdefault((entry.shard, row), entry) is not entry:
            raise UserError(f"{path} lists row {row} of shard {entry.shard} twice; remove entry {number}")
    return list(entries.values())


def _write_shard(file: h5py.File, shard: str, task: Task, truths: Sequence[Truth]) -> None:
    videos = file.create_dataset(f"{VIDEO}/{shard}", (len(truths),), h5py.vlen_dtype(np.uint8))
    for row, truth in enumerate(truths):
        videos[row] = _encode(paint(truth))
    _, init, positions, radii = (torch.stack(column).numpy() for column in zip(*truths, strict=True))
    file[f"{INIT}/{shard}"] = init[:, : _INIT_WIDTH[task]]
    file[f"{POSITION}/{shard}"] = positions if task == "collision" else positions[:, :, 0]
    if task == "looming":
        file[f"{RADIUS}/{shard}"] = radii[:, :, 0]


def write_phyworld(
    path: str | Path, task: Task, clips: int, ood_clips: int = 0, *, frames: int = FRAMES, seed: int = 0
) -> Path:
    """Simulate a file in PhyWorld's layout. Its split is written beside it, with the suffix .json, and returned.

    Args:
        path: A new HDF5 file.
        task: uniform, parabola, collision, bouncing, looming or billiards.
        clips: The number of in-distribution clips. They come first.
        ood_clips: The number of out-of-distribution clips.
        frames: The length of every clip.
        seed: Files with the same seed start with the same clips.
    """
    if task not in TASKS:
        raise UserError(f"there is no task '{task}'; {suggestion(str(task), TASKS)}")
    if min(clips, ood_clips) < 0 or clips + ood_clips < 1 or frames <= GIVEN:
        raise UserError(f"clips={clips}, ood_clips={ood_clips}, frames={frames}: ask for a clip of 4 frames or more")
    target, split = absolute(path), absolute(path).with_suffix(".json")
    if target == split:
        raise UserError(f"path: {target} is the name that its split needs; end it in .hdf5")
    for each in filter(Path.exists, (target, split)):
        raise UserError(f"path: {each} exists already; give a new name, or remove it")
    with about("path"):
        check_writable(target)
    entries = [Entry(shard_name(n // SHARD_CLIPS), n % SHARD_CLIPS, n < clips) for n in range(clips + ood_clips)]
    with publishing(target) as draft, h5py.File(draft, "w") as file:
        for first in range(0, len(entries), SHARD_CLIPS):
            shard = entries[first : first + SHARD_CLIPS]
            scenes = [draw_scene(task, e.in_distribution, frames, seed_of(seed, "file", task, *e)) for e in shard]
            _write_shard(file, shard[0].shard, task, [simulate(scene, frames) for scene in scenes])
    write_text(split, json.dumps(entries) + "\n")
    return split
