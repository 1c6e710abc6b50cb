"""One network's part in a regime: its architecture, starting weights, what trains and how."""

import dataclasses
from typing import Annotated, Any, Literal

import numpy as np
from diffusers.models import attention_dispatch
from pydantic import BeforeValidator, Field

from lightning_video.backbones.architecture import Architecture, Stock, class_of
from lightning_video.backbones.base import kind_of
from lightning_video.backbones.history_attention import HistoryAttention
from lightning_video.backbones.loras import frozen_patches
from lightning_video.backbones.own import OwnNetwork, as_architecture
from lightning_video.backbones.recompute import Budget, Plan, Recompute
from lightning_video.backbones.stored import Stored, canonical, open_start, read_config
from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.option import Location, Whole, option
from lightning_video.engine.optim import Optim
from lightning_video.weights.lora import Lora, LoraFiles
from lightning_video.weights.patch import Patch


def _check_backend(name: str) -> None:
    if name not in (known := [backend.value for backend in attention_dispatch.AttentionBackendName]):
        raise UserError(f"attention_backend={name} is not one of diffusers'; {suggestion(name, known)}")
    try:
        attention_dispatch._check_attention_backend_requirements(attention_dispatch.AttentionBackendName(name))
    except (RuntimeError, ImportError) as error:
        raise UserError(f"attention_backend={name} cannot be used here: {error}") from error


@option
class Ema:
    """A moving average of what the role trains. Validation, `generate` and `export` use it."""

    # the share that the average keeps at each update, once it has warmed up
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.99
    start: Whole = 0  # until this step the average is a plain copy

    def rate(self, updates: int) -> float:
        """Return the EMA decay after `updates` updates since `start`. It warms up from 0."""
        return min(self.decay, (1 + updates) / (10 + updates)) if updates > 0 else 0.0


@option
class PowerEma:
    """A moving average whose span grows with the run (Karras et al., 2024), in place of `Ema`."""

    width: Annotated[float, Field(gt=0, lt=0.28)] = 0.1  # the spread of its weights, as a share of the run so far
    start: Whole = 0  # until this step the average is a plain copy

    @property
    def exponent(self) -> float:
        return float(np.roots([1, 7, 16 - self.width**-2, 12 - self.width**-2]).real.max())

    def rate(self, updates: int) -> float:
        return float((updates / (updates + 1)) ** (self.exponent + 1)) if updates > 0 else 0.0


