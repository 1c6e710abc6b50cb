"""What the regimes that generate latent chunks from text and history share: checks, sample scoring, use and export."""

import dataclasses
import itertools
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.batches import Encoding, History, LatentBatch, Needs
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, write_json
from lightning_video.core.option import Count, Location, option
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.core.video_in import fitted, frames_at
from lightning_video.core.video_out import to_frames
from lightning_video.data.clips import ClipData
from lightning_video.data.prompts import read_prompts
from lightning_video.engine.role import Role
from lightning_video.metrics import FollowsPrompt, StartSpread
from lightning_video.models.codec import TIME_STRIDE, Codec, FrozenCodec, pixel_frames
from lightning_video.models.helios import PATCH, Denoiser
from lightning_video.models.pipeline import save_pipeline, stock_sampler
from lightning_video.models.provenance import check_encoders, warn_of_changes
from lightning_video.models.restricted import can_cache
from lightning_video.models.text import FrozenText, TextEncoder
from lightning_video.models.transformer_export import TransformerExport
from lightning_video.models.wan import HISTORY_PATCHES, WAN, wan_config
from lightning_video.ops.corruption import Corruption, Saturation
from lightning_video.ops.few_step import FewStepSampler
from lightning_video.ops.history import Denoise, HistoryDropout, HistoryWindow
from lightning_video.ops.rollout import given_history, rollout
from lightning_video.ops.samplers import Sampler, StagedSampler
from lightning_video.regimes.base import Regime

SCORED_CHUNKS = 2  # the length of validation samples: the second chunk shows whether history is followed
DEFAULT_CHUNKS = 4

log = logging.getLogger(__name__)


@option
class PromptRequest(Request):
    prompt: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # several follow one another
    script: Location | None = None  # a file of prompts that follow one another
    hold: Count | None = None  # chunks for each of several prompts; 1 by default

    def prompts(self) -> list[str]:
        """One for each chunk. The last also serves any further chunks."""
        if (self.prompt is None) == (self.script is None):
            raise UserError(f'prompt: give one, such as prompt="{next(iter(CAPTIONS))}", or else script=<file>')
        if isinstance(self.prompt, str):
            if self.hold is not None:
                raise UserError("hold has no effect with a single prompt; remove it, or give script=<file>")
            return [self.prompt]
        with about("script"):
            prompts = self.prompt or read_prompts(absolute(self.script or ""))
        return [prompt for prompt in prompts for _ in range(self.hold or 1)]


