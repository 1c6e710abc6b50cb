"""Using the understanding encoder: comparing clips with texts, captioning them, and rewarding a generator."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.stored import open_weights, read_config, record_of
from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.option import Location, Positive, option
from lightning_video.methods.perceiver.batches import ANSWER, VOCABULARY
from lightning_video.methods.perceiver.beam import BeamSearch
from lightning_video.methods.perceiver.encoder import Encoded
from lightning_video.methods.perceiver.options import PART
from lightning_video.methods.perceiver.packing import Memory, Tokens
from lightning_video.methods.perceiver.views import as_image, spaced_frames, squares
from lightning_video.methods.perceiver.vocabulary import Vocabulary, normalised, padded, with_own_tokenizer

QUESTION = "{0}" + ANSWER  # the template of VQA
MOST_AT_ONCE = 4096  # members of a target set in one call without gradient
MOST_VIEWS = 64  # of clips, likewise

log = logging.getLogger(__name__)


class Reader:
    """Turns texts and clips into the encoder's inputs. `call` is the encoder, and takes keywords."""

    def __init__(
        self, call: Callable[..., Encoded], config: Mapping[str, Any], device: Callable[[], torch.device]
    ) -> None:
        self.call, self.config, self.device, self.vocabulary = call, config, device, Vocabulary(config)

    def text(self, route: str, rows: Sequence[Sequence[int]], **more: Any) -> Tokens:
        ids, real = padded(rows, self.device())
        return Tokens(route, ids=ids, real=real, **more)

    def targets(self, route: str, texts: Sequence[str], **more: Any) -> Tokens:
        return self.text(route, [self.vocabulary.encode(text) for text in texts], target=True, **more)

    def words(self, span: range, **more: Any) -> Tokens:
        """Part of the vocabulary as a target set. Ids beyond it are padding."""
        ids = torch.arange(span.start, span.stop, device=self.device()).clamp(max=self.vocabulary.size - 1)
        ids = torch.stack([ids, torch.full_like(ids, self.vocabulary.eot)], 1)
        return Tokens(VOCABULARY, ids=ids, target=True, first=span.start, **more)

    def asking(self, route: str, rows: Sequence[Sequence[int]], **more: Any) -> Tokens:
        """Filled templates, which are read at their SPE."""
        ids, real = padded(rows, self.device())
        return Tokens(route, ids=ids, real=real, read=real & (ids == self.vocabulary.spe), **more)

    def captioned(
        self, route: str, pixels: Tensor, rows: Sequence[Sequence[int]], **more: Any
    ) -> tuple[Tokens, Tensor]:
        """The words and then a query for each, and the queries' labels."""
        words, real = padded(rows, self.device())
        ids, length = torch.cat([words, torch.full_like(words, self.vocabulary.spe)], 1), words.shape[1]
        more |= {"queries": length, "positions": torch.arange(length, device=ids.device).repeat(2)}
        return Tokens(route, pixels, ids, real.repeat(1, 2), F.pad(real, (length, 0)), **more), words[real]

    def features(self, tokens: Tokens) -> Tensor:
        return self.call(batches=[tokens]).features[0].float()

    def encoded_set(self, part: Callable[[range], Tokens], count: int) -> Tensor:
        spans = (range(first, min(first + MOST_AT_ONCE, count)) for first in range(0, count, MOST_AT_ONCE))
        return torch.cat([self.features(part(span)) for span in spans])

    def decoded(
        self,
        prefix: Tokens,
        words: Tensor,
        temperature: str,
        search: BeamSearch,
        going: Callable[[Tensor], bool] = bool,
    ) -> tuple[Tensor, Tensor]:
        """Captions of `prefix.pixels` and their log-probabilities, given the features of the vocabulary."""
        memory, device = Memory(), self.device()

        def following(tokens: Tokens, ids: Tensor, positions: list[int]) -> Tensor:
            ids = F.pad(ids, (0, 1), value=self.vocabulary.spe)
            read = F.pad(torch.zeros_like(ids[:, 1:], dtype=torch.bool), (0, 1), value=True)
            tokens = tokens._replace(ids=ids, read=read, positions=torch.tensor(positions, device=device))
            encoded = self.call(batches=[tokens._replace(queries=1, memory=memory)])
            return encoded.logits(encoded.features[0], words, temperature).log_softmax(-1)

        def step(position: int, parents: Tensor, last: Tensor) -> Tensor:
            memory.select(parents)
            return following(Tokens(prefix.route), last[:, None], [position - 1, position])

        first = following(prefix, torch.zeros(prefix.size, 0, dtype=torch.long, device=device), [0])
        return search(first, step, self.vocabulary.eot, going)

    def views(self, videos: Tensor) -> Tensor:
        """Clips of any size and length as `[B, windows, C, T, size, size]`."""
        if videos.ndim != 5 or videos.shape[1] != 3 or not videos.is_floating_point() or not videos.numel():
            raise UserError(f"videos are {videos.dtype} {list(videos.shape)}; give floats [B, 3, T, H, W] in [-1, 1]")
        windows = spaced_frames(videos.shape[2], self.config["frames"], self.config["window"])
        return torch.stack([self.fitted(videos[:, :, frames]) for frames in windows], 1)

    def fitted(self, frames: Tensor) -> Tensor:
        return squares(frames.to(self.device()).float(), self.config["size"])[0]

    def routed(self, kind: str, views: Tensor) -> tuple[str, Tensor]:
        """The route and pixels of views `[..., C, T, H, W]`. A still is seen as this kind of task was trained on it."""
        if views.shape[-3] > 1:
            return f"video_{kind}", views
        if kind in self.config["picture_kinds"]:
            return f"image_{kind}", as_image(views)
        return f"video_{kind}", views.repeat_interleave(self.config["frames"], -3)

    def places(self, names: Sequence[str]) -> list[int]:
        """Where each name stands among the targets. Label and fc prompts know their classes by place."""
        classes, tuned = (self.config["prompts"] or {}).get("classes"), self.config["class_names"]
        if isinstance(names, str) or not names or classes not in (None, len(names)):
            raise UserError(f"names must be a list of {'texts' if classes is None else f'the {classes} tuned classes'}")
        if not tuned:
            if classes is not None:
                log.warning("This run has not kept the names of its classes, so names must be in the tuned order.")
            return list(range(len(names)))
        free, found = {n: set(map(normalised, synonyms)) for n, synonyms in enumerate(tuned)}, []
        for name in names:
            wanted = normalised(name)
            if (place := next((n for n, synonyms in free.items() if wanted in synonyms), None)) is None:
                left = suggestion(name, [tuned[n][0] for n in free])
                raise UserError(f"names must have each tuned class once, unlike '{name}'; {left}")
            found.append(place)
            del free[place]
        return found

    @torch.no_grad()
    def similarity(self, videos: Tensor, captions: Sequence[str]) -> Tensor:
        """The retrieval cosine of each clip with its caption, averaged over the clip's windows."""
        route, views = self.routed("retrieval", self.views(videos))
        if isinstance(captions, str) or len(captions) != len(videos):
            raise UserError(f"there are {len(videos)} videos, so give a list of {len(videos)} captions")
        seen = torch.cat([self.features(Tokens(route, part)) for part in views.flatten(0, 1).split(MOST_VIEWS)])
        said = self.features(self.targets(route, captions))
        return F.cosine_similarity(seen.unflatten(0, views.shape[:2]), said[:, None], dim=-1).mean(1).to(videos.device)


