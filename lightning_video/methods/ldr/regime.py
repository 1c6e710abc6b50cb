"""Latent Dynamics Reasoning (arXiv 2608.09926): predicting a clip from three frames by rolling keypoints out."""

import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import h5py
import torch
from pydantic import Field
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_video.backbones import ldr_files
from lightning_video.core.batches import ClipFormat, DataSpec
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, NonNegative, Whole, described, option
from lightning_video.core.request import Request
from lightning_video.diffusion.flow import psnr
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.media.video_in import iter_frames
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Losses, Regime
from lightning_video.methods.ldr.data import PhysicsData
from lightning_video.methods.ldr.image_distance import Distance, PixelPyramid, ResNetPyramid, VggPyramid
from lightning_video.methods.ldr.keypoints import horizon_at
from lightning_video.methods.ldr.metrics import ExtrapolationError, PositionError, RadiusError
from lightning_video.methods.ldr.network import ENCODER_STRIDE, Prediction
from lightning_video.methods.ldr.phyworld import GIVEN, PLAYBACK_FPS, TASKS, PhysicsBatch, Truth, resized, to_pixels
from lightning_video.methods.ldr.phyworld_file import PhyWorldFile, shard_name
from lightning_video.methods.ldr.plain import PlainPhysics
from lightning_video.methods.ldr.views import error_map, with_keypoints

COLLAPSED = 0.98  # when the background has this weight everywhere in a frame, nothing moves
FRAMES_AT_ONCE = 32  # frames that `generate` renders in one forward pass

log = logging.getLogger(__name__)


@option
class RolloutRequest(Request):
    """The settings of `generate` for LDR. `frames` includes the three conditioning frames."""

    shard: str | Whole | None = None  # with `row`, selects the clip of an HDF5 `input`; the first by default
    row: Whole | None = None
    view: Literal["prediction", "comparison"] = "prediction"  # "comparison" shows truth | error | prediction
    keypoints: bool = False  # draw the keypoints on the prediction
    size: Count | None = None  # the side of each picture that is written
    # The side at which the network sees them; by default as trained, or 128 for a checkpoint of the original code.
    resolution: Annotated[int, Field(ge=2 * ENCODER_STRIDE, multiple_of=ENCODER_STRIDE)] | None = None

    def clip(self, frames: int) -> Tensor:
        """Read up to `frames` frames of the input, as uint8 `[T, H, W, 3]`."""
        if (source := self.source) is None:
            raise UserError(f"LDR continues {GIVEN} frames; give input=<frame folder, clip or PhyWorld file>")
        with about("input"):
            if source.suffix.lower() in (".hdf5", ".h5") or (source.is_file() and h5py.is_hdf5(source)):
                file = PhyWorldFile(source)
                shard = file.shards()[0] if self.shard is None else shard_name(self.shard)
                return file.video(shard, self.row or 0)[:frames]
            if self.shard is not None or self.row is not None:
                raise UserError(f"{source} is not an HDF5 file, so it has no shard or row; remove them")
            return torch.stack([torch.from_numpy(x) for _, x in itertools.islice(iter_frames(source), frames)])


