"""Loggers that live in the run directory, continue after a resume, and show the sample videos."""

import io
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from lightning_video.core.checkpoint_file import check_format
from lightning_video.core.files import write_json
from lightning_video.core.option import described
from lightning_video.media.video_in import read_video

WANDB_FORMAT = 1

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """The run that a tracker follows."""

    folder: Path
    name: str
    sweep: Path | None  # the directory of the sweep that it is a job of
    resumed_at: int | None


class Tracker:
    def open(self, place: Place) -> None:
        """Start or resume tracking the run. It is called on rank 0, before anything is logged."""
        raise NotImplementedError

    def show(self, video: Path, step: int, name: str = "samples") -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError


@contextmanager
def tracking(every: Sequence[loggers.Logger], place: Place) -> Iterator[None]:
    trackers, failed = [each for each in every if isinstance(each, Tracker)], True
    try:
        for tracker in trackers:
            tracker.open(place)
        yield
        failed = False
    finally:
        for tracker in trackers:
            tracker.close(failed)
        for other in every:  # Lightning's own would carry its W&B run over into the next job
            if place.sweep and isinstance(other, loggers.WandbLogger) and not isinstance(other, Tracker):
                other.experiment.finish(exit_code=int(failed))


def _lacks_login() -> bool:
    """Whether W&B would stop to ask for a login."""
    import wandb
    from wandb.sdk.lib import wbauth

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    known = settings.api_key or settings.identity_token_file or wbauth.read_netrc_auth(host=settings.base_url)
    return settings.mode == "online" and not known


class WandbLogger(Tracker, loggers.WandbLogger):
    """Weights & Biases: the config, scalars and sample videos. A resumed run continues the same W&B run.

    Args:
        project: The W&B project.
        entity: The team or user; by default, the login's.
        offline: Keep everything in `<run>/wandb`, for `wandb sync`. This is also done when there is no login.
        name: The W&B run's name; by default, the run's name and directory.
        group: By default, the jobs of a sweep are one group.
    """

    @described
    def __init__(
        self,
        project: str = "lightning_video",
        entity: str | None = None,
        offline: bool = False,
        name: str | None = None,
        group: str | None = None,
    ) -> None:
        self.no_login = not offline and _lacks_login()
        # Lightning's own `offline` sets WANDB_MODE, which would take every later run of this process offline too.
        mode: dict[str, Any] = {"mode": "offline"} if offline or self.no_login else {}
        super().__init__(project=project, entity=entity, name=name, group=group, **mode)

    def open(self, place: Place) -> None:
        if self.no_login:
            log.info("There is no W&B login, so this run is logged offline; upload it later with `wandb sync`.")
        file, given = place.folder / "wandb" / "run.json", self.arguments  # type: ignore[attr-defined]
        if file.exists():
            own = json.loads(file.read_bytes())
            check_format(own.pop("format", None), WANDB_FORMAT, file)
        else:
            group = place.sweep and f"{place.sweep.parent.name}/{place.sweep.name}"
            own = {"id": uuid.uuid4().hex[:12], "name": f"{group or place.name}/{place.folder.name}", "group": group}
            write_json(file, {"format": WANDB_FORMAT, **own})
        self._wandb_init |= own | {key: given[key] for key in ("name", "group") if given[key] is not None}
        self._save_dir = self._wandb_init["dir"] = str(place.folder)

    def show(self, video: Path, step: int, name: str = "samples") -> None:
        import wandb

        shown = wandb.Image(str(video)) if video.suffix == ".png" else wandb.Video(str(video), format="mp4")
        self.log_metrics({name: shown}, step)

    def close(self, failed: bool) -> None:
        """Finish the W&B run, unless it is one that the user had started."""
        run, self._experiment = self._experiment, None
        if run is not None and run.id == self._wandb_init["id"]:
            run.finish(exit_code=int(failed))


class TensorBoardLogger(Tracker, loggers.Logger):
    """TensorBoard events in `<run>/tensorboard`: the config as text, scalars, and the samples as animated images."""

    name, version = "tensorboard", ""

    @described
    def __init__(self) -> None:
        super().__init__()
        self._folder, self._purged_from = Path("lightning_logs", "tensorboard"), 0  # under a plain Trainer
        self._writer: Any = None

    def open(self, place: Place) -> None:
        """Log into the run's folder. On a resume, purge the events after the checkpoint's step."""
        self._folder = place.folder / "tensorboard"
        self._purged_from = 0 if place.resumed_at is None else place.resumed_at + 1

    @property
    def experiment(self) -> Any:
        from tensorboardX import SummaryWriter

        if self._writer is None:
            self._writer = SummaryWriter(str(self._folder), purge_step=self._purged_from, flush_secs=10)
        return self._writer

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        lines = yaml.safe_dump(dict(params), sort_keys=False, allow_unicode=True).splitlines()
        self.experiment.add_text("config", "\n".join(f"    {line}" for line in lines), self._purged_from)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for name in metrics.keys() - {"epoch"}:
            self.experiment.add_scalar(name, metrics[name], step)

    def show(self, video: Path, step: int, name: str = "samples") -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        frames, times = read_video(video)
        first, *rest = pictures = [Image.fromarray(frame.numpy()) for frame in frames]
        for picture in pictures:
            picture.thumbnail((1024, 1024))
        milliseconds = 1000 * float(times[-1]) / max(len(rest), 1)
        first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
        image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
        self.experiment.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self, failed: bool) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