def stored_reader(weights: str, device: torch.device) -> Reader:
    """The frozen encoder of a run or an export."""
    stored = open_weights(weights, PART)
    model: Any = (stock := Stock(stored.config, PART)).filled(stored.tensors).to(device)
    model.keep_merged_experts()
    return Reader(model, with_own_tokenizer(stock.config(), weights), lambda: model.device)


@option
class PerceiverReward:
    """Scores `text_alignment`: the standardised cosine of a video with its prompt, by a trained understanding run."""

    weights: Location = "starter:perceiver"  # a run directory, its export, or a starter
    typical: float | None = None  # the cosine that scores 0; by default the mean of the run's own held-out pairs
    spread: Positive | None = None  # the cosine's unit; by default its deviation over all held-out clips and captions

    def check(self) -> None:
        read_config(self.weights, PART)
        _ = self._standard

    @cached_property
    def _standard(self) -> list[float]:
        scores, found = (record_of(self.weights) or {"scores": {"values": {}}})["scores"]["values"], []
        for name, given in (("typical", self.typical), ("spread", self.spread)):
            keys = [key for end in ("_ema", "") for key in scores if key.endswith(f"_cosine_{name}{end}")]
            if given is None and not keys:
                raise UserError(f"{self.weights} has validated no video retrieval; set typical and spread")
            found.append(scores[keys[0]] if given is None else given)
        if not found[1] > 0:
            raise UserError(
                f"{self.weights} has a cosine_spread of {found[1]}, from too few held-out clips; set spread"
            )
        return found

    @cached_property
    def _reader(self) -> Reader:
        return stored_reader(self.weights, torch.device("cpu"))

    def __call__(self, videos: Tensor, prompts: Sequence[str]) -> Mapping[str, Tensor]:
        model: Any = self._reader.call
        model.to(videos.device)
        typical, spread = self._standard
        cosines = self._reader.similarity(videos.transpose(1, 2) / 127.5 - 1, prompts)
        return {"text_alignment": (cosines - typical) / spread}
