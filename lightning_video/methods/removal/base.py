"""The base class of the video and image removal regimes, and how their results are written."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_video.media.video_in import Video
from lightning_video.methods.base import Regime
from lightning_video.methods.removal.metrics import BASELINES, score_distances, score_fills, simple_fills
from lightning_video.methods.removal.paste import Paste
from lightning_video.methods.removal.request import RemovalRequest
from lightning_video.methods.result import Result
from lightning_video.scoring.backbones import VideoFeatures

log = logging.getLogger(__name__)


class RemovalResult(Result):
    regime: "RemovingRegime"

    def output_suffix(self, request: RemovalRequest) -> str:
        return ".png" if request.edit.is_picture else ".mp4"

    def check_output(self, request: RemovalRequest, output: Path) -> None:
        request.edit.check_output(output)

    def write(self, request: RemovalRequest, output: Path) -> None:
        request.edit.write(output, self.frames(request))

    def generate(self, request: RemovalRequest) -> Video:
        """Remove what `mask` marks from `input`, keeping the source's size and timestamps."""
        return Video(torch.stack(list(self.frames(request))), torch.tensor(request.edit.times, dtype=torch.float64))


class RemovingRegime(Regime):
    """Base class of removal. Subclasses set `paste`, and `stream` yields a frame for each in `request.edit`."""

    result_kind = RemovalResult
    request_kind = RemovalRequest
    baselines = (*BASELINES, "teacher")
    paste: Paste
    features: VideoFeatures | None = None  # with it, validation also measures distances to the targets

    def check_request(self, request: RemovalRequest) -> None:
        _ = request.edit

    @staticmethod
    def usable_guidance(guidance: float, knows_foreground: bool) -> float:
        if guidance != 1 and not knows_foreground:
            log.warning(
                "guidance=%g steers away from the foreground tokens, which these weights never trained; 1 is used.",
                guidance,
            )
            return 1.0
        return guidance

    def score(
        self, fills: Mapping[str, Tensor], source: Tensor, target: Tensor, mask: Tensor, seams: Sequence[int] = ()
    ) -> None:
        """Score pasted results beside the baselines, and show source | mask | result.

        Frames are uint8 `[B, T, H, W, 3]` and masks bool `[B, T, H, W]`. `fills` are by subject: "" for the network's,
        and "ceiling" for the codec's copy of the target.
        """
        valid = self.scores.valid
        kept = simple_fills(source[valid], mask[valid]) | {subject: fill[valid] for subject, fill in fills.items()}
        region = self.paste.region(mask[valid])
        score_fills(self.scores.metric, kept, source[valid], target[valid], mask[valid], region, seams)
        if self.features is not None and valid.any():
            score_distances(self.scores.metric, self.features, kept, target[valid])
        white = mask[..., None].expand_as(source) * 255
        shown = {subject: fill for subject, fill in fills.items() if subject not in BASELINES}
        for subject, frames in itertools.chain({"source": source, "mask": white}.items(), shown.items()):
            self.scores.show(frames.movedim(-1, 1) / 127.5 - 1, subject=subject)
