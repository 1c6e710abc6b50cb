"""DMD's discriminator: heads on the critic's output and features, which tell real chunks from the student's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_video.backbones.base import backbone_of
from lightning_video.core.batches import Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.diffusion.flow import Path
from lightning_video.engine.networks import Heads
from lightning_video.engine.stepping import Losses
from lightning_video.methods.distill.gan import Gan
from lightning_video.methods.distill.gan_heads import GanHeads
from lightning_video.methods.latent import LatentRegime


@dataclass
class Discriminator:
    regime: LatentRegime
    gan: Gan

    @property
    def has_started(self) -> bool:
        return self.regime.global_step >= self.gan.start

    def heads(self) -> Heads:
        """Describe the heads, sized for the smallest bucket."""
        regime, gan = self.regime, self.gan
        config, (channels, frames, *_) = regime.config_of("critic"), regime.shape
        height, width = (min(sides) // regime.codec.stride for sides in zip(*regime.sizes, strict=True))
        if gan.crop:
            height, width = height // 2, width // 2
        inputs = [(channels, frames, height, width)] * gan.final
        for block in gan.blocks:
            if block >= config["num_layers"]:
                raise UserError(f"blocks names block {block}, but the critic's are 0 to {config['num_layers'] - 1}")
            if (backbone := backbone_of(config)).experts:
                raise UserError("blocks reads one network's blocks, and the critic has two experts; set blocks=[]")
            inputs.append((backbone.width, frames, height // backbone.patch, width // backbone.patch))
        return Heads(partial(GanHeads, inputs, gan.width), gan.start)

    def student_loss(self, fake: Tensor, time: Tensor, text: Text, history: Lead | None, draws: Draws) -> Tensor:
        return self.gan.generator_loss(
            partial(self.logits, time=time, text=text, history=history, heads_only=False), fake, draws
        )

    def critic_losses(
        self, fake: Path, real: Tensor, time: Tensor, text: Text, history: Lead | None, draws: Draws
    ) -> Iterator[Losses]:
        """Yield the critic's flow loss and the GAN losses. They share one pass over `fake`, unless the GAN crops."""
        gan, losses, logits = self.gan, {}, None
        if gan.crop:  # this graph is freed before the heads build their own
            yield {"flow": fake.error(self.regime.denoiser("critic")(fake.noisy, time, text, history))}
        else:
            velocity, logits = self.velocity_and_logits(fake.noisy, time, text, history, gan.heads_only)
            losses["flow"] = fake.error(velocity)
        logits_of = partial(self.logits, time=time, text=text, history=history, heads_only=gan.heads_only)
        yield losses | gan.critic_losses(logits_of, fake.noisy, real, draws, logits)

    def _features(self, noisy: Tensor, time: Tensor, text: Text, history: Lead | None) -> tuple[Tensor, list[Tensor]]:
        """Return the critic's velocity, and the features that its heads take."""
        velocity, features = self.regime.denoiser("critic").with_features(noisy, time, text, history, self.gan.blocks)
        return velocity, [each.float() for each in [velocity] * self.gan.final + features]

    def velocity_and_logits(
        self, noisy: Tensor, time: Tensor, text: Text, history: Lead | None, heads_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        velocity, features = self._features(noisy, time, text, history)
        logits = self.regime.networks.heads["critic"]([each.detach() if heads_only else each for each in features])
        # Sharded weights are gathered for a backward pass only if it passes through the network's output.
        return velocity, logits if self.gan.final or heads_only else logits + 0 * velocity.mean()

    def logits(self, noisy: Tensor, time: Tensor, text: Text, history: Lead | None, heads_only: bool) -> Tensor:
        """Return only the logits, so that with `heads_only` the critic runs without gradients."""
        if not heads_only:
            return self.velocity_and_logits(noisy, time, text, history)[1]
        with torch.no_grad():
            features = self._features(noisy, time, text, history)[1]
        return torch.as_tensor(self.regime.networks.heads["critic"](features))
