"""`Backbone`: what a family of video transformers implements, so that every latent regime can train and export it."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lightning_video.core.batches import Picture, Text
from lightning_video.core.errors import UserError
from lightning_video.diffusion.flow import PATCH, DynamicShift
from lightning_video.diffusion.history import HistoryWindow, TieredHistory
from lightning_video.diffusion.samplers import Sampler

if TYPE_CHECKING:
    from lightning_video.backbones.codec import FrozenCodec
    from lightning_video.backbones.image_encoder import FrozenImageEncoder
    from lightning_video.backbones.pictures import FirstFrame
    from lightning_video.backbones.stored import Readers, Stored
    from lightning_video.weights.lora import Lora

# By the name of the network's class, which is `_class_name` in its config. A new backbone adds its line here.
BACKBONES = {
    "AnyFlowTransformer3DModel": "lightning_video.backbones.anyflow.backbone.AnyFlowBackbone",
    "HeliosTransformer3DModel": "lightning_video.backbones.helios.backbone.HeliosBackbone",
    "LTX2VideoTransformer3DModel": "lightning_video.backbones.ltx2.backbone.Ltx2Backbone",
    "WanTransformer3DModel": "lightning_video.backbones.wan.backbone.WanBackbone",
}
# And here, if it has a VAE of its own.
VAES = {
    "AutoencoderKLLTX2Video": "lightning_video.backbones.ltx2.vae.Ltx2Vae",
    "AutoencoderKLWan": "lightning_video.backbones.codec.VaeKind",
    "VQModel": "lightning_video.backbones.codec.VaeKind",
}
_KINDS = BACKBONES | VAES


class Conditions(NamedTuple):
    """What a transformer is given besides the noisy latents and their noise level."""

    text: Text
    history: TieredHistory | None = None
    picture: Picture | None = None
    fps: float | None = None  # the video's frame rate, for a model whose positions are in seconds
    end: Tensor | None = None  # the noise level that a flow map jumps to


class Expert(NamedTuple):
    """One of several transformers, and the noise levels that it serves."""

    folder: str  # in a diffusers pipeline
    lowest: float
    below: float


class StockSampler(NamedTuple):
    """The diffusers pipeline, scheduler and arguments that sample as one of our samplers does."""

    pipeline: Any  # the class
    flags: dict[str, Any]  # arguments of its constructor
    scheduler: Any
    arguments: dict[str, Any]  # arguments of its call
    # Arguments of the scheduler's `set_timesteps` that the pipeline does not pass, and that no folder can hold.
    levels: dict[str, list[float]] | None = None
    components: tuple[str, ...] = ()  # components that we never run, copied from the codec's pipeline
    setup: str = ""  # lines that the card's program runs on `pipeline` before it samples
    notes: tuple[str, ...] = ()  # paragraphs for the card


class NetworkKind:
    """The hooks that the engine calls for any class of network. By default, a network loads and runs as it is."""

    has_lean_pass: ClassVar[bool] = False  # a faster forward, which also takes a `Plan`

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def in_pipeline(self, index: Mapping[str, Any], folders: set[str]) -> dict[str, Any]:
        """Return the config, completed from its pipeline's `model_index.json` and transformer folders."""
        return dict(self.config)

    def extra_config(self) -> dict[str, Any]:
        """Return the settings that a run must record, but that the class's constructor does not take."""
        return {}

    def build(self, stock: Callable[[], nn.Module]) -> nn.Module:
        """Build the network with `stock`, and add whatever `extra_config` describes."""
        return stock()

    @property
    def experts(self) -> dict[str, Expert]:
        """The experts by name, from high noise to low. Empty where one network serves all noise levels."""
        return {}

    def adopt(self, stored: "Stored") -> "Stored":
        """Convert weights, which may be those of a related class, to this class's config and tensor names."""
        return stored

    def prepare(self, network: nn.Module, lean: bool) -> None:
        """Change how the network runs, but none of its modules or weights."""

    def trains(self, name: str) -> bool:
        """Whether this tensor or layer may change at all, in full or through a LoRA."""
        return True

    def adapted(self, lora: "Lora", network: nn.Module) -> list[str]:
        """List the layers that get this LoRA."""
        return lora.layers(network, self.trains)

    def trainer_checkpoint(self, path: str) -> tuple["Readers", float, dict[str, Any]]:
        """Read a checkpoint of the model's original trainer. Return its adapter, scale and config changes."""
        raise UserError("checkpoint_path is for Helios transformers; remove it")


