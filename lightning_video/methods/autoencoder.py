"""Training a codec: a Wan VAE (Wan Team, 2025), or a VQ model that tokenizes frames (van den Oord et al., 2017)."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.codec import TIME_STRIDE, VQ, WAN_VAE, stride_of
from lightning_video.core.batches import ClipBatch, DataSpec
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, NonNegative, Whole, described
from lightning_video.core.request import Request
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.plain import Plain
from lightning_video.diffusion.flow import psnr, sample_mean
from lightning_video.engine.role import Role
from lightning_video.media.video_in import fitted, frames_at
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Losses, Regime

KL_WEIGHT, COMMIT_WEIGHT = 1e-6, 1.0
MEASURED = 16  # training batches that give the latents' statistics, where nothing is held out


def _from_median(latents: Tensor) -> Tensor:
    """The mean distance of `[B, T, C, rows, columns]` latents from the median of their frame."""
    latents = latents.flatten(3).flatten(0, 1)
    return torch.as_tensor(torch.linalg.vector_norm(latents - latents.quantile(0.5, 2, keepdim=True), dim=1).mean())


def _rolled(batch: Tensor, shifts: Tensor) -> Tensor:
    """Roll each sample down and right by its own `shifts`, wrapping at the edges."""
    return torch.stack([x.roll(shift, (-2, -1)) for x, shift in zip(batch, shifts.tolist(), strict=True)])


def resized(pixels: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Shrink clips to as many values as this codec's latents hold, or to a pixel for each code, and enlarge them."""
    frames, *sides = pixels.shape[2:]
    scale = 1 / stride_of(config)
    if config["_class_name"] != VQ:
        frames, scale = (frames - 1) // TIME_STRIDE + 1, scale * math.sqrt(config["z_dim"] / 3)
    small = F.interpolate(pixels, (frames, *(round(side * scale) for side in sides)), mode="area")
    return torch.as_tensor(F.interpolate(small, pixels.shape[2:], mode="trilinear"))


