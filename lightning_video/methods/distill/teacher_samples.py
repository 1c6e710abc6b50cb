"""The teacher's samples, which take the place of clips where the data is prompts alone."""

import itertools
import logging
import math
from typing import Any

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, History, LatentBatch, Picture, Text, slice_batch
from lightning_video.core.draws import Draws, seed_of
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.ranks import Replicas
from lightning_video.diffusion.samplers import FlowSampler
from lightning_video.methods.latent import LatentRegime

KIND = "teacher_samples"  # their folder in the cache
_PICTURE_VALUES = 4096  # a picture is known by this many of its latents

log = logging.getLogger(__name__)


class TeacherSamples:
    """Each sample is made when a step first needs it, by the rank that needs it, and is read from the cache after.

    A pass over the prompts asks for each one's next variant, so no two ranks make the same sample. Samples are made
    one at a time, from noise of their own, so they depend on neither the batch, the seed nor the number of ranks.
    """

    def __init__(self, regime: LatentRegime, sampler: FlowSampler, variants: int, data: ClipData) -> None:
        self.regime, self.sampler, self.variants, self.data = regime, sampler, variants, data
        self.chunks = regime.window.reach + 1 if regime.history else 1  # the last has a full history
        self._has_warned = False

    def announce(self) -> None:
        """Say what the samples will cost, since making one takes as long as many steps."""
        regime, count = self.regime, len(self.data.splits.training) * self.variants
        if (steps := regime.trainer.max_steps) >= 0:
            count = min(count, steps * self.data.step_size * Replicas.of(regime.trainer).size)
        log.info(
            "The teacher makes up to %d samples, of %d calls each, as steps first need them. They take %.1f GB in %s.",
            *(count, self.chunks * self.sampler.calls),
            *(count * self.chunks * math.prod(regime.shape) * 4 / 1e9, self.data.cache.root),
        )

    def _settings(self, like: Tensor) -> tuple[Any, ...]:
        """Return all that a sample depends on, besides its own prompt, picture and variant."""
        regime, text, teacher = self.regime, self.regime.text, self.regime.roles["teacher"]
        frozen, window = regime.fingerprints(), regime.window if regime.history else None
        fps = regime.denoiser("teacher").fps
        model = frozen["teacher"], regime.networks.configs["teacher"], teacher.frozen_dtype, regime.trainer.precision
        words = frozen["text"], text.length, text.negative, text.prefix
        return *model, *words, self.sampler, window, fps, tuple(like.shape[1:])

    def _name(self, one: LatentBatch, sample_index: int) -> tuple[str, int, int]:
        lead, picture = one.chunks[0].history, 0
        if isinstance(lead, Picture):
            values = lead.latents.flatten()
            picture = seed_of(str(values[:: len(values) // _PICTURE_VALUES | 1].tolist()))
        return one.captions[0], picture, sample_index // max(len(self.data.splits.training), 1) % self.variants

    @torch.no_grad()
    def _sample(self, one: LatentBatch, name: tuple[str, int, int]) -> Tensor:
        regime, (like, lead) = self.regime, one.chunks[0]
        lead = lead if isinstance(lead, Picture) else regime.window.empty(like)
        draws = Draws((KIND,), [seed_of(*name)], like.device)
        # A batch's count of used rows is that of its longest text, and would change the rounding.
        text, negative = (Text.padded(x.rows.cpu(), x.rows.shape[1]).on(like.device) for x in (one.text, one.negative))
        chunks = regime.chunks("teacher", self.sampler, lead, text, negative, draws)
        return torch.cat(list(itertools.islice(chunks, self.chunks)), 2).cpu()

    def _cached_or_sampled(self, one: LatentBatch, sample_index: int) -> Tensor:
        regime, cache, like = self.regime, self.data.cache, one.chunks[0].latents
        name, hooks = self._name(one, sample_index), regime.networks.hooks
        stored = cache.recall(KIND, key := (*self._settings(like), *name))
        (any_lacks,) = regime.on_any_rank(torch.tensor([stored is None], device=like.device))
        if stored is not None:
            if any_lacks and (hooks.shards or hooks.sequence > 1):  # the others need this rank's weights or tokens
                self._sample(one, name)
            return stored[0].to(like)
        cache.remember(KIND, key, latents := self._sample(one, name))
        if not self._has_warned and cache.recall(KIND, key) is None:
            self._has_warned = True
            log.warning("data.cache cannot be written, so the teacher's samples are made again at every use.")
        return latents.to(like)

    def chunk(self, batch: LatentBatch, draws: Draws) -> Chunk:
        """Return a chunk of the teacher's sample for each prompt, with the history or picture that it continues."""
        rows = (slice_batch(batch, slice(row, row + 1)) for row in range(len(draws.samples)))
        samples = list(map(self._cached_or_sampled, rows, draws.samples))
        if not self.regime.history:
            return Chunk(torch.cat(samples), batch.chunks[0].history)
        cuts = map(self.regime.window.cut, samples, draws.on_host().integers(self.chunks).tolist())
        latents, histories = zip(*cuts, strict=True)
        return Chunk(torch.cat(latents), History(*map(torch.cat, zip(*histories, strict=True))))
