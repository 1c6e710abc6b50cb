"""The work of the `evaluate` command: a run's held-out scores and new samples, or the scores of any videos."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import Field

from lightning_video import config
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, check_writable, discard, drafting, is_taken, unused, write_json
from lightning_video.core.option import Count, Location, Whole, option
from lightning_video.core.request import Request
from lightning_video.core.run_dir import STARTERS, RunDir
from lightning_video.core.tables import aligned, write_csv
from lightning_video.data import DemoWorld, VideoFolder
from lightning_video.datasets.clips import ClipData, Item
from lightning_video.datasets.file_clip import printable
from lightning_video.datasets.listing import Sample, Scan, Skipped
from lightning_video.datasets.prompts import read_prompts
from lightning_video.datasets.ranks import progress
from lightning_video.datasets.run_split import RecordedClip
from lightning_video.engine.callbacks.report import score_table, write_comparison
from lightning_video.media.video_out import to_frames
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.opening import open_run
from lightning_video.methods.removal.base import RemovingRegime
from lightning_video.metrics import VideoFeatures
from lightning_video.regimes import Regime, TokenRegime
from lightning_video.scoring.features import Judge
from lightning_video.training.messages import log
from lightning_video.training.score import validated
from lightning_video.training.video_scores import VideoScores, fidelity, name_in, shrunk, videos_in

FORMAT = 1
SCORES, TABLE, VIDEOS, COMPARISON = _OUTPUTS = "scores.json", "videos.csv", "videos", "comparison.mp4"
HELD_OUT_PROMPTS = 12
SEEDS = 2
_OF_RUNS = ("prompts", "seeds", "seed", "held_out", "ema")
_OF_SAMPLES = ("prompts", "seeds", "seed", "frames", "size", "reference", "judge")
_WITH_PIXELS = (DemoWorld, VideoFolder)
_SIDE = 256


@option
class Evaluation:
    """The settings of the `evaluate` command."""

    run: Location | None = None  # a run directory, or starter:<name>
    videos: Location | None = None  # instead, a folder of videos, a manifest or one video
    reference: Location | None = None  # real videos to compare with
    backbone: Location | None = None  # a model of pictures, for the distances between features
    judge: Location | None = None  # a model of text and video, for their similarity
    frames: Annotated[int, Field(ge=2)] | None = None  # of each video
    size: Annotated[int, Field(ge=16)] | None = None  # larger videos are scored at this short side
    chunk: Annotated[int, Field(ge=2)] | None = None  # frames in a chunk of the videos, for the seams
    prompts: Location | None = None  # a text file, in place of the run's held-out captions
    seeds: Count | None = None  # videos for each prompt
    seed: Whole | None = None  # of the first video
    held_out: bool | None = None  # false leaves the run's data alone
    ema: bool | None = None  # false takes the last trained weights
    output_dir: Location | None = None  # where the results go
    trust: bool = False  # let a run's config name code from outside this package

    def given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def check(self) -> None:
        if (self.run is None) == (self.videos is None):
            raise UserError("give one of run=<run directory> and videos=<folder>")
        if self.run is None and (unused := self.given(_OF_RUNS)):
            raise UserError(f"{unused[0]} is for a run, and has no effect on videos; remove it")
        if self.run is not None and self.chunk is not None:
            raise UserError("chunk is for videos, since a run knows its own; remove it")
        if self.held_out is False and self.prompts is None:
            raise UserError("held_out=false leaves nothing to score; add prompts=<file>")
        if self.backbone and not self.reference and (self.run is None or self.held_out is False):
            raise UserError("backbone measures the distance to real videos; add reference=<folder>")


def _is_evaluation(folder: Path) -> bool:
    try:
        return {"format", "scores", "settings"} <= set(json.loads((folder / SCORES).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def _destination(settings: Evaluation, run: RunDir | None) -> Path:
    """Choose the output folder, refusing one that holds anything but an earlier evaluation."""
    if settings.output_dir is not None:
        folder = absolute(settings.output_dir)
    elif run is not None and not run.path.is_relative_to(STARTERS):
        folder = run.path / "eval"
    else:
        stem = absolute("evaluations") / (absolute(settings.videos or "").stem if run is None else run.path.name)
        folder = unused(stem)
    if is_taken(folder) and not _is_evaluation(folder):
        raise UserError(f"output_dir: {folder} holds something other than an evaluation; give a new folder")
    for key in settings.given(("videos", "reference", "prompts")):
        if any(absolute(getattr(settings, key)).is_relative_to(folder / name) for name in _OUTPUTS):
            raise UserError(f"output_dir: the results in {folder} would replace what {key} names; give another folder")
    with about("output_dir"):
        check_writable(folder / SCORES)
    return folder


def _table(scores: dict[str, float]) -> str:
    names = [name for name in scores if not name.startswith("val/") and not name.endswith("_reference")]
    sides = {"videos": "", "reference": "_reference"} if any(n.endswith("_reference") for n in scores) else {"": ""}
    lines = [[n, *(f"{scores[n + s]:.4g}" if n + s in scores else "-" for s in sides.values())] for n in names]
    return aligned([["", *sides], *lines])


class Evaluator:
    """Runs an evaluation. The constructor makes every check that needs no weights."""

    def __init__(self, settings: Evaluation, regime: Regime | None, run: RunDir | None) -> None:
        self.settings, self.regime, self.run = settings, regime, run
        self.folder = _destination(settings, run)
        self.videos, self.references = self._listed("videos"), self._listed("reference")
        self.skipped: list[Skipped] = [*self.videos.skipped, *self.references.skipped]
        self.prompts, self.chunk = list[str](), settings.chunk
        self.pictures: dict[str, dict[str, Path]] = {}  # the settings of `generate` that go with a prompt
        self.data: Any = None
        self.record: dict[str, Any] = {}
        if settings.prompts is not None:
            with about("prompts"):
                self.prompts = read_prompts(absolute(settings.prompts))
        if regime is not None and run is not None:
            self._check_run(regime, run)
        elif settings.judge is not None and not any(sample.caption for sample in self.videos.samples):
            raise UserError("judge compares videos with their captions, and these have none; add a .txt beside each")
        if settings.judge is not None and (marked := sum(bool(sample.labelled_by) for sample in self.videos.samples)):
            log.warning("%d captions are model-labelled, so their similarity shows agreement between models.", marked)

    def _listed(self, key: str) -> Scan:
        with about(key):
            return Scan([], []) if (path := getattr(self.settings, key)) is None else videos_in(absolute(path))

    def _check_run(self, regime: Regime, run: RunDir) -> None:
        settings = self.settings
        self.record = {"step": run.checkpoint()["global_step"]}
        if settings.prompts and isinstance(regime, LatentRegime) and regime.pictures and regime.pictures.required:
            raise UserError("prompts: this model needs a picture for each; remove it, to use the held-out clips")
        try:
            if settings.held_out is not False:
                self.data = config.build(run.read_config()["data"], "data", trust=settings.trust)
                self.data.follow(regime, run.checkpoint(), run)
                regime.check_once(self.data)
        except UserError as error:
            if not _takes_prompts(regime):
                raise
            raise UserError(f"{error}. Or do without the run's data: held_out=false prompts=<file>") from error
        if not _takes_prompts(regime):
            if unused := settings.given(_OF_SAMPLES + ("backbone",) * (not isinstance(regime, RemovingRegime))):
                name = type(regime).__name__
                raise UserError(f"{unused[0]} is for videos made from prompts, and {name} makes none; remove it")
        elif settings.backbone and not settings.reference and not isinstance(self.data, _WITH_PIXELS):
            raise UserError("backbone measures the distance to real videos, and the data has none; add reference=")
        if isinstance(regime, LatentRegime) and regime.history and regime.window.chunk > 1:
            self.chunk = regime.codec.pixel_frames(regime.window.chunk)

    def _held_out(self, regime: Regime, draft: Path) -> dict[str, float]:
        if self.data is None:
            return {}
        regime.scores = validated(regime, self.data, None, {})
        if regime.scores.clips:
            write_comparison(draft / COMPARISON, regime)
        if regime.scores.values:
            log.info("\n%s", score_table(regime))
        if isinstance(self.data, ClipData) and self.data.scores_training_set:
            log.warning("This run holds nothing out, so its own captions and reference clips are ones it trained on.")
        if _takes_prompts(regime) and not self.prompts and isinstance(self.data, ClipData):
            items = {item.clip.caption: item for item in self.data.splits.validation}
            self.prompts = list(items)[:HELD_OUT_PROMPTS]
            for number, prompt in enumerate(self.prompts, 1):
                self.pictures[prompt] = _write_pictures(regime, self.data, items[prompt], draft / VIDEOS / f"{number}")
        if not (regime.scores.values or self.prompts):
            raise UserError("this run holds no data out" + "; add prompts=<file>" * _takes_prompts(regime))
        return regime.scores.values

    def _generate(self, regime: Regime, folder: Path) -> dict[Sample, int]:
        """Generate the videos to score, and return each with the seed that reproduces it in `generate`."""
        settings, made = self.settings, {}

        def request(prompt: str, **more: Any) -> Request:
            return regime.request(prompt=prompt, **self.pictures.get(prompt, {}), **more)

        prompts = [prompt for prompt in self.prompts for _ in range(settings.seeds or SEEDS)]
        regime.result.encode_requests(request(prompt) for prompt in self.prompts)
        for index, prompt in enumerate(progress(prompts, "Generating")):
            path, seed = folder / f"{index + 1:04d}.mp4", (settings.seed or 0) + index
            regime.result.write(request(prompt, seed=seed, frames=settings.frames), path)
            path.with_suffix(".txt").write_text(prompt + "\n", encoding="utf-8")
            made[Sample(path, prompt)] = seed
        return made

    def _add_held_out_clips(self, scorer: VideoScores, regime: Regime) -> None:
        """Use the held-out clips as the reference if none is given, without drift, for which they are too short."""
        if self.settings.reference is None and isinstance(self.data, _WITH_PIXELS):
            length = regime.needs(self.data).frames
            present = [item for item in self.data.splits.validation if not isinstance(item.clip, RecordedClip)]
            for item in progress(present, "Scoring references"):
                chunks = itertools.islice(item.clip.chunks(length), item.chunks.start, item.chunks.stop)
                pixels = shrunk(torch.cat(list(chunks), 1)[:, : self.settings.frames], self.settings.size or _SIDE)
                scores = scorer.add(pixels[None], self.data.check().fps, item.clip.caption, reference=True)
                for name in [name for name in scores if name.endswith("_drift")]:
                    del scores[name]

    def _paired(self, sample: Sample, name: str, targets: dict[str, list[Sample]]) -> dict[str, float]:
        """Return PSNR and SSIM against the reference of the same name, whatever its suffix."""
        same = [each for each in targets.get(str(Path(name).with_suffix("")), []) if each.cut == sample.cut]
        same = [each for each in same if each.path.suffix == sample.path.suffix] or same
        try:
            if len(same) > 1:
                raise UserError("there are several; keep one")
            return fidelity(sample, same[0], self.settings.frames) if same else {}
        except UserError as error:
            log.warning("%s is not compared with the reference of its name: %s.", name, error)
            return {}

    def _rows(self, scorer: VideoScores, samples: list[Sample], root: Path) -> list[dict[str, Any]]:
        settings, rows, targets = self.settings, [], dict[str, list[Sample]]()
        how = settings.frames, settings.size or _SIDE, self.skipped
        for sample, _ in scorer.add_files(self.references.samples, *how, reference=True):
            name = name_in(absolute(settings.reference or ""), sample.path)
            targets.setdefault(str(Path(name).with_suffix("")), []).append(sample)
        if self.references.samples and not targets:
            raise UserError(f"reference: none of its videos can be scored. {_reason(self.skipped[-1])}")
        if self.run is None and len(samples) == len(self.references.samples) == 1 and samples[0].path == root:
            targets = {root.stem: self.references.samples}  # two clips need not share a name
        for sample, row in scorer.add_files(samples, *how):
            name = name_in(root, sample.path)
            paired = self._paired(sample, name, targets) if self.run is None else {}
            scorer.values[""][-1] |= paired
            rows.append({"scored": name, "caption": sample.caption, **row, **paired})
        if samples and not rows:
            raise UserError(f"videos: none of them can be scored. {_reason(self.skipped[-1])}")
        return rows

    def _work(self, draft: Path, judge: Callable[[], Judge | None]) -> dict[str, float]:
        settings, regime, scores = self.settings, self.regime, dict[str, float]()
        with about("backbone"):
            features = None if settings.backbone is None else VideoFeatures(settings.backbone)
        if isinstance(regime, RemovingRegime):
            regime.features, features = features, None
        scorer = VideoScores(self.chunk, features, judge())
        if regime is not None and self.run is not None:
            scores |= self._held_out(open_run(regime, self.run), draft)
            made = self._generate(regime, draft / VIDEOS)
            if made:
                self._add_held_out_clips(scorer, regime)
            rows = self._rows(scorer, list(made), draft)
            rows = [row | {"seed": seed} for row, seed in zip(rows, made.values(), strict=True)]
        else:
            rows = self._rows(scorer, self.videos.samples, absolute(settings.videos or ""))
        if rows:
            write_csv(draft / TABLE, rows)
        self.record |= {"videos": len(rows), "references": len(scorer.values["_reference"])}
        return {name: value for name, value in (scores | scorer.summary()).items() if math.isfinite(value)}

    def __call__(self, judge: Callable[[], Judge | None]) -> Path:
        """Write the evaluation, replacing an earlier one only once it is complete. `judge` loads the judge."""
        try:
            with drafting(self.folder) as draft:
                draft.mkdir()
                scores = self._work(draft, judge)
                skipped = [_reason(item) for item in self.skipped]
                given = {key: value for key, value in dataclasses.asdict(self.settings).items() if value is not None}
                given = {key: printable(value) if isinstance(value, str) else value for key, value in given.items()}
                record = {"format": FORMAT, "scores": scores, **self.record, "skipped": skipped, "settings": given}
                write_json(draft / SCORES, record)
                self.folder.mkdir(exist_ok=True)
                for name in _OUTPUTS:
                    if name != SCORES:
                        discard(self.folder / name)
                    if (draft / name).exists():
                        (draft / name).replace(self.folder / name)
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.folder} ({error}); give another folder") from error
        if self.record["videos"]:
            log.info("\n%s", _table(scores))
        log.info("")
        for line in skipped:
            log.info("Skipped %s", line)
        if self.record["videos"]:
            log.info("Videos:  %s (%d scored, %d skipped)", self.folder / TABLE, self.record["videos"], len(skipped))
        log.info("Scores:  %s", self.folder / SCORES)
        return self.folder


def _write_pictures(regime: Regime, data: ClipData, item: Item, stem: Path) -> dict[str, Path]:
    """Save a held-out clip's first and last frames, as far as the model requires them, and return the paths."""
    if not (isinstance(regime, LatentRegime) and (pictures := regime.pictures) and pictures.required):
        return {}
    chunk = next(itertools.islice(item.clip.chunks(data.needs.frames), item.chunks.start, None))
    ends = {"input": 0, "last": -1} if pictures.last == "required" else {"input": 0}
    files = {name: stem.with_name(f"prompt_{stem.name}_{name}.png") for name in ends}
    stem.parent.mkdir(exist_ok=True)
    for name, index in ends.items():
        Image.fromarray(to_frames(chunk)[index].numpy()).save(files[name])
    return files


def _takes_prompts(regime: Regime) -> bool:
    fields = [field.name for field in dataclasses.fields(regime.request_kind)]
    return isinstance(regime, TokenRegime) or (issubclass(regime.data_kind, ClipData) and "prompt" in fields)


def _reason(item: Skipped) -> str:
    return printable(item.reason if str(item.path) in item.reason else f"{item.path}: {item.reason}")
