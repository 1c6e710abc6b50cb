"""What the three stages of a token transformer share: their checks, rows, loss, sampling and export."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.export.card import code
from lightning_video.backbones.inherited import TOKEN_TEXT
from lightning_video.core.batches import ClipFormat, DataSpec
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.draws import Draws, seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import write_json
from lightning_video.core.option import Count, Positive, option
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.clips import ClipData
from lightning_video.engine.networks import Networks
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.media.pictures import DEFAULT_FPS
from lightning_video.methods.base import Losses, Regime
from lightning_video.methods.pretrained import settings_of
from lightning_video.methods.result import Result
from lightning_video.methods.tokens.data import RowBatchBuilder, Spacing, TokenBatch, TokenRows, offsets_of
from lightning_video.methods.tokens.layout import (
    IMAGE,
    Layout,
    frame_losses,
    inputs_of,
    slot_losses,
    split_rows,
    split_text,
)
from lightning_video.methods.tokens.role import StagedRole
from lightning_video.methods.tokens.row_file import RowFormat
from lightning_video.methods.tokens.sampling import Clusters, Decoder, TokenSampler, draw
from lightning_video.methods.tokens.tokenizers import FrameTokenizer, TextTokenizer, TokenText, check_tokenizers
from lightning_video.methods.tokens.transformer import PART, layout_of

TRANSFORMER = "transformer"
STARTER_CODEC = Codec(weights="starter:tokens_tokenizer")
MAX_KV_ELEMENTS = 2**28  # the most KV-cache elements that one sampling batch may hold

log = logging.getLogger(__name__)

Durations = Annotated[tuple[Positive, ...], Field(min_length=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Window = Annotated[int, Field(ge=2)]


@option
class TokenRequest(Request):
    """The settings of `generate` for token models. A field that is None keeps the run's value."""

    prompt: str | None = None  # the caption
    top_k: Count | None = None  # 1 is greedy
    temperature: Positive | None = None  # divides the logits
    clusters: Count | None = None  # the number of code clusters to sample from
    guidance: Positive | None = None  # the guidance scale of the run's own stage; 1 turns guidance off

    def sampler(self, default: TokenSampler, guided: bool = False) -> TokenSampler:
        changes: dict[str, Any] = {"top_k": self.top_k or default.top_k}
        changes["temperature"] = self.temperature or default.temperature
        if self.clusters is not None:
            changes["clusters"] = dataclasses.replace(default.clusters or Clusters(), count=self.clusters)
        if guided and self.guidance is not None:
            changes |= {"guidance": None} if self.guidance == 1 else {"guidance": self.guidance, "text_boost": 0.0}
        return dataclasses.replace(default, **changes)

    def check_temperature(self, *used: TokenSampler) -> None:
        if self.temperature and all(each.top_k == 1 and not each.clusters for each in map(self.sampler, used)):
            raise UserError("temperature has no effect, since top_k=1 takes the likeliest code; add top_k=12")


class TokenResult(Result):
    regime: "TokenStage"

    def frames(self, request: Any) -> Iterator[Tensor]:
        self.check_built()
        self.regime.warn_if_cut(request)
        return super().frames(request)