class LatentRegime(Regime):
    data_kind = ClipData
    request_kind = PromptRequest
    baselines = ("teacher",)
    formats = ("diffusers", "lora", "comfyui")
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

    def needs(self, data: ClipData) -> Needs:
        encoding = Encoding(self.codec, self.text, self.window, self.picks, self._ready_encoders)
        return Needs(pixel_frames(self.window.chunk), encoding, self.shorter)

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
        """The part of `check` that needs no transformer."""
        stages = self.sampler.pyramid.stages if isinstance(self.sampler, StagedSampler) else 1
        with about("codec.weights"):
            data.unit = unit = self.codec.stride * PATCH * 2 ** (stages - 1)
        with about("text.weights"):
            _ = self.text.width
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
        if not self.history:
            with about("regime.history=false"):
                wan_config(self.config_of(self.product))
        settings = {"text.length": self.text.length, "text.negative": self.text.negative}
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

    def restore(self, run: RunDir) -> Self:
        check_encoders(self.product, run.source, self._encoder_fingerprints())
        return super().restore(run)

    def denoiser(self, role: str) -> Denoiser:
        return Denoiser(partial(self.networks.call, role), self.networks.network(role), self.window, self.history)

    def sampling(self, role: str) -> Denoise:
        """The role's denoiser for calls without gradient."""
        return self.denoiser(role).with_cache() if can_cache(self.networks.configs[role]) else self.denoiser(role)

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
        text: Tensor | Iterable[Tensor],
        negative: Tensor,
        draws: Draws,
        fresh: bool = True,
        frames: int | None = None,
    ) -> Iterator[Tensor]:
        """`fresh` says that `history` is empty. A model without history makes one chunk, of `frames` if given."""
        opening = sampler.opening() if fresh and isinstance(sampler, FewStepSampler) else None
        window = self.window
        if frames is not None and not self.history:
            window = dataclasses.replace(window, chunk=1 + math.ceil((frames - 1) / TIME_STRIDE))
        chunks = rollout(self.sampling(role), sampler, window, history, text, negative, draws, opening)
        return itertools.islice(chunks, None if self.history else 1)

    def score_samples(self, role: str, sampler: Sampler, batch: LatentBatch, subject: str = "") -> None:
        """Sample from the batch's prompts alone: all of them where a judge can score them, else the preview's."""
        self.scores.mean("calls", sampler.calls, subject)
        if not (self.judged or self.scores.wants_clips):
            return
        draws = Draws((self.seed, "samples"), batch.place.tolist(), self.device)
        chunks = self.chunks(
            role, sampler, self.window.empty(batch.chunks[0].latents), batch.text, batch.negative, draws
        )
        pixels = torch.cat([self.codec.decode(chunk) for chunk in itertools.islice(chunks, SCORED_CHUNKS)], 2)
        self.scores.show(pixels, batch.captions, subject)
        if self.judged:
            captions = list(itertools.compress(batch.captions, batch.real))
            self.scores.metric("follows_prompt", FollowsPrompt, subject).update(pixels[batch.real], captions)
            self.scores.metric("start_spread", StartSpread, subject).update(pixels[batch.real])

    def embedded(self, prompt: str) -> Tensor:
        rows, tokens = self.text.encode(prompt)
        if tokens > self.text.length:
            log.warning("The prompt has %d tokens, and is truncated to the model's %d.", tokens, self.text.length)
        return self.text.padded(rows)[None]

    def _given(self, path: Path, draws: Draws) -> History:
        """A picture is held still for a chunk. Of a clip, the whole chunks at its end are used."""
        (height, width, fps), size = self.clip_format, pixel_frames(self.window.chunk)
        frames = (fitted(pixels, height, width) for pixels in frames_at(path, fps))
        first = next(frames)
        recent = list(deque(itertools.chain([first], frames), maxlen=size * self.window.reach))
        if 1 < len(recent) < size:
            raise UserError(
                f"{path} has {len(recent)} frames at {fps:g} fps; give one picture, or {size} frames or more"
            )

        def encode(chunk: list[Tensor]) -> Tensor:
            return self.codec.encode(torch.stack(chunk, 1)[None], draws)

        if len(recent) == 1:
            latents = encode(recent * size)[:, :, -1:]
        else:
            latents = torch.cat([encode(recent[i : i + size]) for i in range(len(recent) % size, len(recent), size)], 2)
        return given_history(self.window, encode([first]), latents, draws)

    def latents(
        self, prompts: Sequence[str], draws: Draws, input: Path | None = None, frames: int | None = None
    ) -> Iterator[Tensor]:
        """The chunks that `generate` decodes, without end."""
        self.codec.device = self.text.device = self.device
        history = self.window.empty(torch.empty(1, *self.shape, device=self.device))
        if input is not None:
            with about("input"):
                history = self._given(input, draws)
        embedded = {prompt: self.embedded(self.text.prefix + prompt).cpu() for prompt in set(prompts)}
        negative = self.embedded(self.text.negative)
        self.text.park()
        texts = (embedded[each].to(self.device) for each in itertools.chain(prompts, itertools.repeat(prompts[-1])))
        return self.chunks(self.product, self.sampler, history, texts, negative, draws, input is None, frames)

    def check_request(self, request: PromptRequest) -> None:
        if not self.history and (request.input is not None or len(request.prompts()) > 1):
            raise UserError("a model without history makes a whole video from one prompt; remove input and script")
        needed = (len(request.prompts()) - 1) * pixel_frames(self.window.chunk) + 1
        if (request.frames or needed) < needed:
            raise UserError(f"frames={request.frames} ends before the last prompt; give {needed} or more, or remove it")
        super().check_request(request)

    def stream(self, request: PromptRequest) -> Iterator[Tensor]:
        prompts = request.prompts()
        count = DEFAULT_CHUNKS if isinstance(request.prompt, str) else len(prompts)
        chunks = self.latents(
            prompts, Draws((request.seed, "generate"), [0], self.device), request.source, request.frames
        )
        pixels = (frame for chunk in chunks for frame in to_frames(self.codec.decode(chunk))[0])
        return itertools.islice(pixels, request.frames or count * pixel_frames(self.window.chunk))

    def stock_arguments(self) -> dict[str, Any]:
        """What the stock pipeline must be called with, apart from the sampler's settings."""
        window = self.window
        chunked = {
            "history_sizes": [window.long, window.mid, window.short],
            "num_latent_frames_per_chunk": window.chunk,
        }
        return {
            "negative_prompt": self.text.negative,
            "height": self.clip_format.height,
            "width": self.clip_format.width,
            "num_frames": (DEFAULT_CHUNKS if self.history else 1) * pixel_frames(window.chunk),
            "max_sequence_length": self.text.length,
            **(chunked if self.history else {}),
        }

    def stock_class(self) -> str:
        return super().stock_class() if self.history else WAN

    def check_export(self, folder: Path, format: str) -> None:
        super().check_export(folder, format)
        if format != "diffusers" and self.roles[self.product].lora is None:
            raise UserError(
                f"format={format} cannot carry fully trained tensors, such as patch_embedding.weight and the norms; "
                "use format=diffusers, or train with +lora.rank=16"
            )

    def save(self, folder: Path) -> None:
        sampler = stock_sampler(self.sampler, self.shape)
        export = TransformerExport(self.stored(), self.window, self.history)
        export.save_merged(folder, lambda network: save_pipeline(folder, network, self.codec, self.text, sampler))
        write_json(folder / "sampling.json", sampler.arguments | self.stock_arguments())

    def save_adapter(self, folder: Path, format: str) -> None:
        TransformerExport(self.stored(), self.window, self.history).save_adapter(folder, format)
        arguments = self.stock_arguments()
        if self._stock_can_sample():
            sampler = stock_sampler(self.sampler, self.shape)
            sampler.scheduler.save_pretrained(folder / "scheduler")
            arguments |= sampler.arguments
        write_json(folder / "sampling.json", arguments)

    def _stock_can_sample(self) -> bool:
        try:
            return bool(stock_sampler(self.sampler, self.shape))
        except UserError:
            return False

    def export_notes(self, format: str) -> list[str]:
        prefixed = [f"Begin each prompt with `{self.text.prefix}`, as its captions did."] * bool(self.text.prefix)
        if format == "diffusers":
            return prefixed
        notes = ["`scheduler/` holds the scheduler that it was validated with, which may differ from the base model's."]
        if not self._stock_can_sample():
            notes = [f"It was trained for `{self.sampler}`, which no stock pipeline reproduces exactly."]
        if self.history:
            notes.append(
                "It was trained with history, and samples as trained only on the base model as a Helios pipeline, not "
                "as a plain Wan one. To make that, run the same experiment with `steps=0`, and `export` it."
            )
        return prefixed + notes
