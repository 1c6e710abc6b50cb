"""The prompts that a run samples while it trains."""

import dataclasses
import hashlib
import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field

from lightning_video.core.batches import Picture
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, option
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.prompt_lines import parse_line, read_requests
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Regime
from lightning_video.methods.latent import SCORED_CHUNKS, LatentRegime
from lightning_video.methods.prompt_request import PromptRequest, Sampling

CAPTIONS = 3  # how many are sampled where no prompts are given

_File = Annotated[Location, AfterValidator(lambda path: os.fspath(absolute(path)))]


@option
class SamplePrompt(Sampling):
    """One of a run's sample prompts. What it leaves out is taken from `Samples`."""

    prompt: str  # the text, which `text.prefix` is put before
    input: _File | None = None  # a picture to start from
    last: _File | None = None  # a picture to end on
    frames: Count | None = None  # the video's length; 1 gives a picture
    seed: Whole | None = None  # the seed of the noise


@option
class Samples(Sampling):
    """Prompts that are sampled before training, as it goes and at its end, always on the same noise."""

    # A list, or a file. A line may end in flags such as `--w 832 --h 480 --d 7`. By default, three of the captions.
    prompts: _File | Annotated[tuple[str | SamplePrompt, ...], Field(min_length=1)] | None = None
    every: Count | None = None  # steps; without it, only the start and the end are sampled
    frames: Count | None = None  # the length; by default the model's, two chunks with history, or 1 for a set of stills
    seed: Whole = 0  # the seed of the noise


class Sample(NamedTuple):
    request: PromptRequest
    picture: Picture | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that were given, apart from the prompt."""
        given = dataclasses.asdict(self.request).items()
        return {name: value for name, value in given if value not in (None, ()) and name != "prompt"}

    @property
    def name(self) -> str:
        """A folder name that changes with any setting, so that the videos in one folder can be compared."""
        digest = hashlib.sha256(repr((self.request.prompt, self.settings)).encode(errors="replace")).hexdigest()
        return "_".join([*re.findall(r"[a-z0-9]+", str(self.request.prompt).lower()[:40]), digest[:6]])


def _given(option: Sampling) -> dict[str, Any]:
    values = {field.name: getattr(option, field.name) for field in dataclasses.fields(option)}
    return {
        name: value for name, value in values.items() if value not in (None, ()) and name not in ("prompts", "every")
    }


def _settings(samples: Samples, regime: LatentRegime, own: dict[str, Any]) -> dict[str, Any]:
    length = SCORED_CHUNKS * regime.codec.pixel_frames(regime.window.chunk) if regime.history else None
    return {"frames": 1 if regime.only_stills and "input" not in own else length, **_given(samples), **own}


def _own_prompts(samples: Samples) -> dict[str, dict[str, Any]]:
    with about("samples.prompts"):
        if isinstance(samples.prompts, str):
            if not Path(samples.prompts).exists():
                raise UserError(f"{samples.prompts} does not exist; give a file, or a list such as ['a cat','a dog']")
            return read_requests(Path(samples.prompts))
        return {
            f"prompt {number}": parse_line(each, Path.cwd()) if isinstance(each, str) else _given(each)
            for number, each in enumerate(samples.prompts or (), 1)
        }


def requests_of(samples: Samples | None, regime: Regime) -> list[PromptRequest]:
    """Check the settings, and return a request for each given prompt, or without any one for an empty caption."""
    if samples is None:
        return []
    if not isinstance(regime, LatentRegime) or not issubclass(regime.request_kind, PromptRequest):
        raise UserError(f"samples: {type(regime).__name__} does not sample video from prompts; remove it")
    with about("samples"):
        regime.result.check_sampling(usual := PromptRequest.of(_settings(samples, regime, {"prompt": ""}), "samples"))
    requests: list[Any] = []
    for place, own in _own_prompts(samples).items():
        with about(f"samples.prompts: {place}"):
            requests.append(regime.request(**_settings(samples, regime, own)))
    return requests or [usual]


def _of_captions(request: PromptRequest, regime: LatentRegime, data: ClipData) -> list[Sample]:
    """Spread a few samples over the training captions. A model that needs a picture gets that of the clip."""
    clips = list({item.clip.caption: item.clip for item in data.splits.training}.values())
    found, pictures = [], regime.pictures
    for clip in (clips[index] for index in sorted({n * len(clips) // CAPTIONS for n in range(CAPTIONS)})):
        picture = None
        if pictures and pictures.required:
            ends = pictures.ends(next(clip.chunks(data.needs.frames))[None])
            shown = [to_frames(each[0, :, None])[0].numpy() for each in ends if each is not None]
            height, width = request.size or shown[0].shape[:2]
            picture = regime.result.encoded(shown, height, width, request.frames)
        found.append(Sample(dataclasses.replace(request, prompt=clip.caption), picture))
    return found


def prepared(samples: Samples, regime: LatentRegime, data: ClipData) -> list[Sample]:
    """Encode the samples' texts, through the data's cache, and their pictures, before the encoders are unloaded."""
    requests, result = requests_of(samples, regime), regime.result
    if samples.prompts is None:
        found = _of_captions(requests[0], regime, data)
    else:
        found = [Sample(each, result.picture(each.source, each.end, each.frames, each)) for each in requests]
    texts = {text for each in found for text in result.texts(each.request.prompts(), each.request)}
    entries = {text: data.cache.caption(text, regime.text) for text in sorted(texts)}
    for text, entry in entries.items():
        result.warn_if_cut(text, entry.length)
    result.rows = {text: entry.read() for text, entry in entries.items()}
    return list({each.name: each for each in found}.values())
