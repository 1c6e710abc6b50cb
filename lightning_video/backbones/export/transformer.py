"""Exporting a video transformer. Each export is reloaded in stock diffusers, and its output is compared."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.base import Backbone, backbone_of
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.export.lora_files import (
    base_loras,
    differences_of,
    file_name,
    load_in_stock,
    save_adapter,
)
from lightning_video.backbones.export.pipeline_files import part_folder
from lightning_video.backbones.export.streamed import streamed
from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES, without_history
from lightning_video.backbones.helios.restricted import restriction
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.stored import Readers, Stored, open_start, read_config
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.files import publishing, write_json
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.weights.lora import folded

TOLERANCE = 1e-4  # relative L2
CONVERSION = "conversion"  # the folder that turns a Wan base into a Helios one, or the reverse
NEW_LAYERS = f"{CONVERSION}/history_layers.safetensors"

log = logging.getLogger(__name__)


def transformer_class(source: str) -> str:
    """Name the stock class that loads these weights, or for a run its export."""
    if regime := regime_of(source):
        backbone = backbone_of(read_config(source, "transformer"))
        return str((backbone if regime.get("history", True) else backbone.without_history()).network_class.__name__)
    return str(json.loads((part_folder(source, "transformer") / "config.json").read_bytes())["_class_name"])


def _adapted(name: str) -> str:
    return name.partition(".lora_")[0] + ".weight"


def _save_conversion(folder: Path, stock: Stock, layers: Readers) -> Readers:
    """Write the config of the adapter's class, and the layers that the base lacks. Return those, read back."""
    write_json(folder / CONVERSION / "config.json", stock.config())
    if not layers:
        return {}
    save_file({name: read().float().clone() for name, read in layers.items()}, folder / NEW_LAYERS)
    return {name: value.clone for name, value in load_file(folder / NEW_LAYERS).items()}


