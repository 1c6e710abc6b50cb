"""The Perceiver encoder's initial weights, which of them train, and their learning rates."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from lightning_video.backbones.architecture import Architecture, Stock
from lightning_video.backbones.stored import Stored
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, NonNegative, Positive, Probability, option
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.methods.perceiver.mae import FromMae
from lightning_video.methods.perceiver.options import PART, PromptTuning
from lightning_video.methods.perceiver.vocabulary import with_own_tokenizer

_NORM = re.compile(r"(^|\.)ln(\d|_\w+)\.")  # does not match a gate's LayerNorm
_TEMPORAL = "embedding.temporal_table"


def _fields(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}


@option
class LayerwiseOptim(Optim):
    """An optimizer with layer-wise learning-rate decay, and a rate and weight decay for each kind of parameter."""

    layer_decay: Probability = 1.0  # each block learns at this share of the rate of the next
    min_lr: NonNegative = 0.0  # the floor of `layer_decay`, and of the falling rate after warm-up
    milestones: tuple[Count, ...] = ()  # updates at which the rate is multiplied by `milestone_factor`
    milestone_factor: Positive = 0.1  # multiplies the learning rate at each of `milestones`
    bias_lr_factor: Positive = 1.0  # multiplies the learning rate of biases and other vectors
    gate_lr_factor: Positive = 1.0  # multiplies the learning rate of the gates' matrices
    bias_decay: NonNegative = 0.0  # the weight decay of biases
    norm_decay: NonNegative = 0.0  # the weight decay of LayerNorms
    embedding_decay: NonNegative = 0.0  # the weight decay of embedding tables, and of shallow and deep prompts
    gate_decay: NonNegative = 0.0  # the weight decay of the gates' matrices

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind in ("prodigy", "muon_moebius"):
            raise UserError(f"kind={self.kind} cannot give each layer its own rate here; use adamw or muon")
        if self.min_lr > self.lr:
            raise UserError(f"min_lr={self.min_lr} is above lr={self.lr}; lower it")

    def rate(self, updates: int) -> float:
        rate = super().rate(updates) * self.milestone_factor ** sum(updates >= each for each in self.milestones)
        return rate if updates < self.warmup else max(rate, self.min_lr)

    def _factor_and_decay(self, name: str, ndim: int) -> tuple[float, float]:
        """Return a parameter's learning-rate factor and weight decay."""
        if name.endswith(("log_scale", "gamma1", "gamma2", "similarity_prompt")):
            return 1.0, 0.0
        if name.endswith(("_gate.embed.weight", "_gate.router.weight")):
            return self.gate_lr_factor, self.gate_decay
        if name.endswith(("_table", "text_type", "input_prompt", "target_prompt")):
            return 1.0, self.embedding_decay
        if _NORM.search(name) or "_gate.ln." in name:
            return 1.0, self.norm_decay
        return (self.bias_lr_factor, self.bias_decay) if ndim == 1 else (1.0, self.weight_decay)

    def groups(self, parameters: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
        depths = {name: int(name.split(".")[1]) + 1 for name in parameters if name.startswith("blocks.")}
        head, grouped = max(depths.values()) + 1, defaultdict(list)
        for name, parameter in parameters.items():
            ndim = len(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 has flattened it
            factor, decay = self._factor_and_decay(name, ndim)
            factor *= self.layer_decay ** (head - depths.get(name, 0 if name.startswith("embedding.") else head))
            muon = (
                self.kind == "muon" and ndim == 2 and name.endswith(".weight") and not re.search("_gate|_prompt", name)
            )
            factor *= 1 if muon else self.adamw_lr_factor
            grouped[max(factor, self.min_lr / self.lr), decay, muon].append(parameter)
        shared = {"betas": self.betas, "eps": self.eps}
        return [
            {"params": each, "lr": self.lr * factor, "lr_factor": factor, "weight_decay": decay, "muon": muon, **shared}
            for (factor, decay, muon), each in grouped.items()
        ]


@option
class PerceiverRole(Role):
    """The Perceiver encoder, which may differ from its starting weights in prompts, size and frames."""

    optim: LayerwiseOptim | Optim | None = None  # how it is trained
    prompts: PromptTuning | None = None  # add these, and train only them and the LayerNorms
    size: Count | None = None  # fine-tune at this frame size instead of the weights'
    positions: Literal["scaled", "bilinear"] = "scaled"  # how the spatial table follows `size`
    frames: Count | None = None  # resize the temporal table to this many frames
    window: Annotated[int, Field(ge=2)] | None = None  # replaces the model's; on a folder, by default a view's span
    reset_temperatures: bool = False  # reinitialise the temperatures instead of loading them
    mae_path: Location | None = None  # a masked autoencoder's checkpoint, from which a new model's blocks start

    def __post_init__(self) -> None:
        for name in ("lora", "checkpoint_path", "attention", "attention_backend"):
            if getattr(self, name) is not None:
                raise UserError(f"{name} is not for this encoder; remove it. For light tuning there are prompts")
        super().__post_init__()
        if self.weights is None and (self.prompts or self.reset_temperatures):
            raise UserError("prompts and reset_temperatures change a trained encoder; give weights, or remove them")
        if self.weights is not None and self.mae_path is not None:
            raise UserError("weights and mae_path exclude each other; remove one")

    @classmethod
    def of(cls, role: Role) -> Self:
        """Convert a plain `Role` and `Optim`, with defaults for the fields that they lack."""
        fields = _fields(role)
        fields["optim"] = role.optim and LayerwiseOptim(**_fields(role.optim))
        return cls(**fields)

    def _resized(self, config: dict[str, Any]) -> dict[str, Any]:
        old, patch = config["size"], config["patch"]
        if self.size is None or self.size == old:
            return {}
        if self.size % patch:
            raise UserError(f"size={self.size} must be a multiple of the patch's side, {patch}")
        if self.positions == "bilinear" or config["position_grid"]:
            return {"size": self.size, "position_grid": config["position_grid"] or old // patch}
        return {"size": self.size, "position_scale": config["position_scale"] * old / self.size}

    def architecture(self, part: str) -> Architecture:
        config = with_own_tokenizer(self._plain(part).config(), self.weights)
        config |= self._resized(config) | {"frames": self.frames or config["frames"]}
        config["window"] = self.window or config["window"]
        if self.prompts is not None:
            if config["prompts"] not in (None, prompts := dataclasses.asdict(self.prompts)):
                raise UserError(f"{self.weights} has other prompts already; give the weights that it was tuned from")
            config["prompts"] = prompts
        return Stock(config, part) if self.mae_path is None else FromMae(config, absolute(self.mae_path))

    def start(self, part: str) -> Stored:
        """Load the weights, initialise new prompts, and resize the temporal table if needed."""
        stored, architecture = super().start(part), self.architecture(part)
        config, new = architecture.config(), {}
        new_prompts = config["prompts"] != stored.config.get("prompts")
        if new_prompts or self.reset_temperatures:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed_of("prompts"))
                fresh = architecture.build().state_dict()
            new = {name: value for name, value in fresh.items() if new_prompts and "_prompt" in name}
            new |= {"log_scale": fresh["log_scale"]} if self.reset_temperatures else {}
        if config["frames"] != stored.config["frames"]:
            new[_TEMPORAL] = F.interpolate(
                stored.tensors[_TEMPORAL]().float().T[None], config["frames"], mode="linear"
            )[0].T.contiguous()
        return Stored(config, {**stored.tensors, **{name: partial(torch.as_tensor, v) for name, v in new.items()}})

    def trains(self, name: str) -> bool:
        if self.prompts is not None:
            return "_prompt" in name or bool(_NORM.search(name))
        return name != "log_scale" or bool(self._plain(PART).config()["learn_temperature"])
