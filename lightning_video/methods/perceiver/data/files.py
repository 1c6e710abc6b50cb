"""Reading the tasks' annotation files. The media that they name are opened only when they are used."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.files import absolute
from lightning_video.core.option import Location, option
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.columns import tidy
from lightning_video.datasets.json_files import read_json
from lightning_video.datasets.listing import Sample
from lightning_video.datasets.locating import Locator
from lightning_video.datasets.text_files import lines_of, read_lines, read_text
from lightning_video.methods.perceiver.batches import TEXT_KINDS
from lightning_video.methods.perceiver.data.items import Item, Items
from lightning_video.methods.perceiver.data.tables import Labelled, class_key, labelled_texts, numbered
from lightning_video.methods.perceiver.data.visuals import OnDisk

ZOOM = (256 / 224, 320 / 224)
JOINED_WORDS = 512  # a passage of a corpus ends once it has this many words
VALIDATED_WORDS = 128  # in validation, a new passage starts after this many words
SUBSETS = ("training", "validation", "testing")  # "testing" is not used
Zoom = Annotated[float, Field(ge=1)]
Targets = list[list[str]]

log = logging.getLogger(__name__)


@contextmanager
def _json(path: Path, layout: str) -> Iterator[Any]:
    """Yield the parsed file. A lookup or type error in the `with` block is reported as a fault in its layout."""
    try:
        yield read_json(path)
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        lack = f"lacks {error}" if isinstance(error, KeyError) else "has another layout"
        raise UserError(f"{path} {lack}; write {layout}") from error


def _nonempty_text(value: Any) -> str:
    if not (text := tidy(value)):
        raise ValueError
    return text


def read_targets(path: Path) -> Targets:
    with _json(path, 'a list of names, or of lists of synonyms: ["cat", ["dog", "hound"]]') as names:
        if not isinstance(names, list) or len(names) < 2 or not all(isinstance(n, str | list) and n for n in names):
            raise TypeError
        return [list(map(_nonempty_text, [name] if isinstance(name, str) else name)) for name in names]


class _Media:
    """Finds the files that one annotation file names, and leaves out with a warning those that are not there."""

    def __init__(self, root: Path, listing: Path, key: str = "root_path") -> None:
        self.locator, self.listing, self.key, self.cache = Locator(root), listing, key, Cache(None)

    def items(self, named: Sequence[tuple[str, Item]]) -> list[Item]:
        paths = {name: self.locator.find(name) for name, _ in named}
        if missing := [name for name, path in paths.items() if path is None]:
            where = f"{len(missing)} of the {len(paths)} files in {self.listing}, such as {missing[0]}, are not in"
            if len(missing) == len(paths):
                raise UserError(f"{where} {self.locator.folder}; set {self.key} to their folder")
            log.warning("%s %s. They are left out.", where, self.locator.folder)
        found = {name: OnDisk(Sample(path, ""), self.cache) for name, path in paths.items() if path is not None}
        return [item._replace(visual=found[name]) for name, item in named if name in found]


def _warn_of_overlap(training: Sequence[Item], validation: Sequence[Item], listing: Path) -> None:
    real = functools.cache(Path.resolve)

    def files(items: Sequence[Item]) -> set[Path]:
        paths = (item.visual.sample.path for item in items if isinstance(item.visual, OnDisk))
        return {path.resolve() if path.is_symlink() else real(path.parent) / path.name for path in paths}

    if (held_out := files(validation)) and (both := held_out & files(training)):
        log.warning(
            "%d of the %d held-out files in %s, such as %s, are also trained on. If the held-out ones are in another "
            "folder, set files.validation_root_path.",
            len(both),
            len(held_out),
            listing,
            min(both),
        )


def _categories(path: Path) -> dict[str, int]:
    rows = numbered(path, None, "a class, a tab and its index")
    indices = {class_key(row.texts[0]): row.label for row in rows}
    if sorted(indices.values()) != list(range(len(rows))) or len(rows) < 2:
        raise UserError(f"{path} must number two or more different classes from 0, with no gap or repeat")
    return indices


def _video_classes(path: Path, classes: dict[str, int], subset: str, root: Path) -> list[tuple[str, Item]]:
    excluded = path.with_name("exclude_list.txt")
    left_out = {line.strip() for _, line in read_lines(excluded)} if excluded.exists() else set()
    layout, named = '{"database": {name: {"subset": "training", "annotations": {"label": class}}}}', []
    with _json(path, layout) as value:
        for name, entry in value["database"].items():
            if entry["subset"] not in SUBSETS:
                raise UserError(f"{path} puts {name} in the subset '{entry['subset']}'; write {' or '.join(SUBSETS)}")
            if entry["subset"] == subset and name not in left_out:
                if (label := class_key(written := entry["annotations"]["label"])) not in classes:
                    raise UserError(f"{path} gives {name} the class '{written}'; {suggestion(label, classes)}")
                folder = label if (root / subset / label).is_dir() else written
                named.append((f"{subset}/{folder}/{name}", Item(None, (), {classes[label]: 1.0})))
    return named


def _captions(path: Path) -> list[tuple[str, Item]]:
    layout = '{"images": [{"id", "file_name"}], "annotations": [{"image_id", "caption"}]}, with no empty caption'
    with _json(path, layout) as value:
        names = {str(each["id"]): _nonempty_text(each["file_name"]) and each["file_name"] for each in value["images"]}
        captions = defaultdict(list)
        if len(names) < len(value["images"]):
            raise UserError(f"{path} gives two images one id; make the ids differ")
        for each in value["annotations"]:
            if (key := str(each["image_id"])) not in names:
                raise UserError(f"{path} has a caption for image_id {key}, which is not among its images; add it")
            captions[key].append(_nonempty_text(each["caption"]))
    return [(names[key], Item(None, tuple(own))) for key, own in captions.items()]


def _questions(path: Path, answers: Path, count: int, pattern: str) -> list[tuple[str, Item]]:
    scores = {}
    with _json(answers, '[{"question_id", "labels", "scores"}], with a score for each label') as value:
        for each in value:
            own = dict(zip(each["labels"], map(float, each["scores"]), strict=True))
            if not all(isinstance(n, int) and 0 <= n < count and 0 <= score <= 1 for n, score in own.items()):
                ranges = f"labels from 0 to {count - 1} and scores from 0 to 1"
                raise UserError(f"{answers}: question {each['question_id']} needs {ranges}")
            scores[str(each["question_id"])] = own
    with _json(path, '{"questions": [{"question_id", "image_id", "question"}]}') as value:
        asked = [(str(q["question_id"]), q["image_id"], _nonempty_text(q["question"])) for q in value["questions"]]
    for key in (key for key, _, _ in asked if key not in scores):
        raise UserError(f"{answers} has no answer to question {key}; add one, or remove the question")
    try:
        return [(pattern.format(image), Item(None, (text,), scores[key])) for key, image, text in asked]
    except (ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"'{pattern}' cannot name a file by its image_id; write as in COCO_val2014_{{:012d}}"
        ) from error


class _Corpus(Sequence[Item]):
    """A text file as passages of consecutive lines. In training, a passage starts at every line."""

    def __init__(self, path: Path, training: bool) -> None:
        self.lines = [line for _, line in lines_of(read_text(path))]
        self.starts: Sequence[int] = range(len(self.lines))
        if not training:
            starts = [0]
            while starts[-1] < len(self.lines):
                starts.append(self._end(starts[-1], VALIDATED_WORDS))
            self.starts = starts[:-1]

    def _end(self, line: int, words: int) -> int:
        while words > 0 and line < len(self.lines):
            words, line = words - len(self.lines[line].split()) - 1, line + 1
        return line

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        return Item(None, tuple(self.lines[(first := self.starts[number]) : self._end(first, JOINED_WORDS)]))


@option
class TaskFiles:
    """A task's examples as annotation files, whose format follows from its kind."""

    path: Location | None = None  # the training annotations; for classes of videos, annotation.json with both subsets
    validation_path: Location | None = None  # the validation annotations
    root_path: Location | None = None  # the folder of the pictures or clips; by default that of the annotations
    validation_root_path: Location | None = None  # the folder of the validation pictures or clips, if it differs
    targets_path: Location | None = None  # JSON: the names of the classes or answers, or lists of their synonyms
    answers_path: Location | None = None  # for vqa: the answers to `path`
    validation_answers_path: Location | None = None  # for vqa: the answers to `validation_path`
    names: tuple[str, str] = ("{}", "{}")  # for vqa: how image_id names a file, in training and in validation
    zoom: tuple[Zoom, Zoom] = ZOOM  # in training, the range of the short side as a multiple of the encoder's size
    flip: bool = True  # mirror half of the training examples; never for vqa

    def __post_init__(self) -> None:
        if self.path is None and self.validation_path is None:
            raise UserError("path is missing; name the task's annotation file")

    def _check_keys(self, kind: str, video_classes: bool) -> None:
        needed = {
            "targets_path": kind in ("vqa", "text_classification") or (kind == "classification" and not video_classes),
            "answers_path": kind == "vqa" and self.path is not None,
            "validation_answers_path": kind == "vqa" and self.validation_path is not None,
        }
        allowed = needed | {"root_path": kind not in TEXT_KINDS, "validation_path": not video_classes}
        allowed["targets_path"] |= video_classes
        allowed["validation_root_path"] = kind not in TEXT_KINDS and self.validation_path is not None
        if kind in TEXT_KINDS and (self.zoom != ZOOM or not self.flip):
            raise UserError(f"files.{'zoom' if self.flip else 'flip'} has no effect on text; remove it")
        if self.names != ("{}", "{}") and kind != "vqa":
            raise UserError("files.names is for vqa; remove it")
        for name, may in allowed.items():
            if needed.get(name) and getattr(self, name) is None:
                raise UserError(f"files.{name} is missing; kind={kind} needs it")
            if not may and getattr(self, name) is not None:
                raise UserError(f"files.{name} has no effect on this task; remove it")

    def _media(self, path: Path, training: bool) -> _Media:
        root = self.root_path if training else self.validation_root_path or self.root_path
        return _Media(absolute(root or path.parent), path, "root_path" if training else "validation_root_path")

    def _classes(self, kind: str, path: Path, training: bool, targets: Targets) -> list[list[Item]]:
        """Return a table's items for this split, and those that its split column moves from training to validation."""
        layout = "a relative path and a class index"
        rows = labelled_texts(path, targets) if kind in TEXT_KINDS else numbered(path, len(targets), layout)
        own = [row for row in rows if row.split in (None, "train" if training else "validation")]
        is_both = self.validation_path is not None and absolute(self.validation_path) == path
        moved = [row for row in rows if row.split == "validation" and training and not is_both]
        if tests := sum(row.split == "test" for row in rows):
            log.warning("Left out %d rows of %s, whose split is test.", tests, path)

        def items(side: list[Labelled]) -> list[Item]:
            if kind in TEXT_KINDS:
                return [Item(None, row.texts, {row.label: 1.0}) for row in side]
            return self._media(path, training).items([(row.texts[0], Item(None, (), {row.label: 1.0})) for row in side])

        return [items(own), items(moved)]

    def _split(self, kind: str, path: Path, training: bool, targets: Targets) -> Sequence[Item]:
        if kind == "masked_lm":
            return _Corpus(path, training)
        if kind != "vqa":
            return self._media(path, training).items(_captions(path))
        answers = absolute((self.answers_path if training else self.validation_answers_path) or "")
        return self._media(path, training).items(_questions(path, answers, len(targets), self.names[not training]))

    def _videos(self, path: Path, targets: Targets) -> Items:
        classes, root = _categories(path.with_name("category_mapping.txt")), absolute(self.root_path or path.parent)
        if targets and len(targets) != len(classes):
            raise UserError(
                f"files.targets_path names {len(targets)} classes, not the {len(classes)} of category_mapping.txt"
            )
        training, held_out = (
            _Media(root, path).items(_video_classes(path, classes, subset, root))
            for subset in ("training", "validation")
        )
        if not held_out:
            log.warning("%s has no clip in the subset validation, so its task is not validated.", path)
        names = [[name.replace("_", " ")] for name in sorted(classes, key=classes.__getitem__)]
        return Items(training, held_out, targets or names, self.zoom, self.flip)

    def items(self, kind: str, video: bool) -> Items:
        self._check_keys(kind, video_classes := kind == "classification" and video)
        with about("files.targets_path"):
            targets = [] if self.targets_path is None else read_targets(absolute(self.targets_path))
        if video_classes:
            return self._videos(absolute(self.path or ""), targets)
        splits: list[Sequence[Item]] = [[], []]
        for side, path in enumerate((self.path, self.validation_path)):
            if path is None:
                continue
            if kind.endswith("classification"):
                own, moved = self._classes(kind, absolute(path), not side, targets)
                splits[side] = [*splits[side], *own]
                splits[1] = [*splits[1], *moved]
            else:
                splits[side] = self._split(kind, absolute(path), not side, targets)
            if not splits[side]:
                raise UserError(f"{path} lists no example for {SUBSETS[side]}; add some, or remove that setting")
        if kind not in TEXT_KINDS and self.validation_path is not None:
            _warn_of_overlap(splits[0], splits[1], absolute(self.validation_path))
        return Items(splits[0], splits[1], targets, self.zoom, self.flip and kind != "vqa")
