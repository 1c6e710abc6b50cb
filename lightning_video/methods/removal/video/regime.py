"""Removing objects from video with a Wan or Helios transformer, after MiniMax-Remover, ROSE and Moebius."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.codec import Codec, FrozenCodec, pixel_frames
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.provenance import check_encoders, warn_of_changes
from lightning_video.backbones.stored import Stored
from lightning_video.core.batches import History, Lead
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import write_json
from lightning_video.core.option import Count, NonNegative, Positive, described
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.corruption import Corruption
from lightning_video.diffusion.flow import FlowSchedule, add_noise, per_sample
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, guided
from lightning_video.engine.networks import Heads
from lightning_video.engine.role import Role
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Losses
from lightning_video.methods.removal.base import RemovingRegime
from lightning_video.methods.removal.distillation import Distillation, Objective, Perceptual
from lightning_video.methods.removal.paste import Box, Paste, close, focus
from lightning_video.methods.removal.plain import PlainMaskedClips
from lightning_video.methods.removal.probes import Probes
from lightning_video.methods.removal.request import RemovalRequest
from lightning_video.methods.removal.video import condition as conditions
from lightning_video.methods.removal.video.data import MaskedClipData, PairBatch, RemovalBatch, RemovalDataSpec
from lightning_video.methods.removal.video.filling import Conditioner, Filler, Sample
from lightning_video.methods.removal.video.holes import hole_emphasis

EXPORT_FORMAT = 1


class RemovalRegime(RemovingRegime):
    """Flow matching on one chunk, given its holes, what lies around them, and the chunks that are already filled.

    Args:
        teacher: A removal run, which `distillation` copies.
        overlap: For Wan, which has no history: each chunk begins with this many filled frames of the one before.
        paste: The default of `generate`, and what validation uses.
        num_embeddings: Learnt tokens in place of text: half for background, half for foreground.
        hole_weight: How much more the loss counts in holes; 0 is the plain loss.
        sees_source: Show the network the object too, so that paired rows can teach it shadows and reflections.
        task_weight: Of the flow loss beside `distillation` and `perceptual`.
        adaptive: Scale those terms for each batch so that their gradients are even, before their weights apply.
    """

    data_kind = MaskedClipData
    plain_kind = PlainMaskedClips

    @described
    def __init__(
        self,
        *,
        transformer: Role,
        codec: Codec,
        teacher: Role | None = None,
        distillation: Distillation = Distillation(),
        perceptual: Perceptual | None = None,
        task_weight: Positive = 1.0,
        adaptive: bool = True,
        window: HistoryWindow = HistoryWindow(),
        overlap: Count | None = None,
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        schedule: FlowSchedule = FlowSchedule(),
        sampler: FlowSampler = FlowSampler(guidance=1),
        paste: Paste = Paste(),
        num_embeddings: Annotated[int, Field(ge=2, multiple_of=2)] = 20,
        hole_weight: NonNegative = 0.0,
        sees_source: bool = False,
        accumulate: Count = 1,
    ) -> None:
        super().__init__({"transformer": transformer} | ({"teacher": teacher} if teacher else {}), accumulate)
        self.objective = Objective(teacher, distillation, perceptual, task_weight, adaptive)
        if overlap is not None and (dropout or corruption):
            raise UserError(
                "with an overlap there is no history to drop or corrupt; set dropout and corruption to null"
            )
        if overlap is not None and overlap >= pixel_frames(window.chunk):
            raise UserError(f"overlap={overlap} leaves none of a chunk's {pixel_frames(window.chunk)} frames; lower it")
        self.codec, self.window, self.overlap = FrozenCodec(codec), window, overlap
        self.dropout, self.corruption, self.schedule, self.sampler = dropout, corruption, schedule, sampler
        self.paste, self.num_embeddings, self.hole_weight = paste, num_embeddings, hole_weight
        self.sees_source, self.trains_foreground = sees_source, False

    # Building.

    @property
    def uses_history(self) -> bool:
        return self.overlap is None

    def _stored(self, role: str) -> Stored | None:
        with about(f"regime.{role}.weights"):
            return conditions.stored_condition(self.roles[role].weights)

    def trains_on(self, kinds: set[str]) -> None:
        """Told the kinds of row that are listed, and later those that are left to train on."""
        self.trains_foreground = "foreground" in kinds
        if self.sees_source and "paired" not in kinds:
            raise UserError('regime.sees_source needs rows with a "target" to train on; add some, or set it to false')

    def check(self, data: MaskedClipData) -> None:
        super().check(data)
        self.trains_on({footage.kind for footage in data.footage()})
        with about("codec.weights"):
            channels, unit = self.codec.channels, self.codec.stride * backbone_of(self.config_of(self.main_role)).patch
        height, width, _ = self.clip_format
        if height % unit or width % unit:
            raise UserError(f"data.size: {height}x{width} does not divide into patches; use multiples of {unit}")
        for name in self.roles:
            config, stored = self.config_of(name), self._stored(name)
            if (backbone := backbone_of(config)).experts or "picture" in backbone.takes:
                raise UserError(f"regime.{name}: removal needs a Wan 2.1 T2V or a Helios model; give one")
            backbone.sampler(self.sampler)
            if config["in_channels"] != channels:
                raise UserError(
                    f"regime.{name} takes {config['in_channels']} channels, but codec.weights gives {channels}; "
                    "set codec.weights to the codec of that model"
                )
            if self.overlap is None and not config["has_multi_term_memory_patch"]:
                raise UserError(f"regime.{name} takes no history; set regime.overlap to some frames, such as 5")
            if name == "teacher" and stored is None:
                raise UserError("teacher: these weights were not trained for removal; give a removal run or its export")
            if name == self.main_role and stored and (own := stored.config["num_embeddings"]) != self.num_embeddings:
                raise UserError(f"the weights have {own} learnt tokens; set regime.num_embeddings={own}")
        settings = {f"window.{name}": value for name, value in dataclasses.asdict(self.window).items()}
        for name, role in self.roles.items():
            warn_of_changes(name, role.weights, settings | {"overlap": self.overlap, "sees_source": self.sees_source})
        if self.objective.taps:
            configs = [self.config_of(name) for name in self.roles]
            taps = [[(backbone_of(c).width,)] * c["num_layers"] for c in configs]
            with about("regime.distillation.features"):
                self.objective.taps.check(*taps)

    def order(self) -> RemovalDataSpec:
        for name, role in self.roles.items():
            check_encoders(name, role.weights, {"codec": self.codec.fingerprint})
        self.codec.device = self.trainer.strategy.root_device
        encoders, settings = (self.codec, Conditioner(self.codec)), (self.paste.dilation, self.overlap)
        return RemovalDataSpec(pixel_frames(self.window.chunk), *encoders, self.window, *settings, self.sees_source)

    def _builder(self, role: str, stored: Stored | None, trains: bool) -> Callable[[], torch.nn.Module]:
        given = stored.config if stored else {"num_embeddings": self.num_embeddings, "knows_foreground": False}
        knows = bool(given["knows_foreground"]) or (trains and self.trains_foreground)
        config = conditions.condition_config(self.config_of(role), given["num_embeddings"], knows)
        return partial(conditions.build_condition, config, stored, trains)

    def heads(self) -> dict[str, Heads]:
        """The condition trains in full, also beside a LoRA."""
        return {n: Heads(self._builder(n, self._stored(n), n == self.main_role), kept=True) for n in self.roles}

    def condition(self, role: str) -> Any:
        return self.networks.heads[role]

    def fingerprints(self) -> dict[str, str]:
        taught = self._stored("teacher") if "teacher" in self.roles else None
        frozen = {"codec": self.codec.fingerprint} | ({"teacher's condition": taught.fingerprint()} if taught else {})
        return super().fingerprints() | frozen

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        config = {key: value for key, value in self.condition(self.main_role).config.items() if key[0] != "_"}
        checkpoint[RECORD]["heads"]["config"] = config

    def restore(self, run: RunDir) -> Self:
        check_encoders(self.main_role, run.source, {"codec": self.codec.fingerprint})
        super().restore(run)
        stored = conditions.stored_condition(run.source)
        assert stored is not None
        self.networks.heads[self.main_role] = conditions.build_condition(stored.config, stored, False)
        return self

    # Training.

    def predict(
        self,
        role: str,
        noisy: Tensor,
        sigma: Tensor,
        condition: Tensor,
        foreground: Tensor,
        history: History | None,
        blocks: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """The velocity, and the output of each of `blocks`."""
        network, (patches, tokens) = self.networks.network(role), self.condition(role)(condition, foreground)
        backbone, order = backbone_of(self.networks.configs[role]), sorted(set(blocks))
        denoiser = Denoiser(backbone, partial(self.networks.call, role), network, self.window)
        with conditions.added_to_patches(network, patches):
            velocity, taps = denoiser.with_features(noisy, sigma, tokens, history, order)
        return velocity, [taps[order.index(block)] for block in blocks]

    def _history(self, history: Lead, draws: Draws) -> History | None:
        assert isinstance(history, History)
        for change in (self.dropout, self.corruption):
            history = history if change is None else change(history, self.window, draws)
        return history if self.overlap is None else None

    def losses(self, batch: RemovalBatch, role: str, draws: Draws) -> Losses:
        clean, history = batch.chunk.latents, self._history(batch.chunk.history, draws)
        sigma = self.schedule.sigma(self.schedule.draw(draws), clean.shape)
        path = add_noise(clean, draws.like(clean), sigma)
        inputs = path.noisy, sigma, batch.condition, batch.foreground, history
        taps = self.objective.taps
        layers = {"output": "proj_out"} | ({"tap": f"blocks.{min(taps.student)}.ffn.net.2"} if taps else {})
        root = hole_emphasis(batch.condition, self.hole_weight).sqrt()

        def predict(is_teacher: bool, blocks: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
            return self.predict("teacher" if is_teacher else role, *inputs, blocks)

        def task(velocity: Tensor) -> tuple[Tensor, Tensor]:
            loss = self.schedule.loss(root * velocity, root * path.velocity, sigma).mean()
            return loss, path.noisy - per_sample(sigma).to(clean) * velocity

        return self.objective(predict, Probes(self.networks, role, layers), task, clean)[0]

    # Filling.

    def _sample(self, role: str, sampler: FlowSampler, kept: int, draws: Draws) -> Sample:
        """Only the last `kept` steps ask the network. Those before them head straight for the source."""
        scale = self.usable_guidance(sampler.guidance, self.condition(role).config.knows_foreground)

        def sample(condition: Tensor, history: History | None, source: Callable[[], Tensor]) -> Tensor:
            def asking(foreground: bool, noisy: Tensor, sigma: Tensor) -> Tensor:
                task = torch.full((len(noisy),), foreground, device=noisy.device)
                return self.predict(role, noisy, sigma, condition, task, history)[0]

            network = guided(partial(asking, False), partial(asking, True), scale)
            steps, source = itertools.count(), cache(source)

            def velocity(noisy: Tensor, sigma: Tensor) -> Tensor:
                if next(steps) < sampler.steps - kept:
                    return (noisy - source()) / per_sample(sigma).to(noisy)
                return network(noisy, sigma)

            return sampler.sample(velocity, (self.codec.channels, *condition.shape[2:]), draws)

        return sample

    def _filler(self, paste: Paste, skips: bool) -> Filler:
        self.codec.device, (height, width, _) = self.device, self.clip_format
        return Filler(self.codec, (height, width), self.window, self.overlap, paste, self.sees_source, skips)

    def validate(self, batch: PairBatch, draws: Draws) -> None:
        filler, (source, target, mask) = self._filler(self.paste, skips=False), (part.cpu() for part in batch[:3])
        chunks = (target.movedim(-1, 1) / 127.5 - 1).split(pixel_frames(self.window.chunk), 2)
        copied = to_frames(torch.cat([self.codec.decode(self.codec.encode(chunk, None)) for chunk in chunks], 2))
        fills = {"ceiling": torch.stack([self.paste(*clip) for clip in zip(source, copied, mask, strict=True)])}
        for role in self.roles:
            sample = self._sample(role, self.sampler, self.sampler.steps, Draws(draws.key, draws.samples, self.device))
            frames = filler(sample, zip(source.unbind(1), mask.unbind(1), strict=True))
            fills["" if role == self.main_role else role] = torch.stack(list(frames), 1)
        fills = {subject: fill.to(self.device) for subject, fill in fills.items()}
        self.score(fills, batch.source, batch.target, batch.mask, filler.seams(source.shape[1]))

    def _sampler(self, request: RemovalRequest) -> FlowSampler:
        steps, guidance = request.steps or self.sampler.steps, request.guidance or self.sampler.guidance
        return dataclasses.replace(self.sampler, steps=steps, guidance=guidance)

    def check_request(self, request: RemovalRequest) -> None:
        request.kept_steps(self._sampler(request).steps)
        super().check_request(request)

    def stream(self, request: RemovalRequest) -> Iterator[Tensor]:
        """The network is shown one window of the frame, which holds the holes of the whole clip."""
        edit, paste, sampler = request.edit, request.pasting(self.paste), self._sampler(request)
        draws = Draws((request.seed, "generate"), [0], self.device)
        sample = self._sample(self.main_role, sampler, request.kept_steps(sampler.steps), draws)
        box = Box(0, edit.height, 0, edit.width)
        if paste.kind != "none":
            box = focus(paste.region(edit.union), *self.clip_format[:2])
        waiting: deque[Tensor] = deque()

        def windows() -> Iterator[tuple[Tensor, Tensor]]:
            for frame, mask in edit:
                waiting.append(frame)
                yield frame[None][box.index], close(mask, paste.closing)[None][box.index]

        for filled in self._filler(dataclasses.replace(paste, closing=0), skips=True)(sample, windows()):
            frame = waiting.popleft().clone()
            frame[None][box.index] = filled
            yield frame

    def export_notes(self, format: str) -> list[str]:
        return [
            "It removes objects from video, and needs `condition/` beside `transformer/`: a convolution of [4 mask "
            "channels, masked latents] that adds to the patch embedding, and learnt tokens in place of text. No stock "
            "pipeline takes these. Give this folder as `weights=` of `+experiment=removal`; `removal.json` holds the "
            "settings that it was validated with."
        ]

    def save(self, folder: Path) -> None:
        """A stock transformer and VAE, and the condition beside them."""
        self.result.stock_network().save_pretrained(folder / self.part)
        self.codec.vae.save_pretrained(folder / "vae")
        with self.networks.averaged():
            self.condition(self.main_role).save_pretrained(folder / conditions.PART)
        options: dict[str, Any] = {"window": self.window, "sampler": self.sampler, "paste": self.paste}
        settings = {name: dataclasses.asdict(value) for name, value in options.items()} | self.clip_format._asdict()
        settings |= {"overlap": self.overlap, "sees_source": self.sees_source}
        write_json(folder / "removal.json", {"format": EXPORT_FORMAT, **settings})
