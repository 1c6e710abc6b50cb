"""`Backbone`: what a family of video transformers implements, so that every latent regime can train and export it."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor, nn

from lightning_video.core.batches import Text
from lightning_video.core.errors import UserError
from lightning_video.diffusion.history import HistoryWindow, TieredHistory
from lightning_video.diffusion.samplers import Sampler

if TYPE_CHECKING:
    from lightning_video.backbones.stored import Readers, Stored

# By the name of the network's class, which is `_class_name` in its config. A new backbone adds its line here.
BACKBONES = {
    "HeliosTransformer3DModel": "lightning_video.backbones.helios.backbone.HeliosBackbone",
    "WanTransformer3DModel": "lightning_video.backbones.wan.backbone.WanBackbone",
}
_KINDS = BACKBONES | dict.fromkeys(["AutoencoderKLWan", "VQModel"], "lightning_video.backbones.codec.VaeKind")


class Conditions(NamedTuple):
    """What a transformer is given besides the noisy latents and their noise level."""

    text: Text
    history: TieredHistory | None = None


class StockSampler(NamedTuple):
    """The diffusers pipeline, scheduler and arguments that sample as one of our samplers does."""

    pipeline: Any  # the class
    flags: dict[str, Any]  # arguments of its constructor
    scheduler: Any
    arguments: dict[str, Any]  # arguments of its call
    # Arguments of the scheduler's `set_timesteps` that the pipeline does not pass, and that no folder can hold.
    levels: dict[str, list[float]] | None = None


class NetworkKind:
    """What the engine asks about any class of network. By default a network loads and runs as it is."""

    has_lean_pass: ClassVar[bool] = False  # a faster forward, which also takes a `Plan`

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def extra_config(self) -> dict[str, Any]:
        """The settings that a run must record, but that the class's constructor does not take."""
        return {}

    def extend(self, network: nn.Module) -> None:
        """Add the layers that `extra_config` asks for to a new network."""

    def adopt(self, stored: "Stored") -> "Stored":
        """Give weights the config and tensor names of this class. They may be those of a related class."""
        return stored

    def prepare(self, network: nn.Module, lean: bool) -> None:
        """Change how the network runs, but none of its modules or weights."""

    def trainer_checkpoint(self, path: str) -> tuple["Readers", float, dict[str, Any]]:
        """Read a checkpoint of the model's own trainer: its adapter, that one's scale, and its changes of config."""
        raise UserError("checkpoint_path is for Helios transformers; remove it")


class Backbone(NetworkKind, ABC):
    """One family of rectified-flow video transformers, on its stock diffusers class."""

    network_class: ClassVar[Any]
    lora_loader: ClassVar[Any]  # a stock pipeline class whose `load_lora_weights` suits the network
    takes: ClassVar[frozenset[str]]  # the fields of `Conditions` that it reads; any other is refused
    patch: ClassVar[int] = 2  # latent positions along each side of a token

    @property
    def width(self) -> int:
        """The number of channels in a token."""
        return int(self.config["num_attention_heads"] * self.config["attention_head_dim"])

    @abstractmethod
    def velocity(self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        """Predict noise - clean for `[B, C, T, h, w]` latents. `call` takes the stock network's arguments."""

    def sampler(self, sampler: Sampler) -> Sampler:
        """The same settings on the noise levels of this family's scheduler. Validation and exports both use it."""
        return sampler

    @abstractmethod
    def stock_sampler(self, sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
        """How stock diffusers reproduces `sampler` on latents of this shape, or a `UserError`."""

    def stock_arguments(self, window: HistoryWindow) -> dict[str, Any]:
        """Further arguments of the pipeline's call, which do not depend on the sampler."""
        return {}

    @abstractmethod
    def comfyui_name(self, layer: str) -> str:
        """The name under which ComfyUI looks for a layer's LoRA."""

    def without_history(self) -> "Backbone":
        """The backbone that a model is exported as, if it was trained without history."""
        return self


def kind_of(config: Mapping[str, Any]) -> NetworkKind:
    path = _KINDS.get(config.get("_class_name", ""))
    return NetworkKind(config) if path is None else pkgutil.resolve_name(path)(config)


def backbone_of(config: Mapping[str, Any]) -> Backbone:
    if not isinstance(kind := kind_of(config), Backbone):
        raise UserError(f"this holds a {config.get('_class_name')}; give a {' or '.join(BACKBONES)}")
    return kind
