"""The baselines for plain Wan: a hand-written LoRA loop over diffusers' transformer, or over DiffSynth-Studio's."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from _measure import autocast
from diffusers import WanTransformer3DModel
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def _checkpointed(block: nn.Module, *inputs: Tensor) -> Any:
    return checkpoint(block, *inputs, use_reentrant=False)


class WanLearner:
    """An fp32 LoRA on the ten linear layers of each block, with every block recomputed."""

    def __init__(self, weights: Path, rank: int, precision: str, device: torch.device) -> None:
        self.precision, self.device = precision, device
        dtype = torch.float32 if precision == "32-true" else torch.bfloat16
        self.network = network = self.load(weights, dtype).requires_grad_(False)
        layers = [name for name, layer in network.blocks.named_modules(prefix="blocks") if isinstance(layer, nn.Linear)]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, init_lora_weights="gaussian")
        inject_adapter_in_model(config, network)
        for layer in layers:
            for side in "AB":
                network.get_submodule(f"{layer}.lora_{side}").float()
        self.trained = [parameter for parameter in network.to(device).train().parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)

    def load(self, weights: Path, dtype: torch.dtype) -> Any:
        network = WanTransformer3DModel.from_pretrained(weights, torch_dtype=dtype)
        network.enable_gradient_checkpointing()
        return network

    def compiled(self) -> "WanLearner":
        """Compile each block together with its checkpointing, so that the compiler can also prune the recomputation."""
        self.network.enable_gradient_checkpointing(torch.compile(_checkpointed, fullgraph=True))
        return self

    def velocity(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        return self.network(noisy, timestep, text).sample

    def step(self, clean: Tensor, text: Tensor) -> None:
        clean, text = clean.to(self.device), text.to(self.device)
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean), device=self.device)
        with autocast(self.precision, self.device):
            velocity = self.velocity(clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), 1000 * sigma, text)
        nn.functional.mse_loss(velocity.float(), noise - clean).backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DiffSynthLearner(WanLearner):
    """The same on the model of DiffSynth-Studio 2.1, as installed in `folder`, with random weights of its own."""

    def __init__(self, folder: Path, *arguments: Any) -> None:
        for name in ("diffsynth", "diffsynth.core"):  # their `__init__` imports torchvision, which the model does not
            sys.modules[name] = package = ModuleType(name)
            package.__path__ = [str(folder.joinpath(*name.split(".")))]
        self.dit = importlib.import_module("diffsynth.models.wan_video_dit")
        super().__init__(*arguments)

    def load(self, weights: Path, dtype: torch.dtype) -> Any:
        config = WanTransformer3DModel.load_config(weights)
        names = {"in_dim": "in_channels", "out_dim": "out_channels", "num_heads": "num_attention_heads"}
        names |= {name: name for name in ("ffn_dim", "text_dim", "freq_dim", "eps", "patch_size", "num_layers")}
        size = {own: config[name] for own, name in names.items()}
        width = config["num_attention_heads"] * config["attention_head_dim"]
        return self.dit.WanModel(dim=width, has_image_input=False, **size).to(dtype)

    def velocity(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        """Its training calls the parts one by one, and the model's own `forward` does not run."""
        network, x = self.network, self.network.patchify(noisy)
        time = network.time_embedding(self.dit.sinusoidal_embedding_1d(network.freq_dim, timestep))
        rows, context = network.time_projection(time).unflatten(1, (6, -1)), network.text_embedding(text)
        grid, x = x.shape[2:], x.flatten(2).transpose(1, 2).contiguous()
        places = torch.cartesian_prod(*map(torch.arange, grid)).T
        rotary = torch.cat([table[own] for table, own in zip(network.freqs, places, strict=True)], 1)
        rotary = rotary[:, None].to(x.device)
        for block in network.blocks:
            x = self.dit.gradient_checkpoint_forward(block, True, False, x, context, rows, rotary)
        return network.unpatchify(network.head(x, time), grid)
