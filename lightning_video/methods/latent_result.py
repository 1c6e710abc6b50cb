"""Generating from prompts with a trained latent model, and exporting it."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.base import Backbone, StockSampler
from lightning_video.backbones.export.card_code import code_notes
from lightning_video.backbones.export.lora_files import file_name
from lightning_video.backbones.export.pipeline_files import (
    BasePipeline,
    base_pipeline,
    save_beside_adapter,
    save_pipeline,
)
from lightning_video.backbones.export.samplers import step_arguments
from lightning_video.backbones.export.sampling_record import as_argument, sampling_notes, sampling_record
from lightning_video.backbones.export.transformer import TransformerExport, exports_of
from lightning_video.backbones.pictures import FirstFrame
from lightning_video.backbones.stored import Stored
from lightning_video.core.batches import History, Lead, Picture, Text
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, write_json
from lightning_video.core.option import Count, Location, option
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.buckets import same_area
from lightning_video.datasets.prompts import read_prompts
from lightning_video.diffusion.rollout import given_history
from lightning_video.media.video_in import fitted, frames_at, read_picture
from lightning_video.media.video_out import to_frames
from lightning_video.methods.opening import load_metadata
from lightning_video.methods.result import Result

if TYPE_CHECKING:
    from lightning_video.methods.latent import LatentRegime

DEFAULT_CHUNKS = 4

log = logging.getLogger(__name__)


@option
class PromptRequest(Request):
    prompt: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # several follow one another
    script: Location | None = None  # a file of prompts that follow one another
    hold: Count | None = None  # chunks for each of several prompts; 1 by default
    last: Location | None = None  # a picture to end on, for a model that takes one

    def prompts(self) -> list[str]:
        """Return a prompt for each chunk. The last one also serves any further chunks."""
        if (self.prompt is None) == (self.script is None):
            raise UserError(f'prompt: give one, such as prompt="{next(iter(CAPTIONS))}", or else script=<file>')
        if isinstance(self.prompt, str):
            if self.hold is not None:
                raise UserError("hold has no effect with a single prompt; remove it, or give script=<file>")
            return [self.prompt]
        with about("script"):
            prompts = self.prompt or read_prompts(absolute(self.script or ""))
        return [prompt for prompt in prompts for _ in range(self.hold or 1)]


class LatentResult(Result):
    regime: "LatentRegime"
    formats = ("diffusers", "lora", "comfyui")
    _rows: Mapping[str, Tensor] = {}  # the embeddings of the most recent texts

    def open_for_export(self, run: RunDir) -> None:
        """Load only the run's metadata. The export reads the stored weights directly, without a network."""
        self.regime.check_encoders_of(run)
        load_metadata(self.regime, run)

    def _encode(self, texts: set[str]) -> None:
        """Encode and cache `texts`. A transformer on the text encoder's device moves to the CPU meanwhile."""
        if texts <= self._rows.keys():
            return
        self.regime.text.device = device = self.regime.device
        rows = {text: self._rows[text] for text in texts & self._rows.keys()}
        try:
            if self.regime.loaded and self.regime.text.place == device:
                self.regime.cpu()
            for text in texts - rows.keys():
                rows[text], tokens = self.regime.text.encode(text)
                if tokens > (kept := self.regime.text.length):
                    name = "negative prompt" if text == self.regime.text.negative else "prompt"
                    log.warning("The %s has %d tokens, and is truncated to the model's %d.", name, tokens, kept)
        finally:
            self.regime.text.unload()
            self.regime.to(device)
        self._rows = rows

    def _texts(self, prompts: Iterable[str]) -> set[str]:
        return {text for prompt in prompts for text in (self.regime.text.prefix + prompt, self.regime.text.negative)}

    def encode_requests(self, requests: Iterable[PromptRequest]) -> None:
        self._encode(self._texts(prompt for request in requests for prompt in request.prompts()))

    def embedded(self, text: str) -> Text:
        self._encode({text})
        return self._placed(self._rows[text])

    def _placed(self, rows: Tensor) -> Text:
        return Text.padded(rows[None], self.regime.text.length).on(self.regime.device)

    def _rounded_frames(self, frames: int | None = None) -> int:
        """Round `frames` up to a length that the codec decodes. None gives the frames of one chunk."""
        return self.regime.codec.pixel_frames(self.regime.latent_frames(frames))

    def _encode_history(self, path: Path, draws: Draws) -> History:
        """Encode a file as history: a picture repeated for one chunk, or the last whole chunks of a clip."""
        (height, width, fps), size = self.regime.clip_format, self._rounded_frames()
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

    def _picture(self, pictures: FirstFrame, input: Path, last: Path | None, frames: int) -> Picture:
        """Encode the conditioning pictures, at the first one's aspect ratio and about the training area."""
        regime, given = self.regime, {"input": input, "last": last}
        pixels: dict[str, Any] = {}
        for name, path in given.items():
            with about(name):
                pixels |= {name: read_picture(path)} if path else {}
        unit = regime.codec.stride * self._backbone.patch
        size = same_area(regime.clip_format[:2], pixels["input"].shape[:2], unit)
        height, width = (max(side, regime.codec.kind.least_side) for side in size)
        ends = {name: fitted(each, height, width)[None] for name, each in pixels.items()}
        return pictures.encode(ends["input"], ends.get("last"), frames)

    def latents(
        self,
        prompts: Sequence[str],
        draws: Draws,
        input: Path | None = None,
        frames: int | None = None,
        last: Path | None = None,
    ) -> Iterator[Tensor]:
        """Yield the latent chunks that `generate` decodes. With history, they never end."""
        self._encode(self._texts(prompts))
        self.regime.codec.device, rows = self.regime.device, self._rows
        history: Lead = self.regime.window.empty(torch.empty(1, *self.regime.shape, device=self.regime.device))
        if input is not None and (pictures := self.regime.pictures):
            history = self._picture(pictures, input, last, self._rounded_frames(frames))
        elif input is not None:
            with about("input"):
                history = self._encode_history(input, draws)
        placed = lru_cache(1)(lambda text: self._placed(rows[text]))
        negative = placed(self.regime.text.negative)
        texts = (
            placed(self.regime.text.prefix + each) for each in itertools.chain(prompts, itertools.repeat(prompts[-1]))
        )
        return self.regime.chunks(
            self.regime.main_role, self.regime.sampler, history, texts, negative, draws, input is None, frames
        )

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
        return cast(Request, request)

    def stream(self, request: PromptRequest) -> Iterator[Tensor]:
        prompts = request.prompts()
        count = DEFAULT_CHUNKS if isinstance(request.prompt, str) else len(prompts)
        chunks = self.latents(
            prompts,
            Draws((request.seed, "generate"), [0], self.regime.device),
            request.source,
            request.frames,
            absolute(request.last) if request.last else None,
        )
        pixels = (frame for chunk in chunks for frame in to_frames(self.regime.codec.decode(chunk))[0])
        return itertools.islice(pixels, request.frames or count * self._rounded_frames())

    @property
    def _backbone(self) -> Backbone:
        return self.regime.backbone(self.regime.main_config())

    def _sampling_record(self) -> dict[str, Any]:
        regime, backbone = self.regime, self._backbone
        record = sampling_record(
            backbone.sampler(regime.sampler), regime.shape, regime.history, backbone.comfyui_shifts
        )
        return record | ({"boundary": boundary} if (boundary := self._backbone.boundary) else {})

    def _exports(self, trained: Stored) -> dict[str, TransformerExport]:
        return exports_of(trained, self.regime.window, self.regime.history)

    def stock_arguments(self) -> dict[str, Any]:
        """Return the stock pipeline's call arguments, apart from the sampler's settings."""
        window = self.regime.window
        return {
            "negative_prompt": self.regime.text.negative,
            "height": self.regime.clip_format.height,
            "width": self.regime.clip_format.width,
            "num_frames": (DEFAULT_CHUNKS if self.regime.history else 1) * self._rounded_frames(),
            "max_sequence_length": self.regime.text.length,
            **self._backbone.stock_arguments(window, self.regime.clip_format.fps),
        }

    def stock_class(self) -> str:
        return str(self._backbone.network_class.__name__)

    def check_export(self, folder: Path, format: str) -> None:
        super().check_export(folder, format)
        if format != "diffusers" and self.regime.roles[self.regime.main_role].lora is None:
            raise UserError(
                f"format={format} cannot carry fully trained tensors, such as patch_embedding.weight and the norms; "
                "use format=diffusers, or train with +lora.rank=16"
            )

    def _stock_sampler(self) -> StockSampler:
        return self._backbone.stock_sampler(self.regime.sampler, self.regime.shape)

    def _base_pipeline(self, trained: Stored) -> BasePipeline:
        weights = trained.adapted.base if trained.adapted else self.regime.roles[self.regime.main_role].weights
        return base_pipeline(weights, self.regime.text.source)

    def _write_sampling(self, folder: Path, arguments: dict[str, Any]) -> None:
        record = self._sampling_record()
        write_json(folder / "sampling.json", arguments | self.stock_arguments() | as_argument(record))

    def save(self, folder: Path) -> None:
        stock, trained = self._stock_sampler(), self.stored()
        if stock.levels is not None:
            raise UserError(
                f"regime.sampler: no stock scheduler's config gives the noise levels of {self.regime.sampler}; export "
                "a LoRA run with format=lora, whose card sets them in code, or distil with evenly spaced timesteps and "
                "a shift of 1 or more"
            )
        entries = {}
        for part, export in self._exports(trained).items():
            export.save_merged(folder / part)
            entries[part] = ["diffusers", self.stock_class()]
        if (pictures := self.regime.pictures) and pictures.image_encoder:
            entries |= pictures.image_encoder.save(folder)
        save_pipeline(folder, entries, stock, self._base_pipeline(trained), self.regime.codec, self.regime.text)
        self._write_sampling(folder, stock.arguments)

    def save_adapter(self, folder: Path, format: str) -> None:
        trained = self.stored()
        for export in self._exports(trained).values():
            if export.has_adapter:
                export.save_adapter(folder, format)
        try:
            stock = self._stock_sampler()
        except UserError:  # the adapter is still useful, and its card explains why no pipeline fits
            self._write_sampling(folder, step_arguments(self.regime.sampler))
        else:
            save_beside_adapter(folder, stock, self._base_pipeline(trained), self.regime.codec, self.regime.text)
            self._write_sampling(folder, stock.arguments)

    def notes(self, format: str) -> list[str]:
        record, trained = self._sampling_record(), self.stored()
        exports = {} if format == "diffusers" else self._exports(trained)
        adapters = {part: file_name(format, each.expert) for part, each in exports.items() if each.has_adapter}
        notes = sampling_notes(record, self.regime.text, format, list(adapters.values()))
        try:
            stock = self._stock_sampler()
        except UserError as error:
            return [*notes, f"No stock pipeline samples so; use `generate` on the run. In diffusers, {error}."]
        stock = stock._replace(flags=self._base_pipeline(trained).flags(stock))
        return notes + code_notes(
            adapters,
            self.stock_class(),
            stock,
            trained,
            self.regime.codec,
            self.regime.text,
            self.regime.pictures,
            self.regime.clip_format,
        )
