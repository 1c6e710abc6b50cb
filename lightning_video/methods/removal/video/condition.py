"""The conditioning that makes a video transformer a remover. It is a separate module, so stock names are kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from lightning_video.backbones.stored import Stored, open_weights, record_of, root_of
from lightning_video.core.checkpoint_file import RECORD, check_format, whole
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.methods.removal.video.holes import MASK_CHANNELS

PART = "condition"  # its folder in an export
FORMAT = 1


class RemovalCondition(ModelMixin, ConfigMixin):
    """A zero-initialised convolution that adds to the patch embedding, and learned tokens in place of text.

    Args:
        num_embeddings: The first half of the tokens ask for background, and the second half for an object.
        knows_foreground: Whether the second half was ever trained, without which guidance means nothing.
    """

    @register_to_config
    def __init__(
        self,
        in_channels: int = 16,
        width: int = 5120,
        patch_size: tuple[int, int, int] = (1, 2, 2),
        text_dim: int = 4096,
        num_embeddings: int = 20,
        knows_foreground: bool = False,
        format: int = FORMAT,
    ) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv3d(MASK_CHANNELS + in_channels, width, patch_size, patch_size, bias=False)
        nn.init.zeros_(self.patch_embedding.weight)
        self.embedding_layer = nn.Embedding(num_embeddings, text_dim)

    def forward(self, condition: Tensor, foreground: Tensor) -> tuple[Tensor, Tensor]:
        """Return the patch embedding's addend and the context. `condition` is the mask channels, then the latents."""
        half = self.embedding_layer.num_embeddings // 2
        ids = half * foreground[:, None] + torch.arange(half, device=foreground.device)
        return self.patch_embedding(condition), self.embedding_layer(ids)


def condition_config(transformer: Mapping[str, Any], num_embeddings: int, knows_foreground: bool) -> dict[str, Any]:
    """The config of a `RemovalCondition` that fits a transformer with this config."""
    return {
        "in_channels": transformer["in_channels"],
        "width": transformer["num_attention_heads"] * transformer["attention_head_dim"],
        "patch_size": list(transformer["patch_size"]),
        "text_dim": transformer["text_dim"],
        "num_embeddings": num_embeddings,
        "knows_foreground": knows_foreground,
        "format": FORMAT,
    }


def stored_condition(source: str | None) -> Stored | None:
    """The condition's weights in a removal run or its export, or None for any other source."""
    if source is None:
        return None
    if (record := record_of(source)) is not None:
        if "heads" not in record:
            return None
        checkpoint = (run := RunDir.open(source)).checkpoint()
        heads, state = checkpoint[RECORD]["heads"], checkpoint["state_dict"]
        keys = heads["live_tensors" if run.live else "tensors"]
        stored = Stored(
            heads["config"], {name: partial(whole, state[key]) for name, key in keys.items() if key in state}
        )
    elif (root_of(source, [f"{PART}/*"]) / PART).is_dir():
        stored = open_weights(source, PART)
    else:
        return None
    check_format(stored.config.get("format"), FORMAT, f"the condition in {source}")
    return stored


def build_condition(config: Mapping[str, Any], stored: Stored | None, trains: bool) -> nn.Module:
    module = RemovalCondition(**{key: value for key, value in config.items() if key[0] != "_"})
    for name, parameter in module.named_parameters() if stored else ():
        if not parameter.is_meta:
            assert stored is not None
            if name not in stored.tensors or (value := stored.tensors[name]()).shape != parameter.shape:
                raise UserError(f"the condition's {name} is missing or of another shape; give a complete export")
            parameter.detach().copy_(value)
    return module.requires_grad_(trains)


@contextmanager
def added_to_patches(network: nn.Module, extra: Tensor) -> Iterator[None]:
    """Add `extra` to the patch embedding. Raising `in_channels` would also widen Helios's history convolutions."""
    layer = network.get_submodule("patch_embedding")
    with layer.register_forward_hook(lambda module, inputs, patches: patches + extra.to(patches.dtype)):
        yield