class TransformerExport:
    """Writes one transformer. A Helios model that was trained without `history` is written as a Wan model."""

    def __init__(self, product: Stored, window: HistoryWindow, history: bool, expert: str = "") -> None:
        self.product, self.window, self.history, self.expert = product, window, history, expert
        if restriction(product.config):
            raise UserError(
                "this model has restricted attention, which stock diffusers lacks, so an export would give other "
                "outputs; use the run with generate, or train on with attention.restrict=false"
            )
        self.own = backbone_of(product.config)
        self.backbone = self.own if history else self.own.without_history()
        self.stock = Stock(self.backbone.config, "transformer")

    @property
    def has_adapter(self) -> bool:
        """Whether there is a LoRA to write. An expert that was never trained has none."""
        return self.product.adapted is not None and any(tensors for tensors, _ in self.product.adapted.adapters)

    def _named(self, tensors: Readers) -> Readers:
        return tensors if self.backbone is self.own else without_history(tensors)

    @torch.no_grad()
    def _output(self, backbone: Backbone, network: Any) -> Tensor:
        """Run the network on a small, fixed input that passes through every layer."""
        window, draws = self.window, Draws(("export",), [0])
        noisy = draws.normal(backbone.channels, min(window.chunk, 2), 8, 8)
        history = window.advance(window.empty(noisy), draws.normal(len(noisy[0]), window.length, 8, 8), noisy[:, :, :1])
        fps = 24.0 if "fps" in backbone.takes else None
        denoise = Denoiser(backbone, network.eval(), network, window if self.history else None, fps)
        text = draws.normal(backbone.text_length or 8, backbone.text_width)
        return denoise(noisy, torch.tensor([0.6]), text, backbone.example_picture(noisy.flip(3)) or history)

    def _compare(self, reloaded: Any) -> None:
        ours = self._output(self.own, streamed(Stock(self.own.config, "transformer"), self.product.tensors))
        if not ours.isfinite().all():
            raise UserError("the model's output is not finite, so nothing was written; export an earlier checkpoint")
        error = float((self._output(self.backbone, reloaded) - ours).norm() / ours.norm())
        if not error <= TOLERANCE:
            raise UserError(
                f"stock diffusers reads this export with an error of {error:.1e} in its output, so nothing was "
                "written; try another format, or the diffusers version in constraints.txt"
            )
        log.info("Reloaded in stock diffusers: the outputs differ by %.1e.", error)

    def save_merged(self, folder: Path) -> None:
        """Write the merged model and verify it, with only one fp32 copy of the weights in memory at a time."""
        network: Any = self.stock.filled(self._named(self.product.tensors))
        network.save_pretrained(folder)
        del network
        self._compare(self.stock.kind.from_pretrained(folder))

    def save_snapshot(self, file: Path, facts: Mapping[str, Any]) -> None:
        """Write the LoRA unchecked and in bf16, under ComfyUI's names, or under diffusers' where it has none."""
        assert self.product.adapted is not None
        factors = folded([(self._named(tensors), scale) for tensors, scale in self.product.adapted.adapters if tensors])
        rank, differences = (
            len(next(v for k, v in factors.items() if ".lora_A." in k)),
            differences_of(self.product.patches),
        )
        below = json.dumps(base_loras(self.product), ensure_ascii=False) if base_loras(self.product) else None
        known = {**facts, "rank": rank, "expert": self.expert or None, "base_loras": below}
        save = partial(
            save_adapter,
            file,
            {name: value.bfloat16() for name, value in factors.items()},
            backbone=self.backbone,
            differences={name: value.bfloat16() for name, value in differences.items()},
            facts={name: str(value) for name, value in known.items() if value is not None},
        )
        try:
            save("comfyui")
        except UserError:
            save("lora")

    def save_adapter(self, folder: Path, format: str) -> None:
        """Write the LoRA and verify it layer by layer. If the base is of another class, also write `CONVERSION`."""
        adapted = self.product.adapted
        assert adapted is not None
        converts = transformer_class(adapted.base) != self.stock.kind.__name__
        base = open_start(adapted.base, "transformer", None, self.product.config)
        base = base.of_expert(self.expert, self.product.config) if self.expert else base
        for patch in self.product.patches:
            base = base._replace(tensors=patch.merged(base.tensors))
        new = {name for name in base.tensors if converts and self.history and name.partition(".")[0] in HISTORY_PATCHES}
        layers, adapters = {name: base.tensors[name] for name in new}, list[tuple[Readers, float]]()
        for tensors, scale in adapted.adapters:
            full = {name: read for name, read in tensors.items() if ".lora_" not in name}
            for name in sorted(full.keys() - (new if format == "lora" else set())):
                raise UserError(f"format={format} cannot carry {name}, which was trained in full; use format=diffusers")
            # A tensor that was trained in full holds whatever the adapters before it added.
            layers |= full
            adapters = [({k: v for k, v in each.items() if _adapted(k) not in full}, by) for each, by in adapters]
            adapters.append((self._named({k: v for k, v in tensors.items() if k not in full}), scale))
        for name, value in Stock(base.config, "transformer").config().items():
            if self.history and (own := self.stock.config()[name]) != value:
                raise UserError(
                    f"format={format} cannot carry {name}={own}, which its base lacks; use format=diffusers"
                )
        file = folder / file_name(format, self.expert)
        factors = folded([(tensors, scale) for tensors, scale in adapters if tensors])
        save_adapter(file, factors, format, self.backbone)
        written = _save_conversion(folder, self.stock, layers) if converts else {}
        network = streamed(self.stock, self._named({**base.tensors, **written}))
        load_in_stock(network, file, self.backbone)
        self._compare(network)
        if differences := differences_of(self.product.patches):  # stock drops some, so the check had them in its base
            with publishing(file) as draft:
                save_adapter(draft, factors, format, self.backbone, differences)


def exports_of(product: Stored, window: HistoryWindow, history: bool) -> dict[str, TransformerExport]:
    """Return an export for each transformer folder of the pipeline."""
    backbone = backbone_of(product.config)
    return {
        expert.folder: TransformerExport(product.of_expert(name, backbone.one_expert().config), window, history, name)
        for name, expert in backbone.experts.items()
    } or {"transformer": TransformerExport(product, window, history)}
