"""How Helios's transformer is opened, called, sampled and exported."""

from collections.abc import Callable
from typing import Any

from diffusers import HeliosPipeline, HeliosTransformer3DModel
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions, StockSampler
from lightning_video.backbones.helios.from_wan import helios_config, helios_tensors, modern_name, wan_config
from lightning_video.backbones.helios.lean import forward
from lightning_video.backbones.helios.restricted import restrict, restriction
from lightning_video.backbones.helios.stock_samplers import stock_sampler
from lightning_video.backbones.helios.trainer_files import read_helios_checkpoint
from lightning_video.backbones.lean.blocks import make_lean
from lightning_video.backbones.stored import Readers, Stored
from lightning_video.backbones.wan.architecture import WAN
from lightning_video.backbones.wan.backbone import WanBackbone
from lightning_video.backbones.wan.names import diffusers_name, original_name
from lightning_video.core.files import absolute
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.diffusion.samplers import Sampler


class HeliosBackbone(Backbone):
    network_class = HeliosTransformer3DModel
    lora_loader = HeliosPipeline
    has_lean_pass = True

    @property
    def takes(self) -> frozenset[str]:
        return frozenset({"text", "history"})

    def extra_config(self) -> dict[str, Any]:
        return restriction(self.config)

    def build(self, stock: Callable[[], nn.Module]) -> nn.Module:
        network = stock()
        if restriction(self.config):
            restrict(network, restriction(self.config))
        return network

    def adopt(self, stored: Stored) -> Stored:
        """Convert Wan's weights to an equivalent Helios model, or update the tensor names of an early Helios one."""
        if stored.config["_class_name"] == WAN:
            return stored.renamed(helios_tensors(stored.tensors))._replace(config=helios_config(stored.config))
        return stored._replace(tensors={modern_name(name): read for name, read in stored.tensors.items()})

    def prepare(self, network: nn.Module, lean: bool) -> None:
        if lean:
            make_lean(network, forward)

    def trainer_checkpoint(self, path: str) -> tuple[Readers, float, dict[str, Any]]:
        return read_helios_checkpoint(absolute(path))

    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        inputs = {"timestep": (sigma * LEVELS).to(noisy), "encoder_hidden_states": given.text.rows}
        if (history := given.history) is not None:
            inputs["indices_hidden_states"] = history.target_positions[None, : noisy.shape[2]]
            for tier, frames, positions in zip(history.frames._fields, history.frames, history.positions, strict=True):
                inputs |= {f"latents_history_{tier}": frames, f"indices_latents_history_{tier}": positions[None]}
        return call(hidden_states=noisy, **inputs, return_dict=False)[0]

    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        return stock_sampler(sampler, shape)

    def stock_arguments(self, window: HistoryWindow, fps: float) -> dict[str, Any]:
        return {"history_sizes": [window.long, window.mid, window.short], "num_latent_frames_per_chunk": window.chunk}

    def comfyui_name(self, layer: str) -> str:
        return original_name(layer)

    def diffusers_name(self, original: str) -> str:
        return modern_name(diffusers_name(original))

    def without_history(self) -> Backbone:
        return WanBackbone(wan_config(self.config))
