"""How AnyFlow's transformer is opened, called, sampled and exported."""

from collections.abc import Callable
from typing import Any

from diffusers import AnyFlowPipeline, AnyFlowTransformer3DModel, FlowMapEulerDiscreteScheduler
from torch import Tensor, nn

from lightning_video.backbones.anyflow.from_wan import ANYFLOW, anyflow_config, anyflow_tensors
from lightning_video.backbones.anyflow.lean import make_lean_as_wan
from lightning_video.backbones.base import Conditions, StockSampler
from lightning_video.backbones.export.samplers import step_arguments
from lightning_video.backbones.stored import Stored
from lightning_video.backbones.wan.backbone import WanBackbone
from lightning_video.core.errors import UserError
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.flow_map import FlowMapSampler
from lightning_video.diffusion.samplers import Sampler


class AnyFlowBackbone(WanBackbone):
    network_class = AnyFlowTransformer3DModel
    lora_loader = AnyFlowPipeline

    @property
    def takes(self) -> frozenset[str]:
        return frozenset({"text", "end"})

    def defaults(self) -> dict[str, Any]:
        return {"history": False}

    def adopt(self, stored: Stored) -> Stored:
        if stored.config["_class_name"] == ANYFLOW:
            return stored
        if adapted := stored.adapted:
            adapted = adapted._replace(adapters=tuple((anyflow_tensors(each), by) for each, by in adapted.adapters))
        converted = stored.renamed(anyflow_tensors(stored.tensors))
        return converted._replace(config=anyflow_config(stored.config), adapted=adapted)

    def prepare(self, network: nn.Module, lean: bool) -> None:
        if lean:
            make_lean_as_wan(network)

    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        """Predict the mean velocity down to `given.end`, or without one the velocity at `sigma`."""
        levels = {"timestep": sigma, "r_timestep": sigma if given.end is None else given.end}
        times = {name: (LEVELS * each).to(noisy)[:, None].expand(-1, noisy.shape[2]) for name, each in levels.items()}
        frames = call(
            hidden_states=noisy.transpose(1, 2), encoder_hidden_states=given.text.rows, **times, return_dict=False
        )
        return frames[0].transpose(1, 2)

    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        if not isinstance(sampler, FlowMapSampler):
            raise UserError(
                "AnyFlowPipeline only jumps, and this run samples otherwise; train with +experiment=anyflow"
            )
        scheduler = FlowMapEulerDiscreteScheduler(shift=sampler.shift)
        note = "`num_inference_steps` may be any number."
        return StockSampler(AnyFlowPipeline, {}, scheduler, step_arguments(sampler), notes=(note,))

    def comfyui_name(self, layer: str) -> str:
        raise UserError("ComfyUI's Wan model has no second time embedding, which AnyFlow needs; use format=lora")
