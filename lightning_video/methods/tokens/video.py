"""What the two video stages of a token transformer share: rounds of interpolation, and raising a clip's rate."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import option
from lightning_video.engine.role import Role
from lightning_video.media.video_in import fitted, frame_rate, frames_at, lazy_frames
from lightning_video.media.video_out import to_frames
from lightning_video.methods.tokens.base import TokenRequest, TokenResult, TokenStage
from lightning_video.methods.tokens.sampling import TokenSampler, doubled, halvings

MAX_ROUNDS = 6

log = logging.getLogger(__name__)


@option
class VideoRequest(TokenRequest):
    rounds: Annotated[int, Field(ge=0, le=MAX_ROUNDS)] | None = None  # interpolation rounds; each doubles the fps


def check_backbone(transformer: Role, random_backbone: bool) -> None:
    if transformer.weights is None and not random_backbone:
        raise UserError(
            "weights=null would freeze an image model that was never trained; give a run of tokens_image as weights, "
            "or allow it with regime.random_backbone=true"
        )
    if transformer.weights is not None and random_backbone:
        raise UserError("random_backbone has no effect on a model with weights; set weights=null, or remove it")


def is_clip(request: TokenRequest) -> bool:
    """Whether the input has more than one frame."""
    with about("input"):
        return request.source is not None and len(list(itertools.islice(lazy_frames(request.source), 2))) > 1


class VideoResult(TokenResult):
    regime: "VideoStage"

    def rate(self, request: VideoRequest) -> float:
        return float(self.regime.base_rate(request) * 2 ** len(self.regime.spans_of(request)))


class VideoStage(TokenStage):
    """Base class of the two video stages. `interpolator` names the role that interpolates, if there is one.

    Args:
        transformer: The network. It starts from an image model, or from one that has a temporal channel already.
        random_backbone: Allow an image model that was never trained to be frozen.
    """

    result_kind = VideoResult
    request_kind = VideoRequest
    interpolator: str | None
    interpolation: TokenSampler

    def trained_on(self) -> tuple[int, Sequence[float]]:
        """Return the number of gaps that the interpolator fills at once, and the durations that it was trained on."""
        raise NotImplementedError

    def base_rate(self, request: Any) -> float:
        """The frame rate before any interpolation."""
        assert request.source is not None
        return frame_rate(request.source)

    def spans(self, rate: float, rounds: int | None = None, least: int = 0) -> list[float]:
        """The seconds that a group spans in each round. By default, rounds go down to the shortest trained duration."""
        if self.interpolator is None:
            return []
        gaps, durations = self.trained_on()
        if rounds is None:  # a rate such as 7.99 counts as 8
            rounds = min(max(len(list(halvings(gaps / rate, 0.99 * min(durations)))), least), MAX_ROUNDS)
        return [gaps / rate / 2**index for index in range(rounds)]

    def nearest_duration(self, span: float) -> float:
        return min(self.trained_on()[1], key=lambda duration: abs(math.log(duration / span)))

    def spans_of(self, request: VideoRequest) -> list[float]:
        return self.spans(self.base_rate(request), request.rounds, least=int(is_clip(request)))

    def interpolated(
        self, clips: Tensor, captions: Sequence[list[int]], spans: Sequence[float], sampler: TokenSampler, draws: Draws
    ) -> Tensor:
        """Interpolate codes `[B, N, P]` with one round for each span. A round's groups are sampled as one batch."""
        for span in spans:

            def fill(groups: Tensor, duration: float = self.nearest_duration(span)) -> Tensor:
                assert self.interpolator is not None
                batch, count, given, area = groups.shape
                uniform = draws.uniform(count, (given - 1) * area).flatten(0, 1)
                repeated = [caption for caption in captions for _ in range(count)]
                durations = [self.words.duration(duration)] * len(repeated)
                filled = self.sample(self.interpolator, sampler, durations, repeated, groups.flatten(0, 1), uniform)
                return filled.unflatten(0, (batch, count))

            clips = doubled(clips, self.trained_on()[0], fill)
        return clips

    def check_request(self, request: VideoRequest) -> None:
        super().check_request(request)
        if self.interpolator is None and (request.rounds or is_clip(request)):
            raise UserError(
                "this run has no interpolator to raise a frame rate with; use run=<a run of tokens_interpolation>"
            )
        if is_clip(request):
            assert request.source is not None
            if request.rounds == 0:
                raise UserError("rounds=0 would leave the input's rate as it is; give 1 or more")
            with about("input"):
                needed = self.trained_on()[0] + 1
                count = sum(1 for _ in self._source(request, needed))
            if count < needed:
                raise UserError(f"input: {request.source} has {count} frames; give a clip of {needed} or more")
        for span in self.spans_of(request):
            if not math.isclose(span, self.nearest_duration(span), rel_tol=0.02):
                nearest = self.nearest_duration(span)
                log.warning("The interpolator was not trained on groups of %.3g s; it is told %g.", span, nearest)

    def _source(self, request: VideoRequest, count: int | None) -> Iterator[Any]:
        assert request.source is not None
        return itertools.islice(frames_at(request.source, frame_rate(request.source)), count)

    def given_frames(self, request: VideoRequest, count: int | None) -> Iterator[Tensor]:
        """The input's first frames at the size of training, each `[1, 3, 1, H, W]`."""
        with about("input"):
            for pixels in self._source(request, count):
                yield fitted(pixels, *self.clip_format[:2])[None, :, None]

    def codes_of(self, frames: Iterator[Tensor]) -> Tensor:
        return torch.cat([self.codec.encode(frame)[:, 0].flatten(2) for frame in frames], 1).long()

    def interpolate_input(self, request: VideoRequest) -> Iterator[Tensor]:
        """Yield the input's frames with interpolated ones between them. Only the clip's codes are kept in memory."""
        self.codec.device, spans = self.device, self.spans_of(request)
        step, gaps = 2 ** len(spans), self.trained_on()[0]
        count = request.frames and max(math.ceil((request.frames - 1) / step), gaps) + 1
        sampler = request.sampler(self.interpolation, guided=True)
        draws = Draws((request.seed, "generate"), [0], self.device)
        codes = self.codes_of(self.given_frames(request, count))
        codes = self.interpolated(codes, [self.prompt_ids(request)], spans, sampler, draws)
        given = self.given_frames(request, count)
        for index in range(codes.shape[1])[: request.frames]:
            yield to_frames(self.pixels(codes[:, index : index + 1]) if index % step else next(given))[0, 0]
