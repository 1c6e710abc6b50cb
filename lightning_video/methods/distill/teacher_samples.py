"""The teacher's samples, which take the place of clips where the data is prompts alone."""

import itertools
import logging
from typing import Any

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, History, LatentBatch, Picture, Text, slice_batch
from lightning_video.core.draws import Draws, seed_of
from lightning_video.datasets.clips import ClipData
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

    def _store(self, key: tuple[Any, ...], latents: Tensor) -> None:
        self.data.cache.remember(KIND, key, latents)
        if not self._has_warned and self.data.cache.recall(KIND, key) is None:
            self._has_warned = True
            log.warning("data.cache cannot be written, so the teacher's samples are made again at every use.")

    def chunk(self, batch: LatentBatch, draws: Draws) -> Chunk:
        """Return a chunk of the teacher's sample for each prompt, with the history or picture that it continues."""
        regime, (like, lead) = self.regime, batch.chunks[0]
        rows = [slice_batch(batch, slice(row, row + 1)) for row in range(len(like))]
        names, settings = list(map(self._name, rows, draws.samples)), self._settings(like)
        stored = {name: self.data.cache.recall(KIND, (*settings, *name)) for name in names}
        found = {name: entry[0] for name, entry in stored.items() if entry is not None}
        missing = {name: row for name, row in zip(names, rows, strict=True) if name not in found}
        while regime.on_any_rank(torch.tensor([bool(missing)], device=like.device))[0]:
            if missing:
                name, row = missing.popitem()
                found[name] = self._sample(row, name)
                self._store((*settings, *name), found[name])
            elif regime.networks.hooks.shards:  # the other ranks need this one's part of the weights
                self._sample(rows[0], names[0])
        if not regime.history:
            return Chunk(torch.cat([found[name] for name in names]).to(like), lead)
        numbers = draws.on_host().integers(self.chunks).tolist()
        cuts = [regime.window.cut(found[name].to(like), number) for name, number in zip(names, numbers, strict=True)]
        latents, histories = zip(*cuts, strict=True)
        return Chunk(torch.cat(latents), History(*map(torch.cat, zip(*histories, strict=True))))