class Backbone(NetworkKind, ABC):
    """One family of rectified-flow video transformers, on its stock diffusers class."""

    network_class: ClassVar[Any]
    lora_loader: ClassVar[Any]  # a stock pipeline class whose `load_lora_weights` suits the network
    patch: ClassVar[int] = PATCH  # latent positions along each side of a token
    blocks: ClassVar[str] = "blocks"  # the attribute that holds the blocks; each returns video tokens, alone or first
    comfyui_shifts: ClassVar[bool] = True  # whether ComfyUI sets this model's shift with `ModelSamplingSD3`

    @property
    def takes(self) -> frozenset[str]:
        """The fields of `Conditions` that it reads. Any other is refused."""
        return frozenset({"text"})

    @property
    def channels(self) -> int:
        """The number of channels in the latents."""
        return int(self.config["in_channels"])

    @property
    def width(self) -> int:
        """The number of channels in a token."""
        return int(self.config["num_attention_heads"] * self.config["attention_head_dim"])

    @property
    def text_width(self) -> int:
        return int(self.config["text_dim"])

    @property
    def text_length(self) -> int | None:
        """The text length that the model requires, or None if any will do."""
        return None

    @property
    def picture_is_first_frame(self) -> bool:
        """Whether a picture takes the place of the first latent frame, which is then neither noised nor scored."""
        return False

    @property
    def boundary(self) -> float | None:
        """The noise level below which the last of its experts takes over."""
        return min((expert.below for expert in self.experts.values()), default=None)

    def defaults(self) -> dict[str, Any]:
        """Return this model's default settings, which configs read as `${from_weights:model.<name>,<otherwise>}`.

        `negative_prompt`, `max_sequence_length` and `num_latent_frames_per_chunk` take the place of Wan's.
        """
        return {}

    def scheduler_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Translate a scheduler's config into `FlowSampler` settings, if this family uses it in its own way."""
        return {}

    def one_expert(self) -> "Backbone":
        """Return the backbone of a single one of its `experts`."""
        return self

    def pictures(self, codec: "FrozenCodec", image_encoder: "FrozenImageEncoder") -> "FirstFrame | None":
        """Return the encoder of the conditioning picture, or None if the model takes none."""
        from lightning_video.backbones.pictures import FirstFrame

        return FirstFrame(codec) if self.picture_is_first_frame else None

    def example_picture(self, latents: Tensor) -> Picture | None:
        """Make a dummy picture of the right shape for these latents, to estimate memory and to check exports."""
        if not self.picture_is_first_frame:
            return None
        return Picture(
            latents[:, :, :1], latents.new_empty(len(latents), 0), torch.ones(len(latents), dtype=torch.bool)
        )

    @abstractmethod
    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        """Predict noise - clean for `[B, C, T, h, w]` latents. `call` takes the stock network's arguments."""

    def sampler(self, sampler: Sampler) -> Sampler:
        """Adapt `sampler` to the noise levels of this family's scheduler. Validation and exports both use it."""
        if getattr(sampler, "guidance_low", None) and not self.experts:
            raise UserError("sampler.guidance_low is for a model with two experts; remove it")
        if isinstance(shift := getattr(sampler, "shift", None), DynamicShift) and shift.patch != self.patch:
            raise UserError(f"sampler.shift would miscount this model's tokens; set its patch={self.patch}")
        return sampler

    @abstractmethod
    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        """Return how stock diffusers reproduces `sampler` on latents of this shape, or raise a `UserError`."""

    def stock_arguments(self, window: HistoryWindow, fps: float) -> dict[str, Any]:
        """Return the pipeline's further call arguments, which do not depend on the sampler."""
        return {}

    @abstractmethod
    def comfyui_name(self, layer: str) -> str:
        """Return the name under which ComfyUI looks for a layer's LoRA."""

    def diffusers_name(self, original: str) -> str:
        """Return the name of a tensor that ComfyUI and the model's original code call `original`."""
        return original

    def without_history(self) -> "Backbone":
        """Return the backbone that a model is exported as, if it was trained without history."""
        return self


def kind_of(config: Mapping[str, Any]) -> NetworkKind:
    path = _KINDS.get(config.get("_class_name", ""))
    return NetworkKind(config) if path is None else pkgutil.resolve_name(path)(config)


def backbone_of(config: Mapping[str, Any]) -> Backbone:
    if not isinstance(kind := kind_of(config), Backbone):
        raise UserError(f"this holds a {config.get('_class_name')}; give a {' or '.join(BACKBONES)}")
    return kind