class LDRRegime(Regime):
    """Predicts a clip from its first three frames. It learns from pixels alone; labels are used only for metrics.

    Args:
        predictor: The network.
        distance: How pictures are compared. The paper's is `VggPyramid`.
        frames: The length of a clip, of which three frames are given.
        full_horizon_at: The curriculum's length in steps: the rollout starts at 4 frames and doubles after each
            quarter of it. 0 for none.
        reconstruction_weight: The weight of the loss for rendering each frame from its own keypoints.
        latent_weight: The weight of the squared error between the rolled-out and the encoded keypoints.
    """

    part = "predictor"
    data_kind = PhysicsData
    plain_kind = PlainPhysics
    request_kind = RolloutRequest
    baselines = ("true_frames", "repeat_last", "extrapolated")

    @described
    def __init__(
        self,
        *,
        predictor: Role,
        distance: PixelPyramid | VggPyramid | ResNetPyramid,
        frames: Count = 32,
        full_horizon_at: Whole = 8000,
        reconstruction_weight: NonNegative = 1.0,
        latent_weight: NonNegative = 0.5,
        accumulate: Count = 1,
    ) -> None:
        super().__init__({"predictor": predictor}, accumulate)
        if frames <= GIVEN:
            raise UserError(
                f"frames={frames} leaves nothing to predict from the {GIVEN} given; use {GIVEN + 1} or more"
            )
        if predictor.lora or predictor.recompute:
            raise UserError(
                "predictor trains in full, with no lora or recompute; to save memory, lower data.batch_size"
            )
        self.distance, self.length, self.full_horizon_at = Distance(distance), frames, full_horizon_at
        self.reconstruction_weight, self.latent_weight = reconstruction_weight, latent_weight

    @classmethod
    def from_original(cls, path: Path) -> "LDRRegime":
        """Describe a checkpoint of the original code, to generate with. Its weights appear in `configure_model`."""
        regime = cls(predictor=Role(weights=str(path), optim=Optim()), distance=PixelPyramid())
        regime.trained_format = regime.clip_format = ClipFormat(ldr_files.SIZE, ldr_files.SIZE, PLAYBACK_FPS)
        regime.loaded = True
        return regime

    def needs(self, data: PhysicsData) -> DataSpec:
        return DataSpec(self.length)

    def check(self, data: PhysicsData) -> None:
        super().check(data)
        if data.size % ENCODER_STRIDE or data.size < 2 * ENCODER_STRIDE:
            raise UserError(f"data.size={data.size} must be a multiple of {ENCODER_STRIDE}, and 16 or more")
        with about("regime.distance"):
            self.distance.kind.check(data.size)
        data.check_clips(self.length)
        self.tasks = data.tasks

    def fingerprints(self) -> dict[str, str]:
        with about("regime.distance"):
            fingerprint = self.distance.fingerprint
        return super().fingerprints() | ({"distance": fingerprint} if fingerprint else {})

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":  # fail now if the weights are missing, rather than after the first validation
            with about("regime.distance"):
                _ = self.distance.network

    def _predict(self, pixels: Tensor, horizon: int, **settings: int) -> Prediction:
        return Prediction(*self.networks.call("predictor", pixels=pixels, horizon=horizon, **settings))

    def losses(self, batch: PhysicsBatch, role: str, draws: Draws) -> Losses:
        horizon = horizon_at(self.global_step, self.full_horizon_at, self.length - GIVEN)
        pixels, future = to_pixels(batch.frames), slice(GIVEN, GIVEN + horizon)
        result = self._predict(pixels, horizon, reconstruct=True)
        rolled, rebuilt = result.pixels.split([horizon, self.length], 2)
        rollout, reconstruction = self.distance(pixels, (rolled, future), (rebuilt, slice(None)))
        return {
            "horizon": Figure(rollout.new_full((), horizon, dtype=torch.float32)),
            "rollout": rollout,
            "reconstruction": self.reconstruction_weight * reconstruction,
            "latent": self.latent_weight * (result.rolled - result.encoded[:, future].detach()).square().mean(),
        }

    # Validation.

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        tasks = ["", *self.tasks] if len(self.tasks) > 1 else [""] * len(self.tasks)  # all together, and each alone
        self._errors: dict[tuple[str, str], list[Metric]] = {
            key: [PositionError().to(self.device), RadiusError().to(self.device)]
            for key in itertools.product(tasks, ("", "true_frames", "repeat_last"))
        }
        for task in tasks:
            self._errors[task, "extrapolated"] = [ExtrapolationError(each).to(self.device) for each in (False, True)]
        self._least_background = [MeanMetric().to(self.device)]  # in a list, so that it is not a submodule

    def validate(self, batch: PhysicsBatch, draws: Draws) -> None:
        pixels = to_pixels(batch.frames)
        given, result = pixels[:, :, :GIVEN], self._predict(pixels[:, :, :GIVEN], self.length - GIVEN)
        videos = {
            "true_frames": pixels,
            "extrapolated": pixels,
            "repeat_last": torch.cat([given, given[:, :, -1:].expand_as(result.pixels)], 2),
            "": torch.cat([given, result.pixels], 2),
        }
        for (task, subject), metrics in self._errors.items():
            rows = batch.valid & (batch.truth.task == TASKS.index(task)) if task in TASKS else batch.valid
            for metric in metrics:
                metric.update(
                    videos[subject][rows], Truth(*(x[rows] for x in batch.truth)), batch.in_distribution[rows]
                )
        for subject in () if self.tasks else ("", "repeat_last"):  # the clips have no labels
            self.scores.mean("psnr", psnr(videos[subject][:, :, GIVEN:], pixels[:, :, GIVEN:]), subject)
        self.scores.mean("background", result.background.mean((1, 2, 3)))
        self._least_background[0].update(result.background.amin((2, 3))[batch.valid])
        kinds = zip(batch.truth.task.tolist(), batch.in_distribution.tolist(), strict=True)
        self.scores.show(pixels, subject="true_frames")
        captions = [f"{TASKS[task]}, {'ID' if inside else 'OOD'}" for task, inside in kinds if self.tasks]
        self.scores.show(videos[""], captions)

    def on_validation_epoch_end(self) -> None:
        if self.scores.interrupted:
            return super().on_validation_epoch_end()
        # Drop the last validation's values, so that a metric that has become undefined is not reported again.
        values = {key: value for key, value in self.scores.values.items() if key.endswith("_before")}
        for (task, subject), metrics in self._errors.items():
            subject = subject or "before" * self.scores.at_start
            for name, value in itertools.chain.from_iterable(metric.compute().items() for metric in metrics):
                key = "val/" + "_".join(filter(None, (task, name, subject)))
                values[key] = min(float(value), values.get(key, math.inf) if subject == "extrapolated" else math.inf)
        self.scores.values = values
        if self._least_background[0].compute() > COLLAPSED:
            log.warning(
                "Step %d: the blend has collapsed to the background, so predictions repeat the third frame. This "
                "seldom recovers; start again with another seed or a lower regime.predictor.optim.lr.",
                self.global_step,
            )
        super().on_validation_epoch_end()

    # Using the result.

    def _read_input(self, request: RolloutRequest) -> tuple[Tensor, int]:
        """Return the input frames that the request needs, and the number of frames to write."""
        frames, compared = request.frames or self.length, request.view == "comparison"
        if frames <= GIVEN:
            raise UserError(f"frames={frames} counts the {GIVEN} given frames too; use {GIVEN + 1} or more")
        clip = request.clip(frames if compared else GIVEN)
        if len(clip) < GIVEN:
            raise UserError(f"input: a rollout starts from {GIVEN} frames, but {request.source} has {len(clip)}")
        if compared and len(clip) < (request.frames or GIVEN + 1):
            fix = "give a whole clip" if len(clip) == GIVEN else f"set frames={len(clip)}"
            raise UserError(f"view=comparison needs the true frames, but input has only {len(clip)}; {fix}")
        return clip, len(clip) if compared else frames

    def check_request(self, request: RolloutRequest) -> None:
        if request.size is not None and request.size % 2:
            raise UserError(f"size={request.size} is odd, which H.264 cannot store; use {request.size + 1}")
        if request.seed:
            log.warning("seed has no effect: LDR predicts one future from its input.")
        if self.loaded and self.restored is None and request.resolution is None:
            log.warning("This checkpoint does not state its size, so 128 is taken. For another, add resolution=256.")
        self._read_input(request)

    def _rollout(self, given: Tensor, frames: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each frame with its pose, starting with the conditioning frames."""
        pixels, horizon = to_pixels(given)[None].to(self.device), frames - GIVEN
        for skip in range(0, horizon, FRAMES_AT_ONCE):
            result = self._predict(pixels, min(skip + FRAMES_AT_ONCE, horizon), skip=skip)
            if skip == 0:
                yield from zip(given, result.encoded[0], strict=True)
            yield from zip(to_frames(result.pixels[0]), result.rolled[0, skip:], strict=True)

    def stream(self, request: RolloutRequest) -> Iterator[Tensor]:
        clip, frames = self._read_input(request)
        side = request.resolution or self.clip_format.height
        truth, size = resized(clip, side), request.size or side
        for index, (frame, pose) in enumerate(self._rollout(truth[:GIVEN], frames)):
            beside = [truth[index], error_map(truth[index], frame)] if request.view == "comparison" else []
            *others, shown = resized(torch.stack([*beside, frame]), size)
            yield torch.cat([*others, with_keypoints(shown, pose) if request.keypoints else shown], 1)
