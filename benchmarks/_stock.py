"""The baselines: hand-written loops over diffusers' Helios transformer, with peft LoRA and per-block checkpointing."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import _workload as w
import torch
from _measure import DEVICE, autocast
from diffusers import AutoencoderKLWan, HeliosPipeline, HeliosScheduler, HeliosTransformer3DModel
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video import options as o
from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws


def frozen(weights: Path) -> Any:
    return HeliosTransformer3DModel.from_pretrained(weights).requires_grad_(False).to(DEVICE)


def velocity(
    network: nn.Module, noisy: Tensor, time: Tensor, text: Tensor, history: Tensor, fp32: bool = False
) -> Tensor:
    anchor, long, mid, last = history.split([1, 16, 2, 1], 2)
    frames = torch.arange(w.HISTORY + w.FRAMES)[None]
    with nullcontext() if fp32 else autocast():
        return network(
            hidden_states=noisy,
            timestep=1000 * time.float().flatten(),
            encoder_hidden_states=text,
            indices_hidden_states=frames[:, 20:],
            latents_history_long=long,
            indices_latents_history_long=frames[:, 1:17],
            latents_history_mid=mid,
            indices_latents_history_mid=frames[:, 17:19],
            latents_history_short=torch.cat([anchor, last], 2),
            indices_latents_history_short=frames[:, [0, 19]],
        ).sample.float()


class Learner:
    def __init__(self, weights: Path, compiled: bool = False) -> None:
        self.network = frozen(weights).train()
        layers = [name for name, layer in self.network.named_modules() if isinstance(layer, nn.Linear)]
        config = LoraConfig(r=w.RANK, lora_alpha=w.RANK, target_modules=layers, init_lora_weights="gaussian")
        self.network.add_adapter(config)
        self.network.enable_gradient_checkpointing()
        if compiled:
            self.network.compile_repeated_blocks(fullgraph=True)
        self.trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=w.RATE, weight_decay=1e-4)

    def update(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def flow_loss(self, clean: Tensor, text: Tensor, history: Tensor) -> Tensor:
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean), 1, 1, 1, 1, device=DEVICE)
        return F.mse_loss(velocity(self.network, clean.lerp(noise, sigma), sigma, text, history), noise - clean)


def _placed(batch: LatentBatch) -> tuple[Tensor, Tensor, Tensor]:
    latents, history = batch.chunks[0]
    return latents.to(DEVICE), batch.text.rows.to(DEVICE), history.frames.to(DEVICE)


def history_step(learner: Learner, batch: LatentBatch) -> None:
    learner.update(learner.flow_loss(*_placed(batch)))


def pyramid_step(learner: Learner, batch: LatentBatch) -> None:
    """A call for each item, and one backward pass for all."""
    (clean, text, history), losses = _placed(batch), []
    noise = torch.randn_like(clean)
    for stage, count in enumerate(w.PYRAMID_ITEMS):
        for _ in range(count):
            item = o.Pyramid().item(clean, noise, stage, torch.rand(len(clean), device=DEVICE))
            losses.append(F.mse_loss(velocity(learner.network, item.noisy, item.time, text, history), item.velocity))
    learner.update(torch.stack(losses).mean())


class Distillation:
    """DMD with three models. A rollout stops each stage at its exit, and only the student's update builds graphs."""

    def __init__(self, weights: Path) -> None:
        self.student, self.critic, self.teacher = Learner(weights), Learner(weights), frozen(weights)
        self.sampler = o.FewStepSampler(steps=w.STAGE_STEPS)

    def _rollout(self, like: Tensor, text: Tensor, history: Tensor, exits: Sequence[int]) -> Tensor:
        x, draws = None, Draws((0,), range(len(like)), DEVICE)
        for stage, last in enumerate(exits):
            x = start = self.sampler.pyramid.start(stage, x, like.shape[1:], draws)
            for index, (time, sigma) in enumerate(self.sampler.grid(stage, like.shape[1:], True)[: last + 1]):
                with torch.set_grad_enabled(torch.is_grad_enabled() and index == last):
                    noisy = x.lerp(start.detach(), sigma) if index else start
                    told = like.new_full((len(like),), time)
                    x = noisy - sigma * velocity(self.student.network, noisy, told, text, history)
        return x

    def cycle(self, batch: LatentBatch) -> None:
        (like, text, history), negative = _placed(batch), batch.negative.rows.to(DEVICE)
        x = self._rollout(like, text, history, w.EXITS[0])
        with torch.no_grad():
            sigma = torch.empty(len(x), 1, 1, 1, 1, device=DEVICE).uniform_(0.02, 0.98)
            noisy = x.lerp(torch.randn_like(x), sigma)
            prompted, unprompted, fake = (
                noisy - sigma * velocity(network, noisy, sigma, own, history)
                for network, own in ((self.teacher, text), (self.teacher, negative), (self.critic.network, text))
            )
            real = prompted + w.TEACHER_GUIDANCE * (prompted - unprompted)
            target = x - (fake - real) / (x - real).abs().mean((1, 2, 3, 4), keepdim=True)
        self.student.update(0.5 * F.mse_loss(x, target))
        for own in w.EXITS[1:]:
            with torch.no_grad():
                x = self._rollout(like, text, history, own)
            self.critic.update(self.critic.flow_loss(x, text, history))


def pipeline(weights: Path) -> Any:
    """It decodes even where latents are asked for, so its VAE is left with nothing to do."""
    vae = AutoencoderKLWan(base_dim=2, num_res_blocks=1).to(DEVICE)
    vae.decode = lambda latents, **_: (latents[:, :3],)
    scheduler = HeliosScheduler(stages=1, stage_range=[0, 1])
    result = HeliosPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=frozen(weights)
    )
    result.set_progress_bar_config(disable=True)
    return result


def sample(stock: Any, batch: LatentBatch) -> None:
    with autocast():
        stock(
            prompt_embeds=batch.text.rows[:1].to(DEVICE),
            negative_prompt_embeds=batch.negative.rows[:1].to(DEVICE),
            height=8 * w.SIDE,
            width=8 * w.SIDE,
            num_frames=w.SAMPLED_CHUNKS * (4 * w.FRAMES - 3),
            num_inference_steps=w.SAMPLING_STEPS,
            guidance_scale=w.GUIDANCE,
            output_type="latent",
        )