@option
class Role:
    """One network in a regime: its architecture or starting weights, what trains and how."""

    # An architecture, or any nn.Module in a regime of your own. By default, the one that the weights were saved with.
    model: Annotated[Architecture | None, BeforeValidator(as_architecture)] = None
    weights: Location | None = None  # a run directory, a diffusers folder, a Hub id or starter:<name>; random if absent
    lora: Lora | None = None  # train an adapter instead of the weights
    base_loras: LoraFiles = ()  # LoRA files that are merged into `weights`, and stay out of an exported LoRA
    optim: Optim | None = None  # frozen if absent
    ema: Ema | PowerEma | None = None
    # Gradient checkpointing. true takes least memory, auto also uses what a GPU has free, and {keep_gb: ...} a budget.
    recompute: bool | Literal["auto"] | Recompute = False
    compile: bool = False  # run a Wan or Helios transformer's blocks through torch.compile
    # The dtype of frozen weights; trained ones are fp32. float8 and int4 are for the blocks' linear layers.
    frozen_dtype: Literal["float32", "bfloat16", "float8", "int4"] = "float32"
    checkpoint_path: Location | None = None  # a two-file checkpoint of Helios's trainer, merged into `weights`
    attention: HistoryAttention | None = None
    attention_backend: str | None = None  # one of diffusers', such as flash or xformers
    offload: bool = False  # keep the blocks' frozen weights, and their inputs for recompute, in host memory
    lean: bool = True  # use the backbone's faster forward pass, where it has one; false runs diffusers' own

    def __post_init__(self) -> None:
        if self.weights is None and self.model is None:
            raise UserError("there is neither a model nor weights; set one of them")
        if self.own is not None:
            self._check_own(self.own)
        elif self.weights is None and self.shares_base:
            raise UserError("weights=null would leave a frozen network random; give weights, or train it in full")
        if self.optim is None and (self.lora or self.ema or self.recompute):
            raise UserError("lora, ema and recompute need a role that trains; give it an optim, or remove them")
        if self.checkpoint_path is not None and self.weights is None:
            raise UserError("checkpoint_path holds only what training changed; give its base as weights")
        if self.base_loras and self.weights is None:
            raise UserError("base_loras hold only changes to a model; give that model as weights")
        if self.optim is None and self.attention is not None and self.attention.trained:
            raise UserError("attention adds tensors that need training; give the role an optim, or remove them")
        checkpoints_all = self.recompute in (True, "auto")
        if self.offload and not (self.shares_base and (self.optim is None or checkpoints_all)):
            raise UserError(
                "offload needs a frozen role, or a lora with recompute=true; set those, or offload=false "
                "(it is on by default for the largest models)"
            )
        if self.is_quantised and self.lora and not checkpoints_all:
            raise UserError(f"frozen_dtype={self.frozen_dtype} needs gradient checkpointing; set recompute=true")
        if self.is_quantised and self.compile:
            raise UserError(
                f"compiled blocks cannot widen {self.frozen_dtype} weights; remove compile, or use bfloat16"
            )
        if self.attention_backend is not None:
            _check_backend(self.attention_backend)
        if not self.shares_base and self.frozen_dtype != "float32":
            raise UserError("frozen_dtype is for a frozen role or the base of a lora, and this is neither; remove it")

    def _check_own(self, own: OwnNetwork) -> None:
        name, asked = type(own.module).__name__, {f"frozen_dtype={self.frozen_dtype}": self.is_quantised}
        asked |= {
            key: bool(getattr(self, key)) for key in ("lora", "base_loras", "offload", "attention", "checkpoint_path")
        }
        if unused := [key for key, is_set in asked.items() if is_set]:
            raise UserError(f"{unused[0]} is not for a module of your own, such as this {name}; remove it")
        if self.recompute and not getattr(own.module, "_supports_gradient_checkpointing", False):
            raise UserError(f"recompute needs diffusers' gradient checkpointing, which {name} lacks; remove it")
        if self.optim is not None and not any(parameter.requires_grad for parameter in own.module.parameters()):
            raise UserError(f"no parameter of {name} requires a gradient; unfreeze some, or remove optim")

    @property
    def own(self) -> OwnNetwork | None:
        """The model, if it is a module of the user's own."""
        return self.model if isinstance(self.model, OwnNetwork) else None

    @property
    def is_quantised(self) -> bool:
        return self.frozen_dtype in ("float8", "int4")

    @property
    def shares_base(self) -> bool:
        """Whether the weights stay frozen, so that other roles can use the same copy."""
        return self.optim is None or self.lora is not None

    @property
    def full(self) -> tuple[str, ...]:
        """The name endings of the layers that train in full beside an adapter."""
        return self.lora.full + (self.attention.trained if self.attention else ()) if self.lora else ()

    @property
    def base_weights_key(self) -> Any:
        """Roles with an equal value can use one copy of their weights. None is for a role that changes them."""
        if not self.shares_base or self.full or self.own:
            return None
        how = (self.frozen_dtype, self.checkpoint_path, self.attention, self.attention_backend, self.offload, self.lean)
        return canonical(self.weights or ""), *how, *((patch.file, patch.continued) for patch in self.patches())

    def patches(self) -> list[Patch]:
        """Return what LoRA files add to the starting weights. Only their headers are read."""
        if not (self.base_loras or (self.lora and self.lora.weights)):
            return []
        config = self.model.config() if self.model else read_config(self.weights or "", "transformer")
        return frozen_patches(self.base_loras, self.lora, config)

    def for_inference(self, weights: str, apart: bool = False, has_room: bool = False) -> "Role":
        """Return the role that loads the run at `weights` for sampling.

        Rounding merged weights would lose much of a small adapter, so on a bf16 base it stays `apart`. A quantised base
        runs in bf16 instead, and is offloaded unless the device `has_room`.
        """
        if self.frozen_dtype == "float32" and apart:
            return dataclasses.replace(self, ema=None, compile=False)
        if self.frozen_dtype == "float32":
            return Role(model=self.own, weights=weights, offload=self.offload, lean=self.lean)
        offload = self.offload or (self.is_quantised and not has_room)
        return dataclasses.replace(self, ema=None, compile=False, frozen_dtype="bfloat16", offload=offload)

    def trains(self, name: str) -> bool:
        """Whether this tensor of a network without an adapter trains. Checkpoints hold the others too."""
        return self.own is None or self.own.module.get_parameter(name).requires_grad

    def plan(self) -> Plan:
        """Return the recompute and compile settings for the lean pass."""
        exact_padding, resident = not (self.lora and self.lora.dropout), not (self.offload or self.is_quantised)
        return Plan(Budget(self.recompute), self.compile, exact_padding, resident)

    def start(self, part: str) -> Stored:
        assert self.weights is not None
        config = self.model.config() if self.model else None
        return open_start(self.weights, part, self.checkpoint_path, config, self.patches())

    def architecture(self, part: str) -> Architecture:
        """Return the network's architecture, from configs alone. `part` is its folder in a diffusers pipeline."""
        plain = self._plain(part)
        has_lean_pass = kind_of(plain.config()).has_lean_pass
        if (self.compile or isinstance(self.recompute, Recompute)) and not (has_lean_pass and self.lean):
            raise UserError("compile and recompute.keep_gb need the lean pass of Wan or Helios; remove them")
        if not (self.lean or has_lean_pass):
            raise UserError("lean=false has no effect on a network that has no lean pass; remove it")
        if self.checkpoint_path is None and self.attention is None:
            return plain
        if part != "transformer":
            raise UserError("checkpoint_path and attention are for Helios transformers; remove them")
        config = plain.config()
        if self.checkpoint_path is not None:
            config |= kind_of(config).trainer_checkpoint(self.checkpoint_path)[2]
        return Stock(config if self.attention is None else self.attention.changed(config), part)

    def _plain(self, part: str) -> Architecture:
        if self.weights is None:
            assert self.model is not None
            if "_class_name" in (config := self.model.config()) and self.own is None:
                class_of(config, part)
            return self.model
        stored = read_config(self.weights, part)
        if self.model is None:
            return Stock(stored, part)
        if self.own is not None:  # its tensors' names and shapes are checked as they load
            return self.own
        stored = kind_of(self.model.config()).adopt(Stored(stored, {})).config
        for name, value in self.model.config().items():
            if not name.startswith("latents_") and stored.get(name, value) != value:
                raise UserError(f"the model has {name}={value}, but the weights have {stored[name]}; remove the model")
        return self.model
