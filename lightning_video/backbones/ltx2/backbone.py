"""How LTX-2's transformer is called, sampled and exported. Its sound is cut off from the video, and never trains."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from diffusers import LTX2Pipeline, LTX2VideoTransformer3DModel
from diffusers.loaders.single_file_utils import convert_ltx2_transformer_to_diffusers
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions, StockSampler
from lightning_video.backbones.ltx2.sampling import Ltx2Sampler, settings_of, stock_sampler
from lightning_video.core.errors import UserError
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, Sampler
from lightning_video.weights.lora import Lora

# Audio, audio-video and keyframe layers stay frozen. They get no gradient, but weight decay would change them.
_UNTOUCHED = re.compile("audio|av_cross_attn|a2v|keyframes")
_ORIGINAL = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "prompt_adaln": "prompt_adaln_single"}


class Ltx2Backbone(Backbone):
    network_class = LTX2VideoTransformer3DModel
    lora_loader = LTX2Pipeline
    patch = 1
    blocks = "transformer_blocks"
    comfyui_shifts = False

    @property
    def takes(self) -> frozenset[str]:
        return frozenset({"text", "picture", "fps"})

    @property
    def picture_is_first_frame(self) -> bool:
        return True

    def _context_width(self, stream: str) -> int:
        """Return the width of the text input. From 2.3 on, the connectors project it instead of the transformer."""
        return int(self.config["caption_channels" if self.config["use_prompt_embeddings"] else stream])

    @property
    def text_width(self) -> int:
        return self._context_width("cross_attention_dim")

    def defaults(self) -> dict[str, Any]:
        """Return the stock pipeline's defaults."""
        return {
            "history": False,
            "fps": 24,
            "chunk": 16,  # 121 frames
            "size": [[512, 768], [768, 512], [640, 640]],
            "steps": 30,
            "guidance": 3.0,
            "negative_prompt": DEFAULT_NEGATIVE_PROMPT,
            "max_sequence_length": 1024,
            "num_latent_frames_per_chunk": 7,
            "offload": True,
        }

    def build(self, stock: Callable[[], nn.Module]) -> nn.Module:
        if (self.config["patch_size"], self.config["patch_size_t"]) != (1, 1):
            raise UserError("this LTX-2 model has several latents in a token; give one with a patch_size of 1")
        return stock()

    def trains(self, name: str) -> bool:
        return not _UNTOUCHED.search(name)

    def adapted(self, lora: Lora, network: nn.Module) -> list[str]:
        """List the LoRA's layers, by default those of the blocks, which `blocks` names as in every other family."""
        targets = tuple(self.blocks if target == "blocks" else target for target in lora.targets or ["blocks"])
        return super().adapted(dataclasses.replace(lora, targets=targets), network)

    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        """Predict the video's velocity. The required audio is one silent token, which the video does not attend to."""
        (batch, _, frames, height, width), level = noisy.shape, (sigma * LEVELS).to(noisy)
        tokens = call(
            hidden_states=LTX2Pipeline._pack_latents(noisy),
            encoder_hidden_states=given.text.rows,
            timestep=level if given.picture is None else given.picture.timestep_of_tokens(level, noisy[:, 0]),
            sigma=level,
            num_frames=frames,
            height=height,
            width=width,
            fps=given.fps,
            isolate_modalities=True,
            audio_hidden_states=noisy.new_zeros(batch, 1, self.config["audio_in_channels"]),
            audio_encoder_hidden_states=noisy.new_zeros(batch, 1, self._context_width("audio_cross_attention_dim")),
            audio_timestep=level,
            audio_num_frames=1,
            use_cross_timestep=True,  # or else the unused link to the sound would be computed for each token
            return_dict=False,
        )[0]
        velocity: Tensor = LTX2Pipeline._unpack_latents(tokens, frames, height, width)
        return velocity

    def scheduler_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return settings_of(config)

    def sampler(self, sampler: Sampler) -> Sampler:
        if isinstance(sampler := super().sampler(sampler), FlowSampler):
            (sampler := Ltx2Sampler.of(sampler)).check()
        return sampler

    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        return stock_sampler(self.sampler(sampler), shape)

    def stock_arguments(self, window: HistoryWindow, fps: float) -> dict[str, Any]:
        return {"frame_rate": fps, "output_type": "np"}

    def comfyui_name(self, layer: str) -> str:
        first, dot, rest = layer.partition(".")
        return _ORIGINAL.get(first, first) + dot + rest

    def diffusers_name(self, original: str) -> str:
        name = next(iter(convert_ltx2_transformer_to_diffusers({original: None})), original)
        return name.replace("prompt_adaln_single", "prompt_adaln")  # which that converter leaves
