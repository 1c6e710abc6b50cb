"""A network of the user's own, which is given as an `nn.Module`."""

import copy
from pathlib import Path
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_video.core.errors import UserError


def _check(module: nn.Module) -> None:
    name, tensors = type(module).__name__, module.state_dict(keep_vars=True)
    if not any(True for _ in module.parameters()):
        raise UserError(f"{name} has no parameters; call it in losses, with no role")
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UserError(f"{name}.{key} is no tensor with values; give a module whose weights exist")
    if len(set(map(id, tensors.values()))) < len(tensors):
        raise UserError(f"{name} holds one tensor under two names, which cannot be sharded; untie them")
    for key, layer in module.named_modules():
        if isinstance(layer, BaseTunerLayer):
            raise UserError(f"{name}.{key} has a peft adapter, which a role would switch off; merge it first")
        if isinstance(layer, _BatchNorm) and not (layer.affine and layer.track_running_stats and layer.momentum):
            raise UserError(f"{name}.{key} is a BatchNorm without weights, statistics or momentum; give it all three")


class OwnNetwork:
    """The `Architecture` of a user's module, which supplies the starting weights and is never changed."""

    def __init__(self, module: nn.Module) -> None:
        _check(module)
        self.module = module

    def config(self) -> dict[str, Any]:
        """Name the class by its full path, so that no backbone mistakes it for one of its own."""
        return {"_class_name": f"{type(self.module).__module__}.{type(self.module).__qualname__}"}

    def build(self) -> nn.Module:
        """Return a copy of the module with its parameters on the meta device."""
        on_meta = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in self.module.parameters()}
        return copy.deepcopy(self.module, on_meta)

    def state(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.module.state_dict().items()}

    def save(self, folder: Path, state: dict[str, Tensor]) -> None:
        """Save `state` with the module's `save_pretrained` if it has one, and otherwise as safetensors."""
        network: Any = self.build()
        network.load_state_dict(state, assign=True)
        if hasattr(network, "save_pretrained"):
            network.save_pretrained(folder)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / "model.safetensors")


def as_architecture(model: Any) -> Any:
    return OwnNetwork(model) if isinstance(model, nn.Module) else model
