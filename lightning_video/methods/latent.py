"""The base of the regimes that denoise latent chunks from text and history, with their checks, sampling and scores."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import Tensor

from lightning_video.backbones.base import Backbone, backbone_of
from lightning_video.backbones.codec import Codec, FrozenCodec
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES
from lightning_video.backbones.image_encoder import FrozenImageEncoder, ImageEncoder
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.pictures import FirstFrame
from lightning_video.backbones.provenance import check_encoders, warn_of_changes
from lightning_video.backbones.stored import read_config
from lightning_video.backbones.text import FrozenText, TextEncoder
from lightning_video.core.batches import DataSpec, Encoding, History, LatentBatch, Lead, Picture, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.corruption import Corruption, Saturation
from lightning_video.diffusion.few_step import FewStepSampler
from lightning_video.diffusion.flow import FlowSchedule
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.rollout import rollout, whole_video
from lightning_video.diffusion.samplers import FlowSampler, Sampler, StagedSampler
from lightning_video.engine.role import Role
from lightning_video.methods.base import Regime
from lightning_video.methods.latent_result import LatentResult
from lightning_video.methods.pretrained import settings_of
from lightning_video.methods.prompt_request import PromptRequest
from lightning_video.scoring.ball import FollowsPicture, FollowsPrompt, StartSpread

SCORED_CHUNKS = 2  # the length of validation samples: the second chunk shows whether history is followed
TEXT_ONLY = 0.3  # the share of samples without their picture, for a model that can do without

L = TypeVar("L", bound=Lead)


class LatentRegime(Regime):
    data_kind = ClipData
    request_kind = PromptRequest
    result_kind = LatentResult
    result: LatentResult
    baselines = ("teacher",)
    chunks_per_sample: ClassVar[int] = 1  # independent chunks from each clip in a batch
    allows_short_clips: ClassVar[bool] = False  # whether it trains on clips shorter than a chunk, without history
    only_stills = False  # then its samples are stills too, as a video would take longer than the training

    def __init__(
        self,
        roles: Mapping[str, Role],
        sampler: Sampler,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow,
        *,
        history: bool,
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        image_encoder: ImageEncoder | None = None,
        text_only: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(roles, accumulate)
        self.sampler, self.window, self.codec, self.text = sampler, window, FrozenCodec(codec), FrozenText(text)
        self.dropout, self.corruption, self.saturation = dropout, corruption, saturation
        self.image_encoder, self.text_only = image_encoder, text_only
        self._image_encoder = FrozenImageEncoder((image_encoder or codec).weights)
        self.history, self.is_demo_world = history, False
        self.refuse_without_history(dropout=dropout, corruption=corruption, saturation=saturation)

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Turn on history dropout, which keeps text-to-video working, and caption dropout, which keeps guidance."""
        model = settings_of(main_role.weights or "", "model", ("history", "shift", "steps", "guidance", "guidance_low"))
        takes, history = inspect.signature(cls).parameters, given.get("history", model.pop("history", True))
        found: dict[str, Any] = {"caption_dropout": 0.1, "dropout": HistoryDropout() if history else None}
        found |= {"history": history}
        scheduler = settings_of(main_role.weights or "", "scheduler", ("shift", "solver", "solver_settings"))
        trained = settings_of(main_role.weights or "", "sampler", ("steps", "guidance"))
        for name in ("sampler", "teacher_sampler"):
            if name in takes and isinstance(sampler := takes[name].default, FlowSampler):
                own = {} if history else {key: value for key, value in model.items() if key != "shift"}
                own |= trained if name == "sampler" and isinstance(trained.get("steps"), int) else {}
                found[name] = dataclasses.replace(sampler, **own, **scheduler)
        if "shift" in scheduler and "schedule" in takes and not history:
            found["schedule"] = FlowSchedule(shift=model.get("shift", scheduler["shift"]))
        return {name: value for name, value in found.items() if name in takes}

    def refuse_without_history(self, **settings: Any) -> None:
        """Refuse the given settings, and those of the roles, if they need a history that this regime lacks."""
        if self.history:
            return
        if names := [name for name, value in settings.items() if value]:
            raise UserError(f"history=false leaves {', '.join(names)} unused; turn them off, as +experiment=wan does")
        for role in self.roles.values():
            if role.attention is not None:
                raise UserError("history=false leaves a role's attention settings unused; remove them")
            for target in HISTORY_PATCHES.keys() & {*((role.lora and role.lora.targets) or ()), *role.full}:
                raise UserError(f"history=false leaves the LoRA on {target} unused; remove it from lora.targets")

    @property
    def uses_history(self) -> bool:
        return self.history

    def needs(self, data: ClipData) -> DataSpec:
        encoding = Encoding(
            self.codec, self.text, self.window, self.chunks_per_sample, self._ready_encoders, pictures=self.pictures
        )
        frames = self.codec.pixel_frames(self.window.chunk)
        return DataSpec(
            frames, encoding, self.allows_short_clips, history=self.history, time_stride=self.codec.time_stride
        )

    def _ready_encoders(self, device: torch.device) -> None:
        for name, role in self.roles.items():
            check_encoders(name, role.weights, self._encoder_fingerprints())
        self.codec.device = self.text.device = device

    def setup(self, stage: str) -> None:
        """Unload the text and image encoders, which are done with the data, to make room for the transformer."""
        super().setup(stage)
        self.text.unload()
        self._image_encoder.unload()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of one latent chunk."""
        height, width, _ = self.clip_format
        return self.codec.channels, self.window.chunk, height // self.codec.stride, width // self.codec.stride

    def check_data(self, data: ClipData) -> None:
        """Run the checks that data preparation needs, and tell the data what its sizes must be a multiple of."""
        config = self.config_of(self.main_role)
        with about("codec.weights"):
            data.unit = self._unit(config)
        with about("text.weights"):
            _ = self.text.width
        if self.text.length % (rows := self.text.kind.length_unit):
            raise UserError(f"text.length={self.text.length} does not suit this text encoder; use a multiple of {rows}")
        data.model_rate = inherited(self.roles[self.main_role].weights, "data.fps")
        self.sizes = data.sizes()
        for height, width in self.sizes:
            self.check_size("data.size", height, width)

    @property
    def _stages(self) -> int:
        return self.sampler.pyramid.stages if isinstance(self.sampler, StagedSampler) else 1

    def _unit(self, config: Mapping[str, Any]) -> int:
        return int(self.codec.stride * backbone_of(config).patch * 2 ** (self._stages - 1))

    def check_size(self, key: str, height: int, width: int) -> None:
        unit, least, stages = self._unit(self.main_config()), self.codec.kind.least_side, self._stages
        if height % unit or width % unit:
            reason = f"cannot be halved for {stages} pyramid stages" if stages > 1 else "does not divide into patches"
            nearest = [max(round(side / unit) * unit, unit, least) for side in (height, width)]
            raise UserError(f"{key}: {height}x{width} {reason}; use multiples of {unit}, such as {nearest}")
        if min(height, width) < least:
            raise UserError(f"{key}: {height}x{width} is too small for this VAE; use sides of {least} or more")

    def check(self, data: ClipData) -> None:
        self.check_data(data)
        super().check(data)
        self.is_demo_world = data.is_demo_world
        for name in self.roles:
            self._check_inputs(name, backbone_of(self.config_of(name)))
        with about("regime.history=false"):
            backbone = self.backbone(self.main_config())
        with about("regime"):
            backbone.sampler(self.sampler)
        self._check_pictures()
        settings: dict[str, Any] = {"text.length": self.text.length}
        settings |= {f"window.{name}": value for name, value in dataclasses.asdict(self.window).items()}
        if isinstance(self.sampler, StagedSampler):
            settings |= {
                f"sampler.pyramid.{key}": getattr(self.sampler.pyramid, key) for key in ("stages", "gamma", "shift")
            }
        for name, role in self.roles.items():
            warn_of_changes(name, role.weights, settings)

    def _check_inputs(self, name: str, backbone: Backbone) -> None:
        """Refuse a role whose network does not fit the encoders or the data."""
        for key, wanted, part, given in (
            ("in_channels", backbone.channels, "codec", self.codec.channels),
            ("text_dim", backbone.text_width, "text", self.text.width),
        ):
            if wanted != given:
                raise UserError(
                    f"regime.{name} has {key}={wanted}, but {part}.weights gives {given}; "
                    f"set {part}.weights to the one that belongs to that model"
                )
        if backbone.text_length not in (None, self.text.length):
            length = backbone.text_length
            raise UserError(
                f"regime.{name} would take part of a shorter text for its picture; set text.length={length}"
            )
        if self.history and "history" not in backbone.takes:
            raise UserError(f"regime.{name} cannot be given history; set regime.history=false")
        kinds = (each.pictures(self.codec, self._image_encoder) for each in (backbone, backbone_of(self.main_config())))
        if len({pictures and (type(pictures), pictures.last) for pictures in kinds}) > 1:
            raise UserError(
                f"regime.{name} and regime.{self.main_role} take different pictures; give models of one kind"
            )

    def _check_pictures(self) -> None:
        pictures = self.pictures
        if self.text_only is not None and (pictures is None or pictures.required):
            raise UserError("regime.text_only is for a model that starts from a picture or from text; remove it")
        if pictures and pictures.image_encoder:
            _ = pictures.image_encoder.config
        elif self.image_encoder is not None:
            raise UserError("regime.image_encoder has no effect, as this model has no image encoder; remove it")
        if pictures and pictures.required and self.window.chunk == 1:
            raise UserError("regime.window.chunk=1 would be the picture itself; raise it")

    def _encoder_fingerprints(self) -> dict[str, str]:
        return {"codec": self.codec.fingerprint, "text": self.text.fingerprint}

    def fingerprints(self) -> dict[str, str]:
        reads_clip = (pictures := self.pictures) and pictures.image_encoder
        clip = {"image_encoder": self._image_encoder.fingerprint} if reads_clip else {}
        return super().fingerprints() | self._encoder_fingerprints() | clip

    def check_encoders_of(self, run: RunDir) -> None:
        check_encoders(self.main_role, run.source, self._encoder_fingerprints())

    def restore(self, run: RunDir) -> Self:
        self.check_encoders_of(run)
        return super().restore(run)

    def stream(self, request: PromptRequest) -> Iterator[Tensor]:
        return self.result.stream(request)

    def save(self, folder: Path) -> None:
        self.result.save(folder)

    def main_config(self) -> dict[str, Any]:
        """Return the main transformer's config. A loaded run uses its stored one, as its base may be gone."""
        if hasattr(self, "networks"):
            return self.networks.configs[self.main_role]
        return read_config(self.restored.source, self.part) if self.restored else self.config_of(self.main_role)

    @property
    def pictures(self) -> FirstFrame | None:
        """The encoder of the conditioning picture, or None if the model is not image-to-video."""
        return backbone_of(self.main_config()).pictures(self.codec, self._image_encoder)

    def latent_frames(self, frames: int | None) -> int:
        """Count the latent frames that a model without history needs for `frames` pixel frames."""
        return self.window.chunk if frames is None else 1 + math.ceil((frames - 1) / self.codec.time_stride)

    def backbone(self, config: Mapping[str, Any]) -> Backbone:
        """Return the backbone that samples and exports a transformer with this config."""
        return backbone_of(config) if self.history else backbone_of(config).without_history()

    def denoiser(self, role: str) -> Denoiser:
        backbone, call = backbone_of(self.networks.configs[role]), partial(self.networks.call, role)
        fps = self.clip_format.fps if "fps" in backbone.takes else None
        denoiser = Denoiser(backbone, call, self.networks.network(role), self.window if self.history else None, fps)
        return dataclasses.replace(denoiser, on_any_rank=self.on_any_rank) if self.networks.hooks.shards else denoiser

    def corrupted(self, history: L, draws: Draws) -> L:
        return self._changed(history, self.corruption, draws)

    def saturated(self, history: L, draws: Draws) -> L:
        return self._changed(history, self.saturation, draws)

    def dropped(self, history: L, draws: Draws) -> L:
        """Apply history dropout, or hide the picture of some samples, so that text-to-video keeps working."""
        if isinstance(history, Picture) and backbone_of(self.main_config()).picture_is_first_frame:
            hidden = draws.chance(TEXT_ONLY if self.text_only is None else self.text_only)
            return cast(L, history._replace(present=history.present & ~hidden))
        return self._changed(history, self.dropout, draws)

    def _changed(self, history: L, change: Callable[..., Any] | None, draws: Draws) -> L:
        return history if change is None else change(history, self.window, draws)

    def chunks(
        self,
        role: str,
        sampler: Sampler,
        history: Lead,
        text: Text | Iterable[Text],
        negative: Text,
        draws: Draws,
        fresh: bool = True,
        frames: int | None = None,
    ) -> Iterator[Tensor]:
        """Yield sampled latent chunks; `fresh` means an empty history. Without history, yield one whole video."""
        backbone, bind = self.backbone(self.networks.configs[role]), self.denoiser(role).bind
        sampler = backbone.sampler(sampler)
        if self.history:
            assert isinstance(history, History)
            opening = sampler.opening() if fresh and isinstance(sampler, FewStepSampler) else None
            yield from rollout(bind, sampler, self.window, history, text, negative, draws, opening)
            return
        picture, like = history if isinstance(history, Picture) else None, history[0]
        # A picture that is given as extra input channels already has the video's length.
        count = like.shape[2] if picture and not backbone.picture_is_first_frame else self.latent_frames(frames)
        shape = (backbone.channels, count, *like.shape[3:])
        prompt = text if isinstance(text, Text) else next(iter(text))
        video = whole_video(bind, sampler, shape, picture, (prompt, negative), draws, backbone.boundary)
        yield picture.placed(video) if picture and backbone.picture_is_first_frame else video

    def _sampled(self, role: str, sampler: Sampler, batch: LatentBatch, count: int, *key: int) -> Tensor:
        draws = Draws((self.seed, "samples", *key), batch.sample_index.tolist(), self.device)
        latents, lead = batch.chunks[0]
        is_short = latents.shape[2] < self.window.chunk  # such a bucket may be too large to sample at full length
        if not isinstance(lead, Picture) or (is_short and latents.shape[2] == 1):
            lead = self.window.empty(latents.new_empty(len(latents), *self.shape) if is_short else latents)
        frames = 1 if self.only_stills else None
        chunks = self.chunks(role, sampler, lead, batch.text, batch.negative, draws, frames=frames)
        return torch.cat([self.codec.decode(chunk) for chunk in itertools.islice(chunks, count)], 2)

    def score_samples(
        self, role: str, sampler: Sampler, batch: LatentBatch, subject: str = "", needed: bool = False
    ) -> Tensor | None:
        """Sample from the batch's prompts alone, if the samples are shown, judged or `needed` by the caller."""
        self.scores.mean("calls", sampler.calls, subject)
        if not (self.is_demo_world or self.scores.wants_clips or needed):
            return None
        pixels = self._sampled(role, sampler, batch, SCORED_CHUNKS)
        self.scores.show(pixels, batch.captions, subject)
        if self.is_demo_world:
            captions = list(itertools.compress(batch.captions, batch.valid))
            self.scores.metric("follows_prompt", FollowsPrompt, subject).update(pixels[batch.valid], captions)
            self.scores.metric("start_spread", StartSpread, subject).update(pixels[batch.valid])
            if isinstance(batch.chunks[0].history, Picture):
                truth = self.codec.decode(batch.chunks[0].latents)[batch.valid]
                self.scores.metric("follows_picture", FollowsPicture, subject).update(
                    pixels[batch.valid], captions, truth
                )
        return pixels
