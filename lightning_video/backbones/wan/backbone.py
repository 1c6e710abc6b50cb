"""How Wan's transformer is opened, called, sampled and exported."""

from collections.abc import Callable
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions, StockSampler
from lightning_video.backbones.export.samplers import listed_levels, step_arguments
from lightning_video.backbones.export.step_scheduler import scheduler_for
from lightning_video.backbones.lean.blocks import make_lean
from lightning_video.backbones.stored import Stored
from lightning_video.backbones.wan.lean import forward
from lightning_video.backbones.wan.names import original_name
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.samplers import FlowSampler, Sampler, WanSampler

WAN = "WanTransformer3DModel"
_ONE_EXPERT = {"boundary_ratio": None}  # we call one transformer at every noise level


class WanBackbone(Backbone):
    network_class = WanTransformer3DModel
    lora_loader = WanPipeline
    takes = frozenset({"text"})
    has_lean_pass = True

    def adopt(self, stored: Stored) -> Stored:
        """Some published files hold a norm that the class does not use."""
        return stored.renamed({name: read for name, read in stored.tensors.items() if "norm_added_q" not in name})

    def prepare(self, network: nn.Module, lean: bool) -> None:
        if lean:
            make_lean(network, forward)

    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        timestep = (sigma * LEVELS).to(noisy)
        return call(hidden_states=noisy, timestep=timestep, encoder_hidden_states=given.text.rows, return_dict=False)[0]

    def sampler(self, sampler: Sampler) -> Sampler:
        return WanSampler.of(sampler) if isinstance(sampler, FlowSampler) else sampler

    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        """Wan's pipeline takes only the number of steps, so a step list needs a scheduler that spaces them so."""
        sampler, arguments = self.sampler(sampler), step_arguments(sampler)
        if isinstance(sampler, WanSampler):
            return StockSampler(WanPipeline, _ONE_EXPERT, sampler.scheduler(shape), arguments)
        assert isinstance(sampler, StepListSampler)
        if (scheduler := scheduler_for(grid := sampler.grid(shape))) is not None:
            return StockSampler(WanPipeline, _ONE_EXPERT, scheduler, arguments)
        scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        return StockSampler(WanPipeline, _ONE_EXPERT, scheduler, arguments, listed_levels(grid))

    def comfyui_name(self, layer: str) -> str:
        return original_name(layer)