class TokenStage(Regime):
    """Base class of the three stages: cross-entropy on the codes of the predicted frames, from clips or a row file.

    Args:
        codec: The frame tokenizer.
        text: The text tokenizer, and the special ids.
        caption_dropout: The share of samples that get the generic caption.
        dropout: The dropout rate on embeddings, attention probabilities and each MLP's output.
    """

    result_kind = TokenResult
    part = PART
    request_kind: ClassVar[type[Request]] = TokenRequest
    stage: ClassVar[int]
    scores_pixels: ClassVar[bool] = False  # whether validation needs the true frames

    def __init__(
        self,
        roles: Mapping[str, Role],
        codec: Codec,
        text: TokenText,
        frames: int,
        durations: tuple[float, ...],
        window: int | None,
        sampler: TokenSampler,
        caption_dropout: float,
        dropout: float,
        accumulate: int,
    ) -> None:
        super().__init__(roles, accumulate)
        for name, role in roles.items():
            if role.lora or role.attention_backend:
                raise UserError(f"{name}: a token transformer takes no lora and no attention_backend; remove them")
        self.given_role, self.codec = roles[TRANSFORMER], FrameTokenizer(codec.weights)
        self.words, self.sampler = TextTokenizer(text, self.codec), sampler
        self.length, self.durations, self.window = frames, durations, window
        self.caption_dropout, self.dropout, self.use_judge = caption_dropout, dropout, False

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        names = tuple(field.name for field in dataclasses.fields(TokenText))
        return {"text": TokenText(**settings_of(str(main_role.weights), "text", names))}

    # Checks.

    def row_rate(self) -> float:
        """The frame rate of the rows with the shortest duration."""
        return (self.length - 1) / min(self.durations)

    def output_rate(self) -> float:
        return self.row_rate()

    def _grid(self, data: Any, model_grid: list[int] | None) -> list[int]:
        """Return the grid of codes, checked against the data. `model_grid` is None if the model does not fix one."""
        if isinstance(data, TokenRows):
            if (grid := model_grid or data.grid()) is None:
                raise UserError("model.grid is missing, and the row file does not say; add model.grid=[rows,columns]")
            return grid
        if not isinstance(data, ClipData) or not data.has_clips:
            raise UserError(f"data: a token regime cannot train on {type(data).__name__}; use data=folder or data=rows")
        (height, width, fps), stride = data.check(), self.codec.stride
        if len(data.sizes()) > 1:
            raise UserError("data.size: a token transformer has one grid; give one size")
        if height % stride or width % stride:
            raise UserError(f"data.size: {height}x{width} does not fit the codec's stride; use multiples of {stride}")
        if model_grid not in (None, grid := [height // stride, width // stride]):
            size = [side * stride for side in model_grid or ()]
            raise UserError(f"data.size: {height}x{width} does not fit the model's grid; set data.size={size}")
        if fps < 0.99 * self.row_rate():  # 23.976 counts as 24
            raise UserError(
                f"regime.durations: {self.length} frames in {min(self.durations)} s need {self.row_rate():g} fps, and "
                f"the data has {fps:g}; give longer durations, or a higher data.fps if the footage has it"
            )
        return grid

    def check_weights(self, role: str, source: str | None, config: Mapping[str, Any]) -> None:
        """Refuse weights that were trained with other tokenizers."""
        codes = self.codec.codes  # read first, because it raises for a codec that is not a VQ model
        check_tokenizers(role, source, self.words)
        if config.get("codes", codes) != codes:
            raise UserError(
                f"codec.weights has {codes} codes, but the {role} has {config['codes']}; give its own codec"
            )
        if config.get("vocabulary", needed := self.words.vocabulary) < needed:
            raise UserError(
                f"the {role} has vocabulary={config['vocabulary']}, but the tokenizers need {needed} ids; give the "
                "text.weights that it was trained with, or train the image model with a larger model.vocabulary"
            )

    def check(self, data: Any) -> None:
        with about(f"regime.{TRANSFORMER}.weights"):
            config = self.given_role.architecture(PART).config()
        self.check_weights(TRANSFORMER, self.given_role.weights, config)
        grid = self._grid(data, config.get("grid"))
        if config.get("stage", IMAGE) != IMAGE:
            if self.stage == IMAGE:
                raise UserError("weights: these have a temporal channel, which would be lost; give an image model")
            if config["frames"] != self.length:
                raise UserError(f"regime.frames={self.length}, but the weights have {config['frames']}; set it to that")
            for name, now in (("stage", self.stage), ("window", self.window)):
                if config[name] != now:
                    log.warning("The weights were trained with %s=%s, and this run has %s.", name, config[name], now)
        if self.window is not None and any(side % self.window for side in grid):
            raise UserError(f"regime.window={self.window} must divide the {grid[0]}x{grid[1]} grid; change it")
        if (longest := max(len(self.words.duration(each)) for each in self.durations)) >= config["text_length"]:
            raise UserError(
                f"model.text_length={config['text_length']} leaves no room for a caption after the {longest} tokens of "
                "a duration; raise it, or give regime.durations with fewer digits"
            )
        vocabulary = config.get("vocabulary", self.words.vocabulary)
        changes = {"codes": self.codec.codes, "vocabulary": vocabulary, "grid": grid}
        changes |= {"stage": self.stage, "frames": self.length, "window": self.window, "durations": [*self.durations]}
        self.roles[TRANSFORMER] = StagedRole.of(self.given_role, changes, self.seed)
        height, width = (side * self.codec.stride for side in grid)
        self.clip_format = ClipFormat(height, width, self.output_rate() or DEFAULT_FPS)
        self.use_judge = isinstance(data, ClipData) and data.is_demo_world
        if isinstance(data, TokenRows):
            asked = self.durations if self.stage != IMAGE else ()
            data.open(self.row_format(), {each: self.words.duration(each) for each in asked})

    def row_format(self) -> RowFormat:
        config = self.config_of(TRANSFORMER)
        sizes = {name: config[name] for name in RowFormat._fields if name in config}
        return RowFormat(**sizes, **self.words.ids._asdict(), **self.words.fingerprints())  # type: ignore[arg-type]

    def needs(self, data: ClipData) -> DataSpec:
        fps = data.check().fps
        spacings = [Spacing(self.words.duration(each), offsets_of(each, self.length, fps)) for each in self.durations]
        ready = partial(setattr, self.codec, "device")
        builder = RowBatchBuilder(self.codec, self.words.encode, self.row_format(), spacings, self.scores_pixels, ready)
        return DataSpec(builder.chunk, builder=builder)

    def fingerprints(self) -> dict[str, str]:
        """Leave out the interpolator, since training does not depend on it."""
        return self.words.fingerprints()

    def restore(self, run: RunDir) -> Self:
        super().restore(run)
        for name in self.roles.keys() - {TRANSFORMER}:  # no fingerprint check: it may have been trained further
            self.check_weights(name, self.roles[name].weights, self.config_of(name))
            self.networks.add_frozen(Networks({name: self.roles[name]}, PART, StrategyHooks(), self.seed, {}))
        recorded = run.checkpoint()[RECORD]["fingerprints"]
        for name, now in self.words.fingerprints().items():
            if recorded.get(name) != now:
                raise UserError(f"the {name} that {run.config_file} names has changed since the run; restore it")
        return self.eval()

    # Training.

    def layout(self, role: str = TRANSFORMER) -> Layout:
        return layout_of(self.networks.configs[role])

    def apply_text_dropout(self, texts: list[list[int]], draws: Draws) -> list[list[int]]:
        """Replace some captions with the generic one, which guidance and unprompted generation rely on."""
        generic, dropped = self.words.encode(self.words.text.generic), draws.chance(self.caption_dropout).tolist()
        return [
            (split_text(text, self.words.ids)[0] + generic)[: self.layout().text_length] if drop else text
            for text, drop in zip(texts, dropped, strict=True)
        ]

    def _losses(self, texts: list[list[int]], codes: Tensor, dropout: float = 0.0) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each sample's loss, and its loss on each frame by logged name."""
        layout = self.layout()
        inputs = inputs_of(texts, codes, range(layout.frames), layout, self.words.ids)
        losses = slot_losses(self.networks.call(TRANSFORMER, **inputs._asdict(), dropout=dropout), codes)
        return losses[:, layout.predicted].mean((1, 2)), frame_losses(losses.detach(), layout)

    def losses(self, batch: TokenBatch, role: str, draws: Draws) -> Losses:
        texts, codes = split_rows(batch.rows, self.layout(), self.words.ids)
        # Dropout uses torch's global generator. This seed is reproducible on resume, but not across batch splits.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], enabled=self.dropout > 0):
            if self.dropout:
                torch.manual_seed(seed_of(*draws.key, draws.samples[0]))
            loss, by_frame = self._losses(self.apply_text_dropout(texts, draws), codes, self.dropout)
        return {"cross_entropy": loss.mean(), **{name: Figure(each.mean()) for name, each in by_frame.items()}}

    def validate(self, batch: TokenBatch, draws: Draws) -> None:
        self.codec.device = self.device
        texts, codes = split_rows(batch.rows, self.layout(), self.words.ids)
        loss, by_frame = self._losses(texts, codes)
        for name, values in {"loss": loss, **by_frame}.items():
            self.scores.mean(name, values)
        self.validate_samples(texts, codes, batch, draws)

    def validate_samples(self, texts: list[list[int]], codes: Tensor, batch: TokenBatch, draws: Draws) -> None:
        raise NotImplementedError

    # Sampling.

    def captions(self, texts: list[list[int]]) -> tuple[list[list[int]], list[str]]:
        """Return the captions as token ids and as strings. An empty caption becomes the generic one."""
        ids = [split_text(text, self.words.ids)[1] or self.words.encode(self.words.text.generic) for text in texts]
        return ids, [self.words.decode(each) for each in ids]

    def pixels(self, codes: Tensor) -> Tensor:
        return self.codec.decode(codes, self.layout().grid)

    def sample(
        self,
        role: str,
        sampler: TokenSampler,
        durations: Sequence[list[int]],
        captions: Sequence[list[int]],
        given: Tensor,
        uniform: Tensor,
    ) -> Tensor:
        """Sample the frames that `role` predicts from `given`, or a first frame if `given` is empty.

        `durations` are the ids before each caption, and `uniform` is `[B, steps]`.
        """
        layout, config, words = self.layout(role), self.networks.configs[role], self.words
        suffix, generic = words.encode(sampler.suffix, follows=True), words.encode(words.text.generic)
        texts = [(a + b + suffix)[: layout.text_length] for a, b in zip(durations, captions, strict=True)]
        unconditional = [(duration + generic)[: layout.text_length] for duration in durations]
        labels = None if sampler.clusters is None else self.codec.clusters(sampler.clusters.count)
        decoder = Decoder(partial(self.networks.call, role), layout, words.ids)
        cached = 2 * config["layers"] * config["width"] * (layout.frames + 1) * layout.area

        def sample_part(part: slice) -> Tensor:
            return decoder.frames(
                texts[part],
                given[part],
                lambda logits, step: draw(sampler.probabilities(logits, labels), uniform[part, step]),
                guides=unconditional[part],
                guidance=sampler.guidance,
                text_boost=sampler.text_boost if sampler.guidance is None else 0.0,
            )

        size = max(MAX_KV_ELEMENTS // cached, 1)
        return torch.cat([sample_part(slice(start, start + size)) for start in range(0, len(texts), size)])

    def first_frames(self, sampler: TokenSampler, captions: Sequence[list[int]], draws: Draws) -> Tensor:
        """Sample first frames `[B, 1, P]` with the image model alone."""
        area = self.layout().area
        nothing = torch.empty(len(captions), 0, area, dtype=torch.long, device=self.device)
        return self.sample(TRANSFORMER, sampler, [[]] * len(captions), captions, nothing, draws.uniform(area))

    def prompt_ids(self, request: TokenRequest) -> list[int]:
        return self.words.encode(request.prompt or "") or self.words.encode(self.words.text.generic)

    def warn_if_cut(self, request: TokenRequest) -> None:
        before = 0 if self.stage == IMAGE else max(len(self.words.duration(each)) for each in self.durations)
        ids = self.prompt_ids(request) + self.words.encode(self.sampler.suffix, follows=True)
        if len(ids) > (room := self.layout().text_length - before):
            kept = self.words.decode(ids[:room])
            log.warning("The prompt has %d tokens, and is cut to the model's %d: '%s'.", len(ids), room, kept)

    def require_prompt(self, request: TokenRequest) -> None:
        if not (request.prompt or "").strip():
            raise UserError('prompt is missing; add prompt="what the result should show"')

    # Export.

    def save(self, folder: Path) -> None:
        super().save(folder / PART)
        self.codec.vae.save_pretrained(folder / "vae")
        self.words.tokenizer.save_pretrained(folder / "tokenizer")
        text = {name: value for name, value in dataclasses.asdict(self.words.text).items() if name != "weights"}
        write_json(folder / TOKEN_TEXT, {"format": 1, **text})

    def export_notes(self, format: str) -> list[str]:
        text, ids = self.words.text, self.words.ids
        return [
            f"`{PART}` is stage {self.stage} of a CogVideo-style model, `vae` its frame tokenizer and `tokenizer` that "
            f"of its text. A word's id is the tokenizer's plus {self.codec.codes}; PAD, SEP and BOI are {ids.pad}, "
            f"{ids.sep} and {ids.boi}. A text is a duration such as `{float(self.durations[0])}{text.unit}`, SEP and "
            f"the caption, and the generic caption is {code(text.generic)}. diffusers has no pipeline for it."
        ]
