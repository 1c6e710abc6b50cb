"""Reading other programs' LoRA files, in the layouts of diffusers, ComfyUI and kohya, for a given transformer.

diffusers' LoRA converters drop the differences of norms and need every layer of every block, so the names go through
its converters of whole models.
"""

import dataclasses
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from lightning_video.backbones.architecture import Stock, build_on_meta
from lightning_video.backbones.base import Backbone, backbone_of, kind_of
from lightning_video.backbones.wan.names import original_name
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.weights.lora import Lora, LoraFile, belongs
from lightning_video.weights.patch import Difference, Factors, Patch
from lightning_video.weights.shards import read_file
from lightning_video.weights.spaced import InFile

_KEY = re.compile(
    r"(?P<prefix>transformer\.|(model\.)?diffusion_model\.|lora_unet_|)(?P<stem>.+?)\."
    r"((?P<down>lora_A|lora[._]down)(\.default)?\.weight|(?P<up>lora_B|lora[._]up)(\.default)?\.weight"
    r"|(?P<bias>lora_B\.bias)|(?P<plain>alpha|diff|diff_b|diff_m))"
)
_CHANGED = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}
_EXPERT = re.compile(r"(?i)(?<![a-z])(high|low)(?:noise)?(?![a-z])|(?-i:(High|Low))Noise")

Shapes = Mapping[str, tuple[int, ...]]


@functools.lru_cache(4)
def _shapes(config: str) -> Shapes:
    state = build_on_meta(Stock(json.loads(config), "transformer")).state_dict()
    return {name: tuple(value.shape) for name, value in state.items()}


def _shape(read: InFile) -> tuple[int, ...]:
    return tuple(read.file.handle.get_slice(read.name).get_shape())


class _Names:
    """Finds the tensor of one transformer that a file's key belongs to."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.shapes = backbone, _shapes(json.dumps(dict(backbone.config), sort_keys=True))
        self.dotted: dict[str, str] = {}  # kohya writes underscores for dots
        for layer in (name.removesuffix(".weight") for name in self.shapes if name.endswith(".weight")):
            self.dotted[layer.replace(".", "_")] = layer
            for naming in (original_name, backbone.comfyui_name):  # ComfyUI lacks some models that descend from Wan
                with suppress(UserError):
                    original = naming(layer)
                    self.dotted[original.replace(".", "_")] = original

    def find(self, stem: str, ending: str, read: InFile) -> str:
        stem = self.dotted.get(stem, stem)
        for name in (f"{stem}.{ending}", *[stem] * (ending == "weight")):
            for found in (name, self.backbone.diffusers_name(name)):
                if found in self.shapes:
                    return found
        raise UserError(f"its key {read.name} finds no layer in this model; give a LoRA that was made for this model")

    def check(self, name: str, shape: tuple[int, ...], read: InFile) -> None:
        if shape != self.shapes[name]:
            raise UserError(
                f"its key {read.name} is for a tensor of {list(shape)}, but this model's {name} is "
                f"{list(self.shapes[name])}; give a LoRA that was made for a model of this size"
            )


def _scale(parts: Mapping[str, InFile], layer: str, rank: int) -> float:
    """Return alpha / rank. Alpha is a tensor beside the factors, or in diffusers' metadata, or else the rank."""
    file = parts["down"].file
    try:
        if "alpha" in parts:
            return float(file.handle.get_tensor(parts["alpha"].name)) / rank
        stated = json.loads((file.handle.metadata() or {}).get("lora_adapter_metadata", "{}"))
        peft = {key.removeprefix("transformer."): value for key, value in stated.items()}
        alphas = peft.get("alpha_pattern") or {}
        alpha = alphas.get(get_pattern_key(alphas, layer), peft.get("lora_alpha", rank))
        return float(alpha / (math.sqrt(rank) if peft.get("use_rslora") else rank))
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"the alpha of {layer} cannot be read ({error}); download it again") from error


def _read(tensors: Mapping[str, InFile], names: _Names) -> tuple[dict[str, Factors], dict[str, Difference]]:
    layers: dict[str, dict[str, InFile]] = defaultdict(dict)
    factors, differences = dict[str, Factors](), dict[str, Difference]()
    for key, read in tensors.items():
        if (match := _KEY.fullmatch(key)) is None:
            raise UserError(
                f"its key {key} is no part of a plain LoRA; DoRA, LoKr and whole models cannot be used here"
            )
        kind = match["plain"] or next(name for name in ("down", "up", "bias") if match[name])
        name = names.find(match["stem"], _CHANGED.get(kind, "weight"), read)
        if kind in _CHANGED:
            names.check(name, _shape(read), read)
            stem = names.dotted.get(match["stem"], match["stem"])
            differences[name] = Difference(read, 1.0, f"diffusion_model.{stem}.{kind}")
        elif (first := layers[name.removesuffix(".weight")].setdefault(kind, read)) is not read:
            raise UserError(f"its keys {first.name} and {key} are for the same layer; give a file with one LoRA")
    for layer, parts in layers.items():
        if not parts.keys() >= {"down", "up"}:
            raise UserError(
                f"its key {next(iter(parts.values())).name} lacks its layer's two factors; download it again"
            )
        down, up = _shape(parts["down"]), _shape(parts["up"])
        if len(down) < 2 or not down[0] or math.prod(up[1:]) != down[0]:
            raise UserError(f"its keys {parts['down'].name} and {parts['up'].name} differ in rank; download it again")
        names.check(f"{layer}.weight", (up[0], *down[1:]), parts["down"])
        factors[layer] = Factors(parts["down"], parts["up"], scale := _scale(parts, layer, down[0]), down[0])
        if bias := parts.get("bias"):
            names.check(name := names.find(layer, "bias", bias), _shape(bias), bias)
            differences[name] = Difference(bias, scale, f"diffusion_model.{names.backbone.comfyui_name(layer)}.diff_b")
    return factors, differences


