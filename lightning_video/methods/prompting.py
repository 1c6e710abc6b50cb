"""Generating from prompts with a trained latent model."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from lightning_video.backbones.base import Backbone
from lightning_video.backbones.pictures import FirstFrame
from lightning_video.core.batches import History, Lead, Picture, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.request import Request
from lightning_video.datasets.buckets import same_area
from lightning_video.diffusion.overrides import overridden
from lightning_video.diffusion.rollout import given_history
from lightning_video.diffusion.samplers import Sampler
from lightning_video.media.video_in import fitted, frames_at, read_picture
from lightning_video.media.video_out import check_output, is_picture, to_frames, write_picture
from lightning_video.methods.prompt_request import PromptRequest, Sampling
from lightning_video.methods.result import Result
from lightning_video.methods.versions import check_versions, sampled
from lightning_video.weights.lora import LoraFile

if TYPE_CHECKING:
    from lightning_video.methods.latent import LatentRegime

DEFAULT_CHUNKS = 4

log = logging.getLogger(__name__)


class PromptResult(Result):
    regime: "LatentRegime"
    own_loras: tuple[LoraFile, ...] = ()  # of a model that was opened from an exported LoRA
    rows: Mapping[str, Tensor] = {}  # the embeddings of the most recent texts

    def _encode(self, texts: set[str]) -> None:
        """Encode and cache `texts`. A transformer on the text encoder's device moves to the CPU meanwhile."""
        if texts <= self.rows.keys():
            return
        self.regime.text.device = device = self.regime.device
        rows = {text: self.rows[text] for text in texts & self.rows.keys()}
        try:
            if self.regime.loaded and self.regime.text.place == device:
                self.regime.cpu()
            for text in texts - rows.keys():
                rows[text], tokens = self.regime.text.encode(text)
                self.warn_if_cut(text, tokens)
        finally:
            self.regime.text.unload()
            self.regime.to(device)
        self.rows = rows

    def warn_if_cut(self, text: str, tokens: int) -> None:
        if tokens > (kept := self.regime.text.length):
            name = "negative prompt" if text == self.regime.text.negative else "prompt"
            log.warning("The %s has %d tokens, and is truncated to the model's %d.", name, tokens, kept)

    def texts(self, prompts: Iterable[str], how: Sampling) -> list[str]:
        """Return the negative prompt, and then each prompt after its prefix."""
        text = self.regime.text
        prefix = text.prefix if how.prefix is None else how.prefix
        return [text.negative if how.negative is None else how.negative, *(prefix + prompt for prompt in prompts)]

    def encode_requests(self, requests: Iterable[PromptRequest]) -> None:
        requests = list(requests)
        self.keeps_lora_apart |= any(map(self._changes_lora, requests))
        self._encode({text for request in requests for text in self.texts(request.prompts(), request)})

    def _changes_lora(self, request: PromptRequest) -> bool:
        return bool(self.regime.roles[self.regime.main_role].lora and (request.lora_strength or request.checkpoints))

    def embedded(self, text: str) -> Text:
        self._encode({text})
        return self._placed(self.rows[text])

    def _placed(self, rows: Tensor) -> Text:
        return Text.padded(rows[None], self.regime.text.length).on(self.regime.device)

    def _rounded_frames(self, frames: int | None = None) -> int:
        """Round `frames` up to a length that the codec decodes. None gives the frames of one chunk."""
        return self.regime.codec.pixel_frames(self.regime.latent_frames(frames))

    def _encode_history(self, path: Path, height: int, width: int, draws: Draws) -> History:
        """Encode a file as history: a picture repeated for one chunk, or the last whole chunks of a clip."""
        fps, size = self.regime.clip_format.fps, self._rounded_frames()
        frames = (fitted(pixels, height, width) for pixels in frames_at(path, fps))
        first = next(frames)
        recent = list(deque(itertools.chain([first], frames), maxlen=size * self.regime.window.reach))
        if 1 < len(recent) < size:
            raise UserError(
                f"{path} has {len(recent)} frames at {fps:g} fps; give one picture, or {size} frames or more"
            )

        def encode(chunk: list[Tensor]) -> Tensor:
            return self.regime.codec.encode(torch.stack(chunk, 1)[None], draws)

        if len(recent) == 1:
            latents = encode(recent * size)[:, :, -1:]
        else:
            latents = torch.cat([encode(recent[i : i + size]) for i in range(len(recent) % size, len(recent), size)], 2)
        return given_history(self.regime.window, encode([first]), latents, draws)

    def picture(self, input: Path | None, last: Path | None, frames: int | None, how: Sampling) -> Picture | None:
        """Encode any conditioning pictures, by default at the first one's aspect ratio and about the training area."""
        if input is None or (regime := self.regime).pictures is None:
            return None
        with about("input"):
            first = read_picture(input)
        with about("last"):
            end = None if last is None else read_picture(last)
        unit = regime.codec.stride * self._backbone.patch
        size = how.size or same_area(regime.clip_format[:2], first.shape[:2], unit)
        height, width = (max(side, regime.codec.kind.least_side) for side in size)
        return self.encoded([first] if end is None else [first, end], height, width, frames)

    def encoded(self, ends: Sequence[np.ndarray], height: int, width: int, frames: int | None) -> Picture:
        """Encode a video's first picture, and any last one."""
        first, *last = (fitted(each, height, width)[None] for each in ends)
        return cast(FirstFrame, self.regime.pictures).encode(
            first, next(iter(last), None), self._rounded_frames(frames)
        )

    def sampler(self, how: Sampling) -> Sampler:
        return overridden(self.regime.sampler, how.steps, how.guidance, how.shift)

    def latents(
        self,
        prompts: Sequence[str],
        draws: Draws,
        input: Path | None = None,
        frames: int | None = None,
        last: Path | None = None,
        how: Sampling = Sampling(),
        picture: Picture | None = None,
    ) -> Iterator[Tensor]:
        """Yield the latent chunks that `generate` decodes, from an encoded `picture` if given. History has no end."""
        regime, (negative, *texts) = self.regime, self.texts(prompts, how)
        self._encode({negative, *texts})
        regime.codec.device, rows, (height, width) = regime.device, self.rows, how.size or regime.clip_format[:2]
        shape = (*regime.shape[:2], height // regime.codec.stride, width // regime.codec.stride)
        lead: Lead = regime.window.empty(torch.empty(1, *shape, device=regime.device))
        if picture := picture or self.picture(input, last, frames, how):
            lead = Picture(*(part.to(regime.device) for part in picture))
        elif input is not None:
            with about("input"):
                lead = self._encode_history(input, height, width, draws)
        placed = lru_cache(1)(lambda text: self._placed(rows[text]))
        away, towards = placed(negative), map(placed, itertools.chain(texts, itertools.repeat(texts[-1])))
        return regime.chunks(regime.main_role, self.sampler(how), lead, towards, away, draws, input is None, frames)

    def request(self, **settings: Any) -> Request:
        request: Any = super().request(**settings)
        pictures = self.regime.pictures
        if not self.regime.history and ((request.input and not pictures) or len(request.prompts()) > 1):
            raise UserError("a model without history makes a whole video from one prompt; remove input and script")
        if pictures and pictures.required and request.input is None:
            raise UserError("input is missing: this is an image-to-video model; add input=<the first picture>")
        if pictures and pictures.last == "required" and request.last is None:
            raise UserError("last is missing: this model goes from one picture to another; add last=<a picture>")
        if request.last and (not pictures or pictures.last == "refused"):
            raise UserError("last: this model cannot end on a given picture; remove it")
        if request.input and pictures and request.frames == 1:
            raise UserError("frames=1 would be the picture itself; ask for more")
        if request.last and (whole := self._rounded_frames(request.frames)) != (request.frames or 0) > 0:
            raise UserError(f"frames={request.frames} would end before the last picture; give frames={whole}")
        needed = (len(request.prompts()) - 1) * self._rounded_frames() + 1
        if (request.frames or needed) < needed:
            raise UserError(f"frames={request.frames} ends before the last prompt; give {needed} or more, or remove it")
        self.check_sampling(request)
        return cast(Request, request)

    def check_sampling(self, request: PromptRequest) -> None:
        if request.size:
            self.regime.check_size("size", *request.size)
        if self._backbone.sampler(self.sampler(request)).guidance == 1 and request.negative:
            log.warning("The negative prompt has no effect at a guidance of 1.")
        check_versions(self.regime, request)

    def _clip(self, request: PromptRequest, picture: Picture | None) -> Iterator[Tensor]:
        prompts, draws = request.prompts(), Draws((request.seed, "generate"), [0], self.regime.device)
        count = DEFAULT_CHUNKS if isinstance(request.prompt, str) else len(prompts)
        chunks = self.latents(prompts, draws, request.source, request.frames, request.end, request, picture)
        pixels = (frame for chunk in chunks for frame in to_frames(self.regime.codec.decode(chunk))[0])
        return itertools.islice(pixels, request.frames or count * self._rounded_frames())

    def stream(self, request: PromptRequest, picture: Picture | None = None) -> Iterator[Tensor]:
        self._encode(set(self.texts(request.prompts(), request)))  # which may move the network, and not its hooks
        if (run := self.regime.restored) and self._changes_lora(request) and not self.keeps_lora_apart:
            self.keeps_lora_apart = True
            del self.regime.networks
            self.regime.restore(run).to(self.regime.device)
        return sampled(self.regime, request, partial(self._clip, request, picture))

    def output_suffix(self, request: PromptRequest) -> str:
        return ".png" if request.frames == 1 else ".mp4"

    def check_output(self, request: PromptRequest, output: Path) -> None:
        if is_picture(output) and request.frames != 1:
            raise UserError(f"{output.name} holds one frame; add frames=1, or give a video such as {output.stem}.mp4")
        check_output(output, picture=request.frames == 1, input=request.source, last=request.end)

    def write(self, request: PromptRequest, output: Path) -> None:
        if not is_picture(output):
            return super().write(request, output)
        (frame,) = self.frames(request)
        write_picture(output, frame)

    @property
    def _backbone(self) -> Backbone:
        return self.regime.backbone(self.regime.main_config())
