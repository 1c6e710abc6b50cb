"""Error recycling: a model is trained on inputs that carry its own earlier errors."""

from collections.abc import Sequence
from random import Random
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import History
from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, Probability, option
from lightning_video.diffusion.flow import LEVELS, per_sample, shifted
from lightning_video.diffusion.history import HistoryWindow

Banks = dict[str, list[list[Tensor]]]  # by kind and latent shape: the errors in each bin


class Errors(NamedTuple):
    """A batch's prediction errors, to be stored in the banks. Each field has a row for each sample."""

    noise: Tensor
    latent: Tensor
    bin: Tensor
    clean: Tensor  # whether nothing was injected
    sample_index: Tensor


class Injected(NamedTuple):
    latents: Tensor
    noise: Tensor
    history: History | None
    clean: Tensor


def errors_of(prediction: Tensor, target: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Return the errors in the noise and in the clean latents that a predicted velocity implies."""
    error, sigma = (prediction - target).detach(), per_sample(sigma).to(prediction)
    return (1 - sigma) * error, -sigma * error


def _key(kind: str, shape: Sequence[int]) -> str:
    return f"{kind} {'x'.join(map(str, shape))}"


@option
class Recycling:
    """Adds the model's own earlier errors to its inputs, so that it learns to correct them."""

    bins: Count = 50  # bins that the noise levels are divided into
    size: Count = 500  # errors in a bin
    replace: Literal["random", "fifo", "nearest"] = "nearest"  # which error leaves a full bin
    clean: Probability = 0.2  # share of samples that get no error
    store_clean: Probability = 0.1  # share of those whose own errors are stored; all others' are
    noise: Probability = 0.01  # the chance of adding an error to the noise
    latent: Probability = 0.9  # the chance of adding an error to the latents
    history: Probability = 0.9  # the chance of adding errors to the history, and then to each part of it
    frames: Count = 6  # consecutive frames that are hit in each chunk of history
    modulation: Probability = 0.0  # each error is scaled by 1 plus or minus up to this

    def bin_of(self, sigma: Tensor, factor: float) -> Tensor:
        centres = shifted(1 - torch.arange(self.bins).to(sigma) / self.bins, factor)
        return (centres - sigma.clamp(max=1 - 1 / LEVELS)[:, None]).abs().argmin(1)

    def insert(self, entries: list[Tensor], error: Tensor, stream: Random) -> None:
        if len(entries) < self.size or self.replace == "fifo":
            entries[:] = [*entries, error][-self.size :]
        elif self.replace == "random":
            entries[stream.randrange(self.size)] = error
        else:
            entries[int(torch.stack([torch.dist(entry, error) for entry in entries]).argmin())] = error

    def store(self, banks: Banks, errors: Errors, stream: Random) -> None:
        """Add errors to the banks in global batch order, so that the split over ranks does not matter."""
        for index in errors.sample_index.argsort().tolist():
            if errors.latent[index].isfinite().all() and (
                stream.random() < self.store_clean or not errors.clean[index]
            ):
                for kind, error in (("noise", errors.noise[index]), ("latent", errors.latent[index])):
                    bank = banks.setdefault(_key(kind, error.shape), [[] for _ in range(self.bins)])
                    self.insert(bank[int(errors.bin[index])], error.to("cpu", copy=True), stream)

    def _drawn(self, entries: Sequence[Tensor], chance: float, stream: Random) -> Tensor | None:
        if not entries or stream.random() >= chance:
            return None
        return stream.choice(entries) * stream.uniform(1 - self.modulation, 1 + self.modulation)

    def _history_error(self, banks: Banks, frames: Tensor, window: HistoryWindow, stream: Random) -> Tensor:
        """Draw stored errors to add to one sample's history frames `[C, 1 + H, h, w]`."""
        added, odd = torch.zeros_like(frames, device="cpu"), window.length % window.chunk
        bank = banks.get(_key("latent", (len(frames), window.chunk, *frames.shape[2:])), [])
        entries, hit = [entry for each in bank for entry in each], min(self.frames, window.chunk)
        parts = [(0, 0, 1)]  # the first frame in history, the first in the error, and their number
        if odd:
            count = stream.randint(1, odd)
            parts.append((1 + odd - count, window.chunk - count, count))
        for run in range(1 + odd, 1 + window.length, window.chunk):
            offset = stream.randint(0, window.chunk - hit)
            parts.append((run + offset, offset, hit))
        for first, source, count in parts:
            if (error := self._drawn(entries, self.history, stream)) is not None:
                added[:, first : first + count] = error[:, source : source + count]
        return added

    def inject(
        self,
        banks: Banks,
        latents: Tensor,
        noise: Tensor,
        history: History | None,
        bins: Tensor,
        window: HistoryWindow,
        draws: Draws,
    ) -> Injected:
        clean, changed = draws.chance(self.clean), {"latent": latents.clone(), "noise": noise.clone()}
        frames = None if history is None else history.frames.clone()
        for index, stream in enumerate(map(Random, draws.uniform().tolist())):
            if clean[index]:
                continue
            for kind, chance in (("noise", self.noise), ("latent", self.latent)):
                bank = banks.get(_key(kind, latents.shape[1:]))
                if bank and (error := self._drawn(bank[int(bins[index])], chance, stream)) is not None:
                    changed[kind][index] += error.to(latents)
            if history is not None and frames is not None and stream.random() < self.history:
                added = self._history_error(banks, frames[index], window, stream).to(frames)
                frames[index] += added * history.present[index, :, None, None]
        if history is not None and frames is not None:
            history = history._replace(frames=frames)
        return Injected(changed["latent"], changed["noise"], history, clean)