def _prefixes(file: LoraFile, tensor: InFile, backbone: Backbone) -> list[str]:
    """Return the prefix of each expert that a file is for. Both experts' files have the same keys."""
    if not backbone.experts:
        if file.expert is not None:
            raise UserError(f"expert={file.expert} is for a model with two experts; remove it")
        return [""]
    named = {(one or other).lower() for one, other in _EXPERT.findall(tensor.file.path.stem)}
    stated = (tensor.file.handle.metadata() or {}).get("expert")
    if (expert := file.expert or stated or (named.pop() if len(named) == 1 else None)) not in ("high", "low", "both"):
        raise UserError(
            "this model has two experts, and the file does not say which one it is for; put either high or low in its "
            "name, or in a list give it as {path: <file>, expert: high, low or both}"
        )
    return [f"{name}." for name in backbone.experts if expert in (name, "both")]


def files_in(file: LoraFile) -> list[Path]:
    """List the file, or those in a folder such as an export."""
    paths = sorted(path.glob("*.safetensors")) if (path := absolute(file.path)).is_dir() else [path]
    if not paths or not paths[0].is_file() or paths[0].suffix.lower() != ".safetensors":
        cause = "is no .safetensors file, and holds none" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}; give a LoRA file")
    return paths


def patch_of(file: LoraFile, config: Mapping[str, Any]) -> Patch:
    """Check a LoRA against a transformer's config, reading only the file's header and alphas."""
    backbone, factors, differences = backbone_of(config), dict[str, Factors](), dict[str, Difference]()
    names, filled = _Names(backbone.one_expert()), set[str]()
    for path in files_in(file):
        tensors = read_file(path)
        with about(str(path)):
            if not tensors:
                raise UserError("it holds no tensor; download it again")
            own, plain = _read(tensors, names)
            prefixes = _prefixes(file, next(iter(tensors.values())), backbone)
        if filled.intersection(prefixes):
            raise UserError(f"{path.parent} holds several LoRAs; name one of its files")
        for prefix in prefixes:
            filled.add(prefix)
            factors |= {prefix + name: each for name, each in own.items()}
            differences |= {prefix + name: each for name, each in plain.items()}
    return Patch(file, factors, differences).scaled(file.strength)


def _continued(lora: Lora | None, config: Mapping[str, Any]) -> list[Patch]:
    with about("lora.weights"):
        return [patch_of(file, config) for file in lora.files] if lora else []


def frozen_patches(base_loras: Iterable[LoraFile], lora: Lora | None, config: Mapping[str, Any]) -> list[Patch]:
    """Return what is merged into a role's starting weights: its base LoRAs, and what cannot train of `lora.weights`."""
    with about("base_loras"):
        patches = [patch_of(file, config) for file in base_loras]
    for patch in _continued(lora, config):
        fixed = {layer: each for layer, each in patch.factors.items() if not kind_of(config).trains(layer)}
        patches += [patch._replace(factors=fixed, continued=True)] * bool(fixed or patch.differences)
    return patches


class LoraStart(NamedTuple):
    """A role's adapter as it is built, and the factors that it starts from."""

    lora: Lora
    layers: list[str]
    factors: Mapping[str, Factors]

    @classmethod
    def of(cls, lora: Lora, network: nn.Module, config: Mapping[str, Any]) -> "LoraStart":
        """Add the layers of `lora.weights` to the targets, and raise the rank to the file's at the same scale."""
        kind, factors = kind_of(config), dict[str, Factors]()
        for patch in _continued(lora, config):
            for layer in (layer for layer in patch.factors if kind.trains(layer)):
                if layer in factors or belongs(layer, lora.exclude + lora.full):
                    cause = "as another of these files does" if layer in factors else "which this run does not adapt"
                    raise UserError(f"lora.weights: {patch.file.path} adapts {layer}, {cause}; give it in base_loras")
                factors[layer] = patch.factors[layer]
        if (rank := max((each.rank for each in factors.values()), default=0)) > lora.rank:
            lora = dataclasses.replace(lora, rank=rank, alpha=lora.scale * rank)
        return cls(lora, list(dict.fromkeys([*kind.adapted(lora, network), *factors])), factors)

    def value(self, name: str, shape: torch.Size) -> Tensor:
        """Return the start of `<layer>.lora_A` or `_B`. Ranks that a file lacks start as in a new adapter."""
        layer, _, side = name.rpartition(".")
        value = torch.randn(shape) / shape[0] if side == "lora_A" else torch.zeros(shape)
        if (given := self.factors.get(layer)) is not None and side == "lora_A":
            value[: given.rank] = given.down()
        elif given is not None:
            value.flatten(1)[:, : given.rank] = given.scaled_up().flatten(1) / self.lora.scale
        return value
