"""Inference with the Perceiver encoder: comparing clips with texts, captioning them, and rewarding a generator."""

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
from lightning_video.methods.perceiver.packing import KVCache, Tokens
from lightning_video.methods.perceiver.views import imagenet_normalise, spaced_frames, squares
from lightning_video.methods.perceiver.vocabulary import Vocabulary, normalised, padded, with_own_tokenizer

QUESTION = "{0}" + ANSWER  # the template of VQA
MAX_TARGETS = 4096  # targets that are encoded in one call without gradient
MAX_VIEWS = 64  # views of clips that are encoded in one call

log = logging.getLogger(__name__)


class Reader:
    """Prepares texts and clips for the encoder and runs it. `call` is the encoder, and takes keyword arguments."""

    def __init__(
        self, call: Callable[..., Encoded], config: Mapping[str, Any], device: Callable[[], torch.device]
    ) -> None:
        self.call, self.config, self.device, self.vocabulary = call, config, device, Vocabulary(config)

    def text(self, route: str, rows: Sequence[Sequence[int]], **more: Any) -> Tokens:
        ids, valid = padded(rows, self.device())
        return Tokens(route, ids=ids, valid=valid, **more)

    def targets(self, route: str, texts: Sequence[str], **more: Any) -> Tokens:
        return self.text(route, [self.vocabulary.encode(text) for text in texts], target=True, **more)

    def words(self, span: range, **more: Any) -> Tokens:
        """A slice of the vocabulary as a target set. Ids beyond its end are padding."""
        ids = torch.arange(span.start, span.stop, device=self.device()).clamp(max=self.vocabulary.size - 1)
        ids = torch.stack([ids, torch.full_like(ids, self.vocabulary.eot)], 1)
        return Tokens(VOCABULARY, ids=ids, target=True, first=span.start, **more)

    def templates(self, route: str, rows: Sequence[Sequence[int]], **more: Any) -> Tokens:
        """Inputs for filled templates, whose features are read at the SPE token."""
        ids, valid = padded(rows, self.device())
        return Tokens(route, ids=ids, valid=valid, read=valid & (ids == self.vocabulary.spe), **more)

    def captioned(
        self, route: str, pixels: Tensor, rows: Sequence[Sequence[int]], **more: Any
    ) -> tuple[Tokens, Tensor]:
        """Teacher-forced caption inputs (the words, then one SPE query for each), and the queries' labels."""
        words, valid = padded(rows, self.device())
        ids, length = torch.cat([words, torch.full_like(words, self.vocabulary.spe)], 1), words.shape[1]
        more |= {"queries": length, "positions": torch.arange(length, device=ids.device).repeat(2)}
        return Tokens(route, pixels, ids, valid.repeat(1, 2), F.pad(valid, (length, 0)), **more), words[valid]

    def features(self, tokens: Tokens) -> Tensor:
        return self.call(batches=[tokens]).features[0].float()

    def encoded_set(self, part: Callable[[range], Tokens], count: int) -> Tensor:
        spans = (range(first, min(first + MAX_TARGETS, count)) for first in range(0, count, MAX_TARGETS))
        return torch.cat([self.features(part(span)) for span in spans])

    def decoded(
        self,
        prefix: Tokens,
        words: Tensor,
        temperature: str,
        search: BeamSearch,
        keep_going: Callable[[Tensor], bool] = bool,
    ) -> tuple[Tensor, Tensor]:
        """Decode captions of `prefix.pixels` with their log-probabilities. `words` are the vocabulary's features."""
        memory, device = KVCache(), self.device()

        def next_log_probs(tokens: Tokens, ids: Tensor, positions: list[int]) -> Tensor:
            ids = F.pad(ids, (0, 1), value=self.vocabulary.spe)
            read = F.pad(torch.zeros_like(ids[:, 1:], dtype=torch.bool), (0, 1), value=True)
            tokens = tokens._replace(ids=ids, read=read, positions=torch.tensor(positions, device=device))
            encoded = self.call(batches=[tokens._replace(queries=1, memory=memory)])
            return encoded.logits(encoded.features[0], words, temperature).log_softmax(-1)

        def step(position: int, parents: Tensor, last: Tensor) -> Tensor:
            memory.select(parents)
            return next_log_probs(Tokens(prefix.route), last[:, None], [position - 1, position])

        first = next_log_probs(prefix, torch.zeros(prefix.size, 0, dtype=torch.long, device=device), [0])
        return search(first, step, self.vocabulary.eot, keep_going)

    def views(self, videos: Tensor) -> Tensor:
        """Cut and resize clips of any size and length to `[B, windows, C, T, size, size]`."""
        if videos.ndim != 5 or videos.shape[1] != 3 or not videos.is_floating_point() or not videos.numel():
            raise UserError(f"videos are {videos.dtype} {list(videos.shape)}; give floats [B, 3, T, H, W] in [-1, 1]")
        windows = spaced_frames(videos.shape[2], self.config["frames"], self.config["window"])
        return torch.stack([self.fitted(videos[:, :, frames]) for frames in windows], 1)

    def fitted(self, frames: Tensor) -> Tensor:
        return squares(frames.to(self.device()).float(), self.config["size"])[0]

    def routed(self, kind: str, views: Tensor) -> tuple[str, Tensor]:
        """Return the route and pixels of views `[..., C, T, H, W]`. A still is fed as it was in training."""
        if views.shape[-3] > 1:
            return f"video_{kind}", views
        if kind in self.config["picture_kinds"]:
            return f"image_{kind}", imagenet_normalise(views)
        return f"video_{kind}", views.repeat_interleave(self.config["frames"], -3)

    def class_indices(self, names: Sequence[str]) -> list[int]:
        """The target index of each name. Label and fc prompts identify their classes by index."""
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
            if (index := next((n for n, synonyms in free.items() if wanted in synonyms), None)) is None:
                left = suggestion(name, [tuned[n][0] for n in free])
                raise UserError(f"names must have each tuned class once, unlike '{name}'; {left}")
            found.append(index)
            del free[index]
        return found

    @torch.no_grad()
    def similarity(self, videos: Tensor, captions: Sequence[str]) -> Tensor:
        """The retrieval cosine of each clip with its caption, averaged over the clip's windows."""
        route, views = self.routed("retrieval", self.views(videos))
        if isinstance(captions, str) or len(captions) != len(videos):
            raise UserError(f"there are {len(videos)} videos, so give a list of {len(videos)} captions")
        visual = torch.cat([self.features(Tokens(route, part)) for part in views.flatten(0, 1).split(MAX_VIEWS)])
        text = self.features(self.targets(route, captions))
        cosines = F.cosine_similarity(visual.unflatten(0, views.shape[:2]), text[:, None], dim=-1)
        return cosines.mean(1).to(videos.device)


def stored_reader(weights: str, device: torch.device) -> Reader:
    """Load the frozen encoder of a run or an export."""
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
        _ = self._mean_and_spread

    @cached_property
    def _mean_and_spread(self) -> list[float]:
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
        typical, spread = self._mean_and_spread
        cosines = self._reader.similarity(videos.transpose(1, 2) / 127.5 - 1, prompts)
        return {"text_alignment": (cosines - typical) / spread}