class AutoencoderRegime(Regime):
    """Squared reconstruction error with a KL term, or for a VQ model its commitment loss.

    A Wan VAE's checkpoints carry latent statistics of the held-out clips. A VQ model sees each frame on its own.

    Args:
        vae: The network.
        frames: The length of a training chunk, 4n + 1.
        crop: Train on random square windows of this side, which is faster.
        kl_weight: For a Wan VAE, the weight of the mean KL divergence from a standard normal.
        commit_weight: For a VQ model, the weight of the distance between latents and their codes.
        plain_weight: For a VQ model, the weight of each latent's distance from its frame's median. It gives a plain
            background one code, which leaves a token model less to learn.
        roll: For a VQ model, roll the codes and their target round the frame by a random number of cells. Codes then
            mean the same wherever they stand, so that a token model can move a thing by copying its codes.
        code_warmup: For a VQ model, the steps over which the decoder's input moves from the latents to their codes.
            Rounding to codes from the start erases what the encoder does not yet stress, such as colour.
        latent_noise: Noise added before decoding, as a share of the latents' spread. It makes the decoder forgive
            a generator's errors.
    """

    part = "vae"
    data_kind = ClipData
    baselines = ("source", "mean_colour", "resized")

    @described
    def __init__(
        self,
        *,
        vae: Role,
        frames: Count = 9,
        crop: Count | None = None,
        kl_weight: NonNegative = KL_WEIGHT,
        commit_weight: NonNegative = COMMIT_WEIGHT,
        plain_weight: NonNegative = 0.0,
        roll: bool = False,
        code_warmup: Whole = 0,
        latent_noise: NonNegative = 0.0,
        accumulate: Count = 1,
    ) -> None:
        super().__init__({"vae": vae}, accumulate)
        if (frames - 1) % TIME_STRIDE:
            raise UserError(f"frames={frames} must be {TIME_STRIDE}n + 1, such as 9 or 33")
        if vae.recompute:
            raise UserError("vae.recompute is not possible: diffusers offers no gradient checkpointing for this model")
        self.length, self.crop, self.kl_weight, self.latent_noise = frames, crop, kl_weight, latent_noise
        self.commit_weight, self.plain_weight = commit_weight, plain_weight
        self.roll, self.code_warmup = roll, code_warmup
        self._recent: deque[ClipBatch] = deque(maxlen=MEASURED)

    @cached_property
    def quantised(self) -> bool:
        config = self.networks.configs["vae"] if hasattr(self, "networks") else self.config_of("vae")
        return bool(config["_class_name"] == VQ)

    def needs(self, data: ClipData) -> DataSpec:
        return DataSpec(self.length, history=False)

    def check(self, data: ClipData) -> None:
        if (name := self.config_of("vae")["_class_name"]) not in (VQ, WAN_VAE):
            raise UserError(f"regime.vae: this experiment cannot train a {name}; give a Wan VAE or a VQ model")
        data.unit = stride = stride_of(self.config_of("vae"))
        if self.quantised and self.kl_weight != KL_WEIGHT:
            raise UserError("regime.kl_weight has no effect on a VQ model; remove it, or set regime.commit_weight")
        of_vq = {"commit_weight": self.commit_weight != COMMIT_WEIGHT}
        of_vq |= {"plain_weight": self.plain_weight > 0, "roll": self.roll, "code_warmup": self.code_warmup > 0}
        for name, is_set in of_vq.items():
            if is_set and not self.quantised:
                raise UserError(f"regime.{name} has no effect on a Wan VAE; remove it")
        super().check(data)
        for height, width in data.sizes():
            if height % stride or width % stride:
                raise UserError(
                    f"data.size: {height}x{width} does not fit the codec's stride; use multiples of {stride}"
                )
        least = min(map(min, data.sizes()))
        if self.crop and (self.crop % stride or self.crop > least):
            raise UserError(f"regime.crop={self.crop} must be a multiple of {stride}, up to {least}")

    def _posterior(self, pixels: Tensor) -> Any:
        return DiagonalGaussianDistribution(self.networks.call("vae", pixels=pixels).float())

    def _decode(self, latents: Tensor) -> Tensor:
        return torch.as_tensor(self.networks.call("vae", latents=latents)).float()

    def _frame_latents(self, pixels: Tensor) -> Tensor:
        """Encode each frame with the VQ model, without quantising: `[B, T, C, rows, columns]`."""
        latents: Tensor = self.networks.call("vae", pixels=pixels.transpose(1, 2).flatten(0, 1))
        return latents.float().unflatten(0, (len(pixels), -1))

    def _through_codes(self, latents: Tensor, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """Quantise and decode latents. Return the frames and the commitment loss."""
        frames, commitment = self.networks.call("vae", latents=latents.flatten(0, 1), share=share)
        return frames.float().unflatten(0, (len(latents), -1)).transpose(1, 2), commitment.float()

    def _vq_losses(self, pixels: Tensor, draws: Draws) -> Losses:
        latents = self._frame_latents(pixels)
        plain = {"plain": self.plain_weight * _from_median(latents)} if self.plain_weight else {}
        spread = latents.detach().var((3, 4), correction=0).mean((1, 2)).sqrt().view(-1, 1, 1, 1, 1)
        latents = latents + self.latent_noise * spread * draws.like(latents)
        if self.roll:
            cells = torch.stack([draws.integers(side) for side in latents.shape[-2:]], 1)
            latents, pixels = _rolled(latents, cells), _rolled(pixels, cells * (pixels.shape[-1] // latents.shape[-1]))
        share = min((self.global_step + 1) / (self.code_warmup + 1), 1.0) ** 2
        result, commitment = self._through_codes(latents, share)
        error = ((result - pixels) ** 2).mean()
        return {"reconstruction": error, "commitment": self.commit_weight * commitment, **plain}

    def _reconstruct(self, pixels: Tensor, draws: Draws) -> Tensor:
        if self.quantised:
            return self._through_codes(self._frame_latents(pixels))[0]
        posterior = self._posterior(pixels)
        return self._decode(posterior.mean + posterior.std * draws.like(posterior.mean))

    def losses(self, batch: ClipBatch, role: str, draws: Draws) -> Losses:
        pixels = batch.pixels
        if isinstance(self.data, Plain) and not (self.quantised or self.trainer.enable_validation):
            self._recent.append(batch._replace(pixels=pixels.cpu()))
        if (side := self.crop) is not None:
            tops, lefts = (draws.integers(size - side + 1).tolist() for size in pixels.shape[-2:])
            pixels = torch.stack(
                [x[..., t : t + side, c : c + side] for x, t, c in zip(pixels, tops, lefts, strict=True)]
            )
        if self.quantised:
            return self._vq_losses(pixels, draws)
        posterior = self._posterior(pixels)
        mean, logvar = posterior.mean, posterior.logvar
        spread = sample_mean(mean.detach() ** 2).sqrt().view(-1, 1, 1, 1, 1)
        latents = mean + (logvar / 2).exp() * draws.like(mean) + self.latent_noise * spread * draws.like(mean)
        return {
            "reconstruction": ((self._decode(latents) - pixels) ** 2).mean(),
            "kl": self.kl_weight * 0.5 * (mean**2 + logvar.exp() - 1 - logvar).mean(),
        }

    def validate(self, batch: ClipBatch, draws: Draws) -> None:
        result = self._reconstruct(batch.pixels, draws)
        self.scores.mean("psnr", psnr(result, batch.pixels))
        self.scores.mean("psnr", psnr(batch.pixels.mean((2, 3, 4), keepdim=True), batch.pixels), "mean_colour")
        self.scores.mean("psnr", psnr(resized(batch.pixels, self.config_of("vae")), batch.pixels), "resized")
        self.scores.show(batch.pixels, subject="source")
        self.scores.show(result)

    @torch.no_grad()
    def _measure_latents(self) -> None:
        """Store each latent channel's mean and std in the config, from held-out clips or a few training batches."""
        if self.quantised:
            return
        held_out = (self.convert_batch(batch, n) for n, batch in enumerate(self.trainer.val_dataloaders or ()))
        # Iterating a user's loader again would lose its position, so its recent batches are used.
        training: Any = self._recent or itertools.islice(self.trainer.train_dataloader or (), MEASURED)
        batches = itertools.chain([first], held_out) if (first := next(held_out, None)) else training
        sums = []
        with self.networks.averaged():
            for batch in batches:
                posterior = self._posterior(batch.pixels.to(self.device))
                moments = torch.stack(
                    [torch.ones_like(posterior.mean), posterior.mean, posterior.mean**2 + posterior.var]
                )
                sums.append(moments[:, batch.valid].double().sum((1, 3, 4, 5)))
        if not sums:  # a checkpoint outside training
            return
        count, total, squares = self.trainer.strategy.reduce(torch.stack(sums).sum(0), reduce_op="sum")
        mean = total / count
        spread = (squares / count - mean**2).sqrt()
        self.networks.configs["vae"] |= {"latents_mean": mean.tolist(), "latents_std": spread.tolist()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._measure_latents()
        super().on_save_checkpoint(checkpoint)

    def on_train_end(self) -> None:
        super().on_train_end()
        self._measure_latents()

    def check_request(self, request: Request) -> None:
        if request.source is None:
            raise UserError("an autoencoder reconstructs a clip; give input=<clip>")
        super().check_request(request)

    def stream(self, request: Request) -> Iterator[Tensor]:
        """The input's reconstruction, at the size and rate of training."""
        assert request.source is not None
        height, width, fps = self.clip_format
        with about("input"):
            shown = itertools.islice(frames_at(request.source, fps), request.frames)
            pixels = (fitted(x, height, width) for x in shown)
            draws = Draws((request.seed, "generate"), [0], self.device)
            while chunk := list(itertools.islice(pixels, self.length)):
                padded = torch.stack(chunk + chunk[-1:] * (self.length - len(chunk)), 1)
                yield from to_frames(self._reconstruct(padded[None].to(self.device), draws))[0, : len(chunk)]
