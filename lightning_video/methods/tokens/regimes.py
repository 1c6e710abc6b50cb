"""Token-autoregressive video (CogVideo, Hong et al., 2022): an image model, key frames, and interpolation."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.codec import Codec
from lightning_video.core.batches import DataSpec
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Positive, Probability, described, option
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.demo_world import FPS
from lightning_video.diffusion.flow import psnr
from lightning_video.engine.role import Role
from lightning_video.media.video_out import check_output, is_picture, to_frames, write_picture
from lightning_video.methods.tokens.base import (
    STARTER_CODEC,
    TRANSFORMER,
    Dropout,
    Durations,
    TokenRequest,
    TokenResult,
    TokenStage,
    Window,
)
from lightning_video.methods.tokens.data import TokenBatch, offsets_of
from lightning_video.methods.tokens.layout import IMAGE, INTERPOLATION, KEY_FRAMES, split_text
from lightning_video.methods.tokens.sampling import TokenSampler
from lightning_video.methods.tokens.tokenizers import TokenText
from lightning_video.methods.tokens.transformer import PART
from lightning_video.methods.tokens.video import VideoRequest, VideoStage, check_backbone, is_clip
from lightning_video.scoring.ball import FollowsPrompt, StartSpread, judge

INTERPOLATOR = "interpolator"
FIRST_FRAME = TokenSampler(top_k=16, temperature=1.0)
DURATION_DROPOUT = 0.5  # the share of image-stage texts that lose their duration, as when a first frame is sampled
PICTURES_AT_ONCE = 16

log = logging.getLogger(__name__)


class PictureResult(TokenResult):
    regime: "TokenImageRegime"

    def output_suffix(self, request: TokenRequest) -> str:
        return ".png" if request.frames in (None, 1) else ".mp4"

    def check_output(self, request: TokenRequest, output: Path) -> None:
        check_output(output, picture=request.frames in (None, 1))

    def write(self, request: TokenRequest, output: Path) -> None:
        if is_picture(output):
            (picture,) = self.frames(request)
            write_picture(output, picture)
        else:
            super().write(request, output)


class TokenImageRegime(TokenStage):
    """The text-to-image model that the video stages freeze. Every frame of a row is a picture of its own.

    Args:
        frames: The number of frames in a training row. With 1, stills can be used.
        durations: The seconds from a row's first frame to its last. They show the model the text of later stages.
        sampler: How pictures are sampled.
    """

    result_kind = PictureResult
    stage = IMAGE

    @described
    def __init__(
        self,
        *,
        transformer: Role,
        codec: Codec = STARTER_CODEC,
        text: TokenText = TokenText(),
        frames: Count = 1,
        durations: Durations = (1.0, 0.5, 0.25),
        sampler: TokenSampler = FIRST_FRAME,
        caption_dropout: Probability = 0.1,
        dropout: Dropout = 0.0,
        accumulate: Count = 1,
    ) -> None:
        roles = {TRANSFORMER: transformer}
        super().__init__(roles, codec, text, frames, durations, None, sampler, caption_dropout, dropout, accumulate)

    def apply_text_dropout(self, texts: list[list[int]], draws: Draws) -> list[list[int]]:
        both = zip(super().apply_text_dropout(texts, draws), draws.chance(DURATION_DROPOUT).tolist(), strict=True)
        return [(bare and split_text(text, self.words.ids)[1]) or text for text, bare in both]

    def validate_samples(self, texts: list[list[int]], codes: Tensor, batch: TokenBatch, draws: Draws) -> None:
        if self.use_judge or self.scores.wants_clips:
            ids, captions = self.captions(texts)
            pictures = self.pixels(self.first_frames(self.sampler, ids, draws))
            self.scores.show(pictures, captions)
            if self.use_judge:
                verdict = judge(pictures.repeat(1, 1, 2, 1, 1), captions)
                self.scores.mean("shows_prompt", verdict.shape & verdict.colour)

    def check_request(self, request: TokenRequest) -> None:
        if request.source is not None:
            raise UserError("input: an image model draws from a prompt alone; remove it, or use a run of tokens")
        self.require_prompt(request)
        request.check_temperature(self.sampler)

    def stream(self, request: TokenRequest) -> Iterator[Tensor]:
        """Yield an independent picture of the prompt for each frame."""
        self.codec.device, sampler = self.device, request.sampler(self.sampler, guided=True)
        for indices in torch.arange(request.frames or 1).split(PICTURES_AT_ONCE):
            draws = Draws((request.seed, "generate"), indices.tolist(), self.device)
            codes = self.first_frames(sampler, [self.prompt_ids(request)] * len(indices), draws)
            yield from to_frames(self.pixels(codes))[:, 0]


@option
class KeyFrameRequest(VideoRequest):
    duration: Positive | None = None  # the seconds that one set of key frames spans


class TokenRegime(VideoStage):
    """CogVideo's stage 1: key frames in order, after a first one. Only the temporal channel trains.

    Args:
        interpolator: A frozen model of stage 2, which fills in generated clips. Without it they are key frames alone.
        frames: The number of frames in a training row.
        durations: The seconds from a row's first frame to its last. Generation takes the first.
        sets: How many sets of key frames a generated or validation clip has. Each continues from the previous one.
        window: The side of the temporal channel's windows, in codes. Without it, attention is fully causal.
        first_frame: How the first frame is sampled.
        sampler: How the other key frames are sampled.
        interpolation: How the interpolator's frames are sampled.
        samples: Whether validation generates clips, which takes a network call for each code.
    """

    stage = KEY_FRAMES
    request_kind = KeyFrameRequest

    @described
    def __init__(
        self,
        *,
        transformer: Role,
        interpolator: Role | None = None,
        codec: Codec = STARTER_CODEC,
        text: TokenText = TokenText(),
        frames: Annotated[int, Field(ge=2)] = 5,
        durations: Durations = (1.0,),
        sets: Count = 1,
        window: Window | None = None,
        first_frame: TokenSampler = FIRST_FRAME,
        sampler: TokenSampler = TokenSampler(),
        interpolation: TokenSampler = TokenSampler(),
        caption_dropout: Probability = 0.1,
        dropout: Dropout = 0.0,
        random_backbone: bool = False,
        samples: bool = True,
        accumulate: Count = 1,
    ) -> None:
        check_backbone(transformer, random_backbone)
        if interpolator is not None and interpolator.optim is not None:
            raise UserError("interpolator.optim: it stays frozen here; remove that, and train tokens_interpolation")
        roles = {TRANSFORMER: transformer} | ({} if interpolator is None else {INTERPOLATOR: interpolator})
        super().__init__(roles, codec, text, frames, durations, window, sampler, caption_dropout, dropout, accumulate)
        self.interpolator = None if interpolator is None else INTERPOLATOR
        self.first_frame, self.interpolation, self.sets, self.samples = first_frame, interpolation, sets, samples

    @cached_property
    def _stage2_config(self) -> dict[str, Any]:
        if (config := self.config_of(INTERPOLATOR))["stage"] != INTERPOLATION:
            raise UserError("regime.interpolator.weights: these are not of stage 2; give a run of tokens_interpolation")
        return config

    def trained_on(self) -> tuple[int, Sequence[float]]:
        return self._stage2_config["frames"] // 2, self._stage2_config["durations"]

    def key_rate(self, duration: float | None = None) -> float:
        return (self.length - 1) / (duration or self.durations[0])

    def output_rate(self) -> float:
        return float(self.key_rate() * 2 ** len(self.spans(self.key_rate())))

    def base_rate(self, request: KeyFrameRequest) -> float:
        return super().base_rate(request) if is_clip(request) else self.key_rate(request.duration)

    def check(self, data: Any) -> None:
        super().check(data)
        if self.interpolator is None:
            return
        try:
            self.check_weights(INTERPOLATOR, self.roles[INTERPOLATOR].weights, self._stage2_config)
            if self._stage2_config["grid"] != (grid := self.config_of(TRANSFORMER)["grid"]):
                raise UserError(f"its grid is {self._stage2_config['grid']}, and this run's is {grid}")
            if self.length <= self.trained_on()[0]:
                raise UserError(f"it takes {self.trained_on()[0] + 1} frames at once, and regime.frames={self.length}")
            for span in self.spans(self.key_rate(), least=1):
                if not math.isclose(span, self.nearest_duration(span), rel_tol=0.02):
                    raise UserError(
                        f"it was trained on durations={self._stage2_config['durations']}, and needs {span:g}"
                    )
        except UserError as error:
            raise UserError(
                f"regime.interpolator does not fit ({str(error).partition(';')[0]}); train one with the same settings "
                "as tokens_interpolation and set regime.interpolator.weights to it, or set regime.interpolator=null"
            ) from error

    def _clips(
        self, request: KeyFrameRequest, captions: Sequence[list[int]], first: Tensor | None, draws: Draws
    ) -> Iterator[Tensor]:
        """Yield clips of codes `[B, N, P]` endlessly. Each starts with the last frame of the previous one."""
        duration, sampler = request.duration or self.durations[0], request.sampler(self.sampler, guided=True)
        spans, between = self.spans(self.key_rate(duration), request.rounds), request.sampler(self.interpolation)
        durations = [self.words.duration(duration)] * len(captions)
        if first is None:
            first = self.first_frames(request.sampler(self.first_frame), captions, draws)
        while True:
            uniform = draws.uniform((self.length - 1) * self.layout().area)
            keys = torch.cat([first, self.sample(TRANSFORMER, sampler, durations, captions, first, uniform)], 1)
            yield self.interpolated(keys, captions, spans, between, draws)
            first = keys[:, -1:]

    def validate_samples(self, texts: list[list[int]], codes: Tensor, batch: TokenBatch, draws: Draws) -> None:
        use_judge = self.use_judge and math.isclose(self.clip_format.fps, FPS)  # the judge assumes this frame rate
        if self.samples and (use_judge or self.scores.wants_clips):
            ids, captions = self.captions(texts)
            first, *later = itertools.islice(self._clips(KeyFrameRequest(), ids, None, draws), self.sets)
            clips = self.pixels(torch.cat([first, *(each[:, 1:] for each in later)], 1))
            self.scores.show(clips, captions)
            if use_judge:
                real = [caption for caption, is_real in zip(captions, batch.valid, strict=True) if is_real]
                self.scores.metric("follows_prompt", FollowsPrompt).update(clips[batch.valid], real)
                self.scores.metric("start_spread", StartSpread).update(clips[batch.valid])

    def check_request(self, request: KeyFrameRequest) -> None:  # type: ignore[override]
        if request.duration is not None and is_clip(request):
            raise UserError("duration is for key frames, and a clip as input only has its rate raised; remove it")
        if request.duration not in (None, *self.durations):
            raise UserError(f"duration={request.duration} was not trained; choose from {list(self.durations)}")
        if not is_clip(request):
            self.require_prompt(request)
        super().check_request(request)
        keys = [self.sampler, *[self.first_frame] * (request.source is None)] * (not is_clip(request))
        request.check_temperature(*keys, *[self.interpolation] * bool(self.spans_of(request)))

    def stream(self, request: KeyFrameRequest) -> Iterator[Tensor]:
        """Generate from the prompt and an optional first frame. If the input is a clip, interpolate it instead."""
        if is_clip(request):
            yield from self.interpolate_input(request)
            return
        self.codec.device, given = self.device, [*self.given_frames(request, 1)] if request.source else []
        draws, made = Draws((request.seed, "generate"), [0], self.device), len(given)
        yield from (to_frames(frame)[0, 0] for frame in given)
        clips = self._clips(request, [self.prompt_ids(request)], self.codes_of(iter(given)) if given else None, draws)
        wanted = request.frames or self.sets * (self.length - 1) * 2 ** len(self.spans_of(request)) + 1
        while made < wanted:
            new = next(clips)[:, min(made, 1) :][:, : wanted - made]
            made += new.shape[1]
            yield from to_frames(self.pixels(new))[0]

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.interpolator is not None:
            with about(f"regime.{INTERPOLATOR}.weights"):
                network: Any = Stock(self._stage2_config, PART).filled(self.roles[INTERPOLATOR].start(PART).tensors)
            network.save_pretrained(folder / INTERPOLATOR)


class TokenInterpolationRegime(VideoStage):
    """CogVideo's stage 2: the odd frames of a row from its even ones. Only the temporal channel trains.

    Args:
        frames: The number of frames in a training row. It must be odd.
        durations: The seconds from a row's first frame to its last: one for each round of interpolation.
        window: The side of the temporal channel's windows, in codes. Without it, they span the frame.
        sampler: How frames are sampled.
        caption_dropout: The share of samples that get the generic caption, as a clip without a prompt does.
    """

    stage = INTERPOLATION
    baselines = ("source", "repeat", "blend")
    scores_pixels = True

    @described
    def __init__(
        self,
        *,
        transformer: Role,
        codec: Codec = STARTER_CODEC,
        text: TokenText = TokenText(),
        frames: Count = 5,
        durations: Durations = (0.5, 0.25),
        window: Window | None = 2,
        sampler: TokenSampler = TokenSampler(),
        caption_dropout: Probability = 0.5,
        dropout: Dropout = 0.0,
        random_backbone: bool = False,
        accumulate: Count = 1,
    ) -> None:
        check_backbone(transformer, random_backbone)
        if frames < 3 or frames % 2 == 0:
            raise UserError(f"frames={frames} must be odd and at least 3, so that given frames lie on both sides")
        roles = {TRANSFORMER: transformer}
        super().__init__(roles, codec, text, frames, durations, window, sampler, caption_dropout, dropout, accumulate)
        self.interpolator, self.interpolation = TRANSFORMER, sampler

    def trained_on(self) -> tuple[int, Sequence[float]]:
        return self.length // 2, self.durations

    def needs(self, data: ClipData) -> DataSpec:
        fps = data.check().fps
        for duration in self.durations:
            at = offsets_of(duration, self.length, fps)
            if any(at[n - 1] + at[n + 1] != 2 * at[n] for n in range(1, self.length, 2)):
                log.warning(
                    "At %g fps, a row of %g s has the frames %s, whose odd ones are not midway, which teaches judder. "
                    "Give regime.durations whose steps are whole frames.",
                    *(fps, duration, at),
                )
        return super().needs(data)

    def validate_samples(self, texts: list[list[int]], codes: Tensor, batch: TokenBatch, draws: Draws) -> None:
        """Compare with baselines made from the true neighbouring frames, or from their decoded codes for a row file."""
        (ids, captions), durations = self.captions(texts), [split_text(text, self.words.ids)[0] for text in texts]
        truth = batch.pixels if batch.pixels.numel() else self.pixels(codes)
        uniform = draws.uniform(codes[0, 1::2].numel())
        made = self.pixels(self.sample(TRANSFORMER, self.sampler, durations, ids, codes[:, ::2], uniform))
        before, after = truth[:, :, :-1:2], truth[:, :, 2::2]
        self.scores.show(truth, captions, "source")
        for subject, between in (("repeat", before), ("blend", (before + after) / 2), ("", made)):
            self.scores.mean("psnr", psnr(between, truth[:, :, 1::2]), subject)
            clips = truth.clone()
            clips[:, :, 1::2] = between
            self.scores.show(clips, captions, subject)

    def check_request(self, request: VideoRequest) -> None:
        if not is_clip(request):
            raise UserError("an interpolator raises the frame rate of a clip; give input=<a clip or a frame folder>")
        super().check_request(request)
        request.check_temperature(self.sampler)

    def stream(self, request: VideoRequest) -> Iterator[Tensor]:
        return self.interpolate_input(request)
