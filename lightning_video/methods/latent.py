"""What the regimes that denoise latent chunks from text and history share in training: checks, rollouts and scores."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_video.backbones.base import Backbone, backbone_of
from lightning_video.backbones.codec import TIME_STRIDE, Codec, FrozenCodec, pixel_frames
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.provenance import check_encoders, warn_of_changes
from lightning_video.backbones.text import FrozenText, TextEncoder
from lightning_video.core.batches import DataSpec, Encoding, History, LatentBatch, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.corruption import Corruption, Saturation
from lightning_video.diffusion.few_step import FewStepSampler
from lightning_video.diffusion.flow import FlowSchedule
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.rollout import rollout
from lightning_video.diffusion.samplers import FlowSampler, Sampler, StagedSampler
from lightning_video.engine.role import Role
from lightning_video.methods.base import Regime
from lightning_video.methods.latent_result import LatentResult, PromptRequest
from lightning_video.methods.pretrained import settings_of
from lightning_video.scoring.ball import FollowsPrompt, StartSpread

SCORED_CHUNKS = 2  # the length of validation samples: the second chunk shows whether history is followed


class LatentRegime(Regime):
    data_kind = ClipData
    request_kind = PromptRequest
    result_kind = LatentResult
    result: LatentResult
    baselines = ("teacher",)
    history = True  # whether the network sees any
    picks: ClassVar[int] = 1  # independent chunks from each clip in a batch
    shorter: ClassVar[bool] = False  # whether it can train on chunks of fewer frames, with no history

    def __init__(
        self,
        roles: Mapping[str, Role],
        sampler: Sampler,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow,
        dropout: HistoryDropout | None,
        corruption: Corruption | None,
        saturation: Saturation | None,
        accumulate: int,
    ) -> None:
        super().__init__(roles, accumulate)
        self.sampler, self.window, self.codec, self.text = sampler, window, FrozenCodec(codec), FrozenText(text)
        self.dropout, self.corruption, self.saturation = dropout, corruption, saturation
        self.judged = False

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Without dropout a model forgets how to start from text alone; without dropped captions, guidance."""
        takes, dropout = inspect.signature(cls).parameters, HistoryDropout() if given.get("history", True) else None
        found: dict[str, Any] = {"caption_dropout": 0.1, "dropout": dropout}
        scheduler = settings_of(main_role.weights or "", "scheduler", ("shift", "solver", "solver_settings"))
        trained = settings_of(main_role.weights or "", "sampler", ("steps", "guidance"))
        for name in ("sampler", "teacher_sampler"):
            if name in takes and isinstance(sampler := takes[name].default, FlowSampler):
                own = trained if name == "sampler" and isinstance(trained.get("steps"), int) else {}
                found[name] = dataclasses.replace(sampler, **own, **scheduler)
        if "shift" in scheduler and "schedule" in takes and not given.get("history", True):
            found["schedule"] = FlowSchedule(shift=scheduler["shift"])
        return {name: value for name, value in found.items() if name in takes}

    def leave_history_out(self, **unused: Any) -> None:
        """Be a plain Wan model. `unused` are the subclass's settings that only act on history."""
        self.history = False
        unused |= {"dropout": self.dropout, "corruption": self.corruption, "saturation": self.saturation}
        if names := [name for name, value in unused.items() if value]:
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
        encoding = Encoding(self.codec, self.text, self.window, self.picks, self._ready_encoders)
        return DataSpec(pixel_frames(self.window.chunk), encoding, self.shorter, history=self.history)

    def _ready_encoders(self, device: torch.device) -> None:
        for name, role in self.roles.items():
            check_encoders(name, role.weights, self._encoder_fingerprints())
        self.codec.device = self.text.device = device

    def setup(self, stage: str) -> None:
        """The data has been encoded by now, and the transformer is still to be placed."""
        super().setup(stage)
        self.text.unload()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of one latent chunk."""
        height, width, _ = self.clip_format
        return self.codec.channels, self.window.chunk, height // self.codec.stride, width // self.codec.stride

    def check_data(self, data: ClipData) -> None:
        """The part of `check` that preparing the data needs."""
        stages = self.sampler.pyramid.stages if isinstance(self.sampler, StagedSampler) else 1
        patch = backbone_of(self.config_of(self.main_role)).patch
        with about("codec.weights"):
            data.unit = unit = self.codec.stride * patch * 2 ** (stages - 1)
        with about("text.weights"):
            _ = self.text.width
        data.model_rate = inherited(self.roles[self.main_role].weights, "data.fps")
        self.sizes = data.sizes()
        for height, width in self.sizes:
            if height % unit or width % unit:
                halved = f"cannot be halved for {stages} pyramid stages"
                reason = halved if stages > 1 else "does not divide into patches"
                nearest = [max(round(side / unit), 1) * unit for side in (height, width)]
                raise UserError(f"data.size: {height}x{width} {reason}; use multiples of {unit}, such as {nearest}")

    def check(self, data: ClipData) -> None:
        self.check_data(data)
        super().check(data)
        self.judged, channels, text_width = data.is_demo_world, self.codec.channels, self.text.width
        for name in self.roles:
            config = self.config_of(name)
            for key, part, have in (("in_channels", "codec", channels), ("text_dim", "text", text_width)):
                if config.get(key, have) != have:
                    raise UserError(
                        f"regime.{name} has {key}={config[key]}, but {part}.weights gives {have}; "
                        f"set {part}.weights to the one that belongs to that model"
                    )
        with about("regime.history=false"):
            self.backbone(self.config_of(self.main_role))
        settings: dict[str, Any] = {"text.length": self.text.length}
        settings |= {f"window.{name}": value for name, value in dataclasses.asdict(self.window).items()}
        if isinstance(self.sampler, StagedSampler):
            settings |= {
                f"sampler.pyramid.{key}": getattr(self.sampler.pyramid, key) for key in ("stages", "gamma", "shift")
            }
        for name, role in self.roles.items():
            warn_of_changes(name, role.weights, settings)

    def _encoder_fingerprints(self) -> dict[str, str]:
        return {"codec": self.codec.fingerprint, "text": self.text.fingerprint}

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | self._encoder_fingerprints()

    def check_encoders_of(self, run: RunDir) -> None:
        check_encoders(self.main_role, run.source, self._encoder_fingerprints())

    def restore(self, run: RunDir) -> Self:
        self.check_encoders_of(run)
        return super().restore(run)

    def stream(self, request: PromptRequest) -> Iterator[Tensor]:
        return self.result.stream(request)

    def save(self, folder: Path) -> None:
        self.result.save(folder)

    def backbone(self, config: Mapping[str, Any]) -> Backbone:
        """The family that a transformer with this config is sampled and exported as."""
        return backbone_of(config) if self.history else backbone_of(config).without_history()

    def denoiser(self, role: str) -> Denoiser:
        backbone, call = backbone_of(self.networks.configs[role]), partial(self.networks.call, role)
        return Denoiser(backbone, call, self.networks.network(role), self.window if self.history else None)

    def corrupted(self, history: History, draws: Draws) -> History:
        return history if self.corruption is None else self.corruption(history, self.window, draws)

    def saturated(self, history: History, draws: Draws) -> History:
        return history if self.saturation is None else self.saturation(history, self.window, draws)

    def dropped(self, history: History, draws: Draws) -> History:
        return history if self.dropout is None else self.dropout(history, self.window, draws)

    def chunks(
        self,
        role: str,
        sampler: Sampler,
        history: History,
        text: Text | Iterable[Text],
        negative: Text,
        draws: Draws,
        fresh: bool = True,
        frames: int | None = None,
    ) -> Iterator[Tensor]:
        """`fresh` says that `history` is empty. A model without history makes one chunk, of `frames` if given."""
        opening = sampler.opening() if fresh and isinstance(sampler, FewStepSampler) else None
        window = self.window
        if frames is not None and not self.history:
            window = dataclasses.replace(window, chunk=1 + math.ceil((frames - 1) / TIME_STRIDE))
        sampler = self.backbone(self.networks.configs[role]).sampler(sampler)
        chunks = rollout(self.denoiser(role).bind, sampler, window, history, text, negative, draws, opening)
        return itertools.islice(chunks, None if self.history else 1)

    def _sampled(self, role: str, sampler: Sampler, batch: LatentBatch, count: int, *key: int) -> Tensor:
        draws = Draws((self.seed, "samples", *key), batch.sample_index.tolist(), self.device)
        chunks = self.chunks(
            role, sampler, self.window.empty(batch.chunks[0].latents), batch.text, batch.negative, draws
        )
        return torch.cat([self.codec.decode(chunk) for chunk in itertools.islice(chunks, count)], 2)

    def score_samples(
        self, role: str, sampler: Sampler, batch: LatentBatch, subject: str = "", needed: bool = False
    ) -> Tensor | None:
        """Sample from the batch's prompts alone, if the samples are shown, judged or `needed` by the caller."""
        self.scores.mean("calls", sampler.calls, subject)
        if not (self.judged or self.scores.wants_clips or needed):
            return None
        pixels = self._sampled(role, sampler, batch, SCORED_CHUNKS)
        self.scores.show(pixels, batch.captions, subject)
        if self.judged:
            captions = list(itertools.compress(batch.captions, batch.valid))
            self.scores.metric("follows_prompt", FollowsPrompt, subject).update(pixels[batch.valid], captions)
            self.scores.metric("start_spread", StartSpread, subject).update(pixels[batch.valid])
        return pixels
