"""How Wan's transformers are opened, called, sampled and exported: 2.1's T2V, I2V and FLF2V, and 2.2's 5B and A14B."""

from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions, Expert, StockSampler
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.experts import Experts
from lightning_video.backbones.export.samplers import listed_levels, step_arguments
from lightning_video.backbones.export.step_scheduler import scheduler_for
from lightning_video.backbones.image_encoder import FrozenImageEncoder
from lightning_video.backbones.lean.blocks import make_lean
from lightning_video.backbones.pictures import FirstFrame
from lightning_video.backbones.stored import Stored
from lightning_video.backbones.wan.lean import forward
from lightning_video.backbones.wan.names import diffusers_name, original_name
from lightning_video.backbones.wan.pictures import MASK_CHANNELS, MaskedClip
from lightning_video.core.batches import Picture
from lightning_video.core.errors import UserError
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.samplers import FlowSampler, Sampler, WanSampler

_TI2V_CHANNELS = 48
_CLIP_ROWS = 257
_720P = [[720, 1280], [1280, 720], [960, 960]]


class WanBackbone(Backbone):
    network_class = WanTransformer3DModel
    lora_loader = WanPipeline
    has_lean_pass = True

    # What kind of Wan it is.

    @property
    def channels(self) -> int:
        return int(self.config.get("out_channels", 16) or self.config["in_channels"])

    @property
    def _has_picture_channels(self) -> bool:
        return self.config.get("in_channels", 16) != self.channels

    @property
    def picture_is_first_frame(self) -> bool:
        return bool(self.config.get("expand_timesteps"))

    @property
    def takes(self) -> frozenset[str]:
        return frozenset({"text", "picture"} if self._has_picture_channels or self.picture_is_first_frame else {"text"})

    @property
    def experts(self) -> dict[str, Expert]:
        if (boundary := self.config.get("boundary_ratio")) is None:
            return {}
        return {"high": Expert("transformer", boundary, 2.0), "low": Expert("transformer_2", 0.0, boundary)}

    @property
    def text_length(self) -> int | None:
        """diffusers treats the last 512 context rows as text and the rest as the image, so the text must be 512."""
        return 512 if self.config.get("image_dim") else None

    def defaults(self) -> dict[str, Any]:
        """Return the publisher's settings, where they differ from those of Wan 2.1 T2V."""
        found: dict[str, Any] = {"history": False} if self.experts or "picture" in self.takes else {}
        found["chunk"] = 31 if self.picture_is_first_frame else 21  # 121 or 81 frames
        if self.picture_is_first_frame:
            found |= {"offload": True, "fps": 24, "size": [[704, 1280], [1280, 704], [960, 960]]}
        if self.config.get("pos_embed_seq_len"):
            found |= {"size": _720P}
        if self.experts:  # diffusers' converter gives both a shift of 3, at which the maker does not run them
            i2v = {"shift": 5.0, "guidance": 3.5}
            t2v = {"shift": 12.0, "guidance": 4.0, "guidance_low": 3.0}
            found |= {"steps": 40, "offload": True, **(i2v if self._has_picture_channels else t2v)}
        return found

    # Opening.

    def in_pipeline(self, index: Mapping[str, Any], folders: set[str]) -> dict[str, Any]:
        flags = {"expand_timesteps": index.get("expand_timesteps") or self.config.get("in_channels") == _TI2V_CHANNELS}
        if "transformer_2" in folders:
            if index.get("boundary_ratio") is None or "transformer" not in folders:
                raise UserError("transformer_2 needs a transformer beside it, and a boundary_ratio in model_index.json")
            flags["boundary_ratio"] = index["boundary_ratio"]
        return {**self.config, **{name: value for name, value in flags.items() if value}}

    def extra_config(self) -> dict[str, Any]:
        return {name: self.config[name] for name in ("expand_timesteps", "boundary_ratio") if self.config.get(name)}

    def build(self, stock: Callable[[], nn.Module]) -> nn.Module:
        if self._has_picture_channels and self.config["in_channels"] != 2 * self.channels + MASK_CHANNELS:
            raise UserError(
                f"this Wan model takes {self.config['in_channels']} channels for latents of {self.channels}, and so "
                "inputs that are not supported, such as a control video; give a T2V, I2V, FLF2V or TI2V model"
            )
        return Experts({name: stock() for name in self.experts}) if self.experts else stock()

    def one_expert(self) -> Backbone:
        return WanBackbone({**self.config, "boundary_ratio": None})

    def adopt(self, stored: Stored) -> Stored:
        """Drop `norm_added_q`, which some published files hold and the class does not use."""
        return stored.renamed({name: read for name, read in stored.tensors.items() if "norm_added_q" not in name})

    def prepare(self, network: nn.Module, lean: bool) -> None:
        for each in (network.values() if isinstance(network, Experts) else [network]) if lean else ():
            make_lean(each, forward)

    # Calling.

    def pictures(self, codec: FrozenCodec, image_encoder: FrozenImageEncoder) -> FirstFrame | None:
        if self._has_picture_channels:
            reads = image_encoder if self.config.get("image_dim") else None
            return MaskedClip(codec, reads, needs_last=bool(self.config.get("pos_embed_seq_len")))
        return super().pictures(codec, image_encoder)

    def example_picture(self, latents: Tensor) -> Picture | None:
        if not self._has_picture_channels:
            return super().example_picture(latents)
        rows, count = latents.new_empty(len(latents), 0), self.config.get("pos_embed_seq_len")
        if width := self.config.get("image_dim"):
            shape = (2, count // 2, width) if count else (1, _CLIP_ROWS, width)
            rows = torch.linspace(-1, 1, width).expand(len(latents), *shape)
        channels = torch.cat([latents[:, :1].expand(-1, MASK_CHANNELS, -1, -1, -1), latents], 1)
        return Picture(channels, rows, torch.ones(len(latents), dtype=torch.bool))

    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        inputs = {"hidden_states": noisy, "timestep": (sigma * LEVELS).to(noisy)}
        if (picture := given.picture) is None:
            if self._has_picture_channels:
                raise UserError("this is an image-to-video model, and it was called without a picture")
        elif self.picture_is_first_frame:
            inputs["timestep"] = picture.timestep_of_tokens(inputs["timestep"], noisy[:, 0, :, ::2, ::2])
        else:
            inputs["hidden_states"] = torch.cat([noisy, picture.latents.to(noisy)], 1)
            if self.config.get("image_dim"):
                inputs["encoder_hidden_states_image"] = picture.rows.flatten(0, 1)
        return call(**inputs, encoder_hidden_states=given.text.rows, return_dict=False)[0]

    # Sampling and exporting.

    def sampler(self, sampler: Sampler) -> Sampler:
        sampler = super().sampler(sampler)
        return WanSampler.of(sampler) if isinstance(sampler, FlowSampler) else sampler

    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        """Choose the pipeline and scheduler. Wan's pipelines take only a step count, so the scheduler sets levels."""
        sampler, arguments = self.sampler(sampler), step_arguments(sampler)
        # Imported late, as it prints a note about torchvision.
        pipeline = diffusers.WanImageToVideoPipeline if self._has_picture_channels else WanPipeline
        flags = {"boundary_ratio": None, **self.extra_config()}
        if isinstance(sampler, WanSampler):
            arguments |= {"guidance_scale_2": sampler.guidance_low} if sampler.guidance_low else {}
            return StockSampler(pipeline, flags, sampler.scheduler(shape), arguments)
        assert isinstance(sampler, StepListSampler)
        if (scheduler := scheduler_for(grid := sampler.grid(shape))) is not None:
            return StockSampler(pipeline, flags, scheduler, arguments)
        scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        return StockSampler(pipeline, flags, scheduler, arguments, listed_levels(grid))

    def comfyui_name(self, layer: str) -> str:
        return original_name(layer)

    def diffusers_name(self, original: str) -> str:
        return diffusers_name(original)
