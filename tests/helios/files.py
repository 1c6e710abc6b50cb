"""Files in the layouts of Helios's own scripts, at the size of a very small model."""

import json
from pathlib import Path

import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from lightning_video.options import DynamicShift, FewStepSampler

CHUNK, TOKENS, WIDTH = 3, 6, 32


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def cached_clips(folder, count=3, seed=0, chunks=4, size=(64, 64), **extra):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(seed, seed + count):
        file = {
            "vae_latent": randn(chunks, 8, CHUNK, size[0] // 8, size[1] // 8, seed=n),
            "prompt_embed": randn(TOKENS, WIDTH, seed=n).bfloat16(),
            "prompt_raw": f"clip {n}",
            "first_frames_image": Image.new("RGB", (4, 4)),
        }
        torch.save(file | extra, folder / f"my_clip_{n}_0-121_121_{size[0]}_{size[1]}.pt")
    return folder


def ode_pairs(folder, seed=0, sampler=FewStepSampler(shift=DynamicShift(), count="stage"), chunks=4):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(seed, seed + 2):
        trajectory = []
        for number in range(chunks):
            own, shape = sampler if number else sampler.doubled(), (8, CHUNK, 8, 8)
            times = [1000 * own.levels(k, shape, own.indices(k))[0] for k in range(3)]
            trajectory.append(
                [
                    {
                        "timesteps": t.float(),
                        "latents": randn(len(t) + 1, 1, 8, CHUNK, 2 << k, 2 << k, seed=9 * n + number),
                    }
                    for k, t in enumerate(times)
                ]
            )
        text = {"prompt_raw": f"prompt {n}", "prompt_embed": randn(1, TOKENS, WIDTH, seed=n)}
        torch.save({"latent_window_size": CHUNK, "ode_latents": trajectory, **text}, folder / f"{n}.pt")
    return folder


def full_size_pair(folder):
    """With the shapes and times of Helios's own, and no data."""
    sampler, shape, trajectory = FewStepSampler(shift=DynamicShift(), count="stage"), (16, 9, 48, 80), []
    for own in (sampler.doubled(), *[sampler] * 4):
        times = [1000 * own.levels(k, shape, own.indices(k))[0] for k in range(3)]
        sizes = [(len(t) + 1, 1, 16, 9, 12 << k, 20 << k) for k, t in enumerate(times)]
        trajectory.append(
            [{"timesteps": t, "latents": torch.zeros(1).expand(s)} for t, s in zip(times, sizes, strict=True)]
        )
    torch.save({"ode_latents": trajectory, "prompt_embed": torch.zeros(1, 1, 4096)}, folder / "a_121_384_640.pt")


def checkpoint(folder, width, partial=(), seed=0):
    """With rank 2 and alpha 6, on one linear layer and one patch convolution, and a trained norm."""
    folder.mkdir(parents=True)
    tensors = {
        "blocks.0.attn1.to_v.lora_A.weight": randn(2, width, seed=seed),
        "blocks.0.attn1.to_v.lora_B.weight": randn(width, 2, seed=seed + 1) / 9,
        "patch_embedding.lora_A.weight": randn(2, 8, 1, 2, 2, seed=seed + 2),
        "patch_embedding.lora_B.weight": randn(width, 2, 1, 1, 1, seed=seed + 3) / 9,
        "transformer.blocks.0.attn1.norm_q.weight": 1 + randn(width, seed=seed + 4) / 2,
    }
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.r": 2, "transformer.lora_alpha": 6})}
    save_file(
        {f"transformer.{k}": v for k, v in tensors.items()}, folder / "pytorch_lora_weights.safetensors", metadata
    )
    torch.save(dict(partial), folder / "transformer_partial.pth")
    return folder


def write_recipe(path, settings):
    """`settings` are by dotted key."""
    groups = {}
    for key, value in settings.items():
        group, _, name = key.rpartition(".")
        (groups.setdefault(group, {}) if group else groups)[name] = json.loads(json.dumps(value, default=str))
    Path(path).write_text(yaml.safe_dump(groups))
    return path


class Reward:
    """Stands in for a model with Helios's three scores."""

    def __call__(self, videos, prompts):
        means = videos.float().mean((1, 3, 4)) / 255
        return dict(zip(("visual", "motion", "text"), means.T, strict=True))


class OtherReward(Reward):
    def __call__(self, videos, prompts):
        return super().__call__(255 - videos, prompts)
