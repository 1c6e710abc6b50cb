"""Removing objects from pictures, by the method of Moebius (arXiv 2606.19195)."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from diffusers import DDIMScheduler
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.architecture import build_on_meta
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.provenance import check_encoders
from lightning_video.backbones.still_codec import StillCodec
from lightning_video.backbones.unet_files import PART
from lightning_video.core.batches import ClipFormat
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.devices import HOST
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import write_json
from lightning_video.core.option import Count, Positive, described, explained
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.networks import Networks
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.media.video_in import DEFAULT_FPS
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Losses
from lightning_video.methods.removal.base import RemovalResult, RemovingRegime
from lightning_video.methods.removal.distillation import Distillation, Objective, Perceptual
from lightning_video.methods.removal.image.crops import window_around
from lightning_video.methods.removal.image.data import StillBatch, StillData
from lightning_video.methods.removal.image.diffusion import BETAS, Ddim, NoiseSchedule, add_noise, cosine_loss, to_clean
from lightning_video.methods.removal.image.image_set import ImageRemovalRequest
from lightning_video.methods.removal.image.unet_origin import TASK, TASK_FILE, TASK_FORMAT, task_of
from lightning_video.methods.removal.image.unets import TokenUNetModel
from lightning_video.methods.removal.paste import Paste, from_pixels, resized_mask, to_pixels
from lightning_video.methods.removal.plain import PlainStills
from lightning_video.methods.removal.probes import Probes

MAX_ASPECT = 4  # the most that a network's input may be long, as a multiple of the trained size

log = logging.getLogger(__name__)


def _pixels(frames: Tensor) -> Tensor:
    return frames.movedim(-1, 1) / 127.5 - 1


class ImageRemovalResult(RemovalResult):
    regime: "ImageRemovalRegime"

    def output_suffix(self, request: ImageRemovalRequest) -> str:  # type: ignore[override]
        return "" if request.image_set else super().output_suffix(request)

    def check_output(self, request: ImageRemovalRequest, output: Path) -> None:  # type: ignore[override]
        (request.image_set or request.edit).check_output(output)

    def write(self, request: ImageRemovalRequest, output: Path) -> None:  # type: ignore[override]
        (request.image_set or request.edit).write(output, self.frames(request))


class ImageRemovalRegime(RemovingRegime):
    """A U-Net denoises a picture's latents, given a hole, the latents of the rest, and the tokens of one category.

    Args:
        student: The network that trains.
        teacher: A frozen network, of which the student copies what `distillation` names.
        latent_mask: "max" marks each latent cell that the hole touches. "nearest" reads each cell's first pixel,
            which the published weights expect.
        task_weight: The weight of the squared error of the prediction.
        cosine: Add one minus the cosine between the prediction and its target.
        adaptive: Rescale the loss terms at each step to balance their gradient norms, before their weights apply.
        reset_unet: Take only the tokens from the student's weights.
    """

    result_kind = ImageRemovalResult
    part = PART
    data_kind = StillData
    plain_kind = PlainStills
    request_kind = ImageRemovalRequest

    @described
    def __init__(
        self,
        *,
        student: Role,
        teacher: Role | None = None,
        codec: Codec = Codec(),
        schedule: NoiseSchedule = NoiseSchedule(),
        sampler: Ddim = Ddim(),
        paste: Paste = Paste(),
        latent_mask: Literal["max", "nearest"] = "max",
        task_weight: Positive = 1.0,
        cosine: bool = False,
        perceptual: Perceptual | None = None,
        distillation: Distillation = Distillation(),
        adaptive: bool = True,
        reset_unet: bool = False,
        accumulate: Count = 1,
    ) -> None:
        super().__init__({"student": student} | ({} if teacher is None else {"teacher": teacher}), accumulate)
        self.objective = Objective(teacher, distillation, perceptual, task_weight, adaptive)
        if sampler.strength != 1:
            raise UserError("sampler.strength would show validation the object; give strength= to generate instead")
        if reset_unet and (student.weights is None or student.lora):
            raise UserError("reset_unet needs weights to take the tokens from, and a student that trains in full")
        self.codec, self.schedule, self.sampler, self.paste = StillCodec(codec), schedule, sampler, paste
        self.latent_mask, self.cosine, self.reset_unet = latent_mask, cosine, reset_unet
        self.guidance: dict[str, float] = {}  # the guidance scale of each role in validation
        self.knows_foreground = False

    @classmethod
    def from_pretrained(
        cls, weights: str | Path, codec: str | Path | Codec | None = None, size: int = 512, **arguments: Any
    ) -> Self:
        """Load as any regime does. Weights that are not a run, such as Moebius's files, need their `codec`.

        With a codec and no further arguments, the regime is ready to `generate` at the `size` they were trained at.
        """
        if codec is None:
            return super().from_pretrained(weights, **arguments)
        task, source = task_of(str(weights)), str(weights)
        defaults = {
            "codec": codec if isinstance(codec, Codec) else Codec(weights=str(codec)),
            "schedule": NoiseSchedule(prediction=task.get("prediction", "noise")),
            "latent_mask": task.get("latent_mask", "nearest"),
        }
        if arguments:
            return super().from_pretrained(weights, **(defaults | arguments))
        regime = cls(student=Role(weights=source, optim=Optim()), **defaults)
        regime.clip_format, regime.knows_foreground = ClipFormat(size, size, DEFAULT_FPS), task.get("foreground", False)
        regime._check_fit("student")
        regime._check_codec("student", source)
        regime.networks = Networks({"student": Role(weights=source)}, PART, StrategyHooks(), regime.seed, {})
        return regime.on_best_device().eval()

    # Checks.

    @property
    def task(self) -> dict[str, Any]:
        prediction = self.schedule.prediction
        return {"prediction": prediction, "latent_mask": self.latent_mask, "foreground": self.knows_foreground}

    def _unit(self, config: dict[str, Any]) -> int:
        """The size in pixels of one cell of the network's coarsest grid."""
        return int(self.codec.stride * 2 ** (len(config["block_out_channels"]) - 1))

    def _check_fit(self, role: str) -> None:
        with about("codec.weights"):
            channels = self.codec.channels
        config, side = self.config_of(role), self.clip_format.height
        if (config["in_channels"], config["out_channels"]) != (2 * channels + 1, channels):
            raise UserError(
                f"regime.{role} maps {config['in_channels']} channels to {config['out_channels']}, but codec.weights "
                f"needs {2 * channels + 1} to {channels}; give that model's own codec, or set model.latent_channels"
            )
        if side % (unit := self._unit(config)) or side == unit:
            raise UserError(f"data.size={side} does not fit the {role}; use a multiple of {unit}, from {2 * unit} on")

    def _check_codec(self, role: str, source: str | None) -> None:
        check_encoders(role, source, {"codec": self.codec.fingerprint}, StillCodec)

    def _inherited_task(self, role: str) -> dict[str, Any]:
        if (source := self.roles[role].weights) is None or (role == "student" and self.reset_unet):
            return {}
        task = task_of(source)
        for name, key in (("prediction", "schedule.prediction"), ("latent_mask", "latent_mask")):
            if task.get(name, self.task[name]) != self.task[name]:
                message = f"the {role} was trained with regime.{key}={task[name]}, and now gets {self.task[name]}"
                if (role, name) == ("teacher", "prediction"):
                    raise UserError(f"{message}; set it to {task[name]}")
                log.warning("Note that %s. Set it back unless that is meant.", message)
        if role == "teacher" and self.config_of(role)["_class_name"] == "TokenUNetModel" and "foreground" not in task:
            log.warning("The teacher is a stock U-Net, which has no trained tokens, so its context is random.")
        return task

    def check(self, data: StillData) -> None:
        super().check(data)
        for role in self.roles:
            self._check_fit(role)
        known = {role: self._inherited_task(role).get("foreground", False) for role in self.roles}
        known["student"] = self.knows_foreground = known["student"] or data.has_foreground
        self.guidance = {role: self.usable_guidance(self.sampler.guidance, known[role]) for role in self.roles}
        if self.accumulate > 1 and self.config_of("student")["_class_name"].startswith("Moebius"):
            log.warning(
                "regime.accumulate=%d: BatchNorm sees one part at a time, not one batch.",
                self.accumulate,
            )
        if taps := self.objective.taps:
            side = self.clip_format.height // self.codec.stride
            networks: list[Any] = [build_on_meta(role.architecture(PART)) for role in self.roles.values()]
            with about("regime.distillation.features"):
                taps.check(*(network.tap_shapes(side) for network in networks))

    def configure_model(self) -> None:
        if hasattr(self, "networks"):
            return
        with HOST:
            for name, role in self.roles.items():
                self._check_codec(name, None if name == "student" and self.reset_unet else role.weights)
            super().configure_model()
            if self.reset_unet:
                self.networks.reinitialise("student", "diff_model", PART, self.seed)

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | {"codec": self.codec.fingerprint}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[RECORD][TASK] = self.task

    def restore(self, run: RunDir) -> Self:
        self._check_codec("student", run.source)
        self.knows_foreground = task_of(run.source)["foreground"]
        return super().restore(run)

    # Training.

    def condition(self, pixels: Tensor, hole: Tensor, draws: Draws) -> Tensor:
        """Concatenate the hole, bool `[B, H, W]`, on the latent grid with the latents of the masked picture."""
        stride, hole = self.codec.stride, hole[:, None]
        cells = F.max_pool2d(hole.float(), stride) if self.latent_mask == "max" else hole[..., ::stride, ::stride]
        return torch.cat([cells.float(), self.codec.encode(pixels.masked_fill(hole, 0), draws)], 1)

    def losses(self, batch: StillBatch, role: str, draws: Draws) -> Losses:
        clean = self.codec.encode(_pixels(batch.target), draws)
        condition = self.condition(_pixels(batch.source), batch.mask, draws)
        timestep, noise = self.schedule.timesteps(draws), self.schedule.noise(clean, draws)
        return self.denoising_losses(clean, condition, batch.foreground, timestep, noise)

    def denoising_losses(
        self, clean: Tensor, condition: Tensor, foreground: Tensor, timestep: Tensor, noise: Tensor
    ) -> Losses:
        """Return terms with weighted gradients but unweighted values, since the weights change at every step."""
        noisy, target = add_noise(clean, noise, timestep), self.schedule.target(clean, noise, timestep)
        inputs = {"sample": torch.cat([noisy, condition], 1), "timestep": timestep, "foreground": foreground}
        taps, student = self.objective.taps, self.networks.network("student")
        layers: dict[str, Any] = {"output": student.output_layer}
        layers |= {"tap": student.tap_layer(min(taps.student))} if taps else {}  # type: ignore[operator]

        def predict(is_teacher: bool, taps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
            predicted, *features = self.networks.call("teacher" if is_teacher else "student", **inputs, taps=taps)
            return predicted.float(), features

        def task(predicted: Tensor) -> tuple[Tensor, Tensor]:
            estimate = to_clean(noisy, self.schedule.to_noise(predicted, noisy, timestep), timestep)
            return F.mse_loss(predicted, target), estimate

        losses, predicted = self.objective(predict, Probes(self.networks, "student", layers), task, clean)
        return losses | ({"cosine": cosine_loss(predicted, target)} if self.cosine else {})

    # Filling holes.

    def fill(self, role: str, sampler: Ddim, pixels: Tensor, hole: Tensor, draws: Draws) -> Tensor:
        """Inpaint pictures `[B, 3, H, W]`. At strength 1, the pixels in the `hole` are not read."""
        condition = self.condition(pixels, hole, draws)

        def predict(noisy: Tensor, timestep: Tensor, foreground: bool) -> Tensor:
            sample, category = torch.cat([noisy, condition], 1), torch.full_like(timestep, foreground).bool()
            (predicted,) = self.networks.call(role, sample=sample, timestep=timestep, foreground=category)
            return self.schedule.to_noise(predicted.float(), noisy, timestep)

        noise = self.schedule.noise(condition[:, 1:], draws)
        return self.codec.decode(sampler(predict, noise, lambda: self.codec.encode(pixels, draws)))

    def validate(self, batch: StillBatch, draws: Draws) -> None:
        fills = {"ceiling": self.codec.decode(self.codec.encode(_pixels(batch.target), draws))}
        for role in self.roles if self.scores.at_start else ["student"]:
            sampler = dataclasses.replace(self.sampler, guidance=self.guidance[role])
            fixed = Draws((self.seed, "samples"), batch.sample_index.tolist(), self.device)
            fill = self.fill(role, sampler, _pixels(batch.source), self.paste.region(batch.mask), fixed)
            fills["" if role == "student" else role] = fill
        source, target, mask = (x[:, None] for x in (batch.source, batch.target, batch.mask))
        for subject, fill in fills.items():
            frames = to_frames(fill[:, :, None]).to(self.device)
            fills[subject] = torch.stack([self.paste(*each) for each in zip(source, frames, mask, strict=True)])
        self.score(fills, source, target, mask)

    def _sampler(self, request: ImageRemovalRequest) -> Ddim:
        steps = request.steps or self.sampler.steps
        request.kept_steps(steps)
        with explained("", given := {"steps": steps, "guidance": request.guidance or self.sampler.guidance}):
            return Ddim(**given, strength=request.strength)  # type: ignore[arg-type]

    def _input_size(self, rows: int, columns: int) -> tuple[int, int]:
        """The network's input size: the short side as trained, and the long one in proportion."""
        side, unit = self.clip_format.height, self._unit(self.networks.configs["student"])
        height, width = (min(n * side // min(rows, columns), MAX_ASPECT * side) // unit * unit for n in (rows, columns))
        return height, width

    def _removed(self, frame: Tensor, mask: Tensor, sampler: Ddim, paste: Paste, draws: Draws) -> Tensor:
        if not mask.any():
            return frame
        region, result = paste.region(mask), frame[None].clone()
        box = window_around(torch.ones_like(region) if paste.kind == "none" else region, self.clip_format.height).index
        source, hole = result[box], region[None][box]
        size = self._input_size(*hole.shape[1:])
        pixels = to_pixels(source, *size, hidden=hole if sampler.strength == 1 else None).movedim(1, 0)
        fill = self.fill("student", sampler, pixels.to(self.device), resized_mask(hole, *size).to(self.device), draws)
        result[box] = paste(source, from_pixels(fill.movedim(0, 1), *hole.shape[1:]), mask[None][box])
        return result[0]

    def check_request(self, request: ImageRemovalRequest) -> None:  # type: ignore[override]
        self._sampler(request)
        _ = request.edits

    def stream(self, request: ImageRemovalRequest) -> Iterator[Tensor]:
        """Each picture or frame is filled on its own."""
        sampler, paste = self._sampler(request), request.pasting(self.paste)
        sampler = dataclasses.replace(sampler, guidance=self.usable_guidance(sampler.guidance, self.knows_foreground))
        for index, (frame, mask) in enumerate(pair for edit in request.edits for pair in edit):
            yield self._removed(frame, mask, sampler, paste, Draws((request.seed, "generate"), [index], self.device))

    def save(self, folder: Path) -> None:
        (network := self.result.stock_network()).save_pretrained(folder / PART)
        if isinstance(network, TokenUNetModel):
            network.diff_model.save_pretrained(folder / "stock_unet")
            save_file(network.embedding_layer.state_dict(), folder / "tokens.safetensors")
        self.codec.stock().save_pretrained(folder / "vae")
        kind = "epsilon" if self.schedule.prediction == "noise" else "v_prediction"
        scheduler = DDIMScheduler(1000, *BETAS, "scaled_linear", clip_sample=False, prediction_type=kind)
        scheduler.save_pretrained(folder / "scheduler")
        write_json(folder / TASK_FILE, {"format": TASK_FORMAT, **self.task})
