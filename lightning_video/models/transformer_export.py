"""A video transformer in each export format. What is written is read back by stock diffusers and compared."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.models.architecture import Stock
from lightning_video.models.helios import Denoiser
from lightning_video.models.lora import folded
from lightning_video.models.lora_files import load_in_stock, save_adapter
from lightning_video.models.stored import Readers, Stored, open_weights
from lightning_video.models.wan import Wan, without_history
from lightning_video.ops.history import HistoryWindow

TOLERANCE = 1e-4  # relative L2

log = logging.getLogger(__name__)


class TransformerExport:
    """Without `history` the result is a plain Wan model. One copy of the weights is in memory at a time, in fp32."""

    def __init__(self, product: Stored, window: HistoryWindow, history: bool) -> None:
        self.product, self.window, self.history = product, window, history
        self.helios = Stock(product.config, "transformer")
        self.stock = self.helios if history else Wan(product.config)

    def _named(self, tensors: Readers) -> Readers:
        return tensors if self.history else without_history(tensors)

    @torch.no_grad()
    def _output(self, network: Any) -> Tensor:
        """For a small input that passes through every layer."""
        config, window, draws = self.product.config, self.window, Draws(("export",), [0])
        noisy = draws.normal(config["in_channels"], min(window.chunk, 2), 8, 8)
        history = window.advance(window.empty(noisy), draws.normal(len(noisy[0]), window.length, 8, 8), noisy[:, :, :1])
        denoise = Denoiser(network.eval(), network, window)
        return denoise(
            noisy, torch.tensor([0.6]), draws.normal(8, config["text_dim"]), history if self.history else None
        )

    def _compare(self, reload: Callable[[], Any]) -> None:
        ours = self._output(self.helios.filled(self.product.tensors))
        if not ours.isfinite().all():
            raise UserError("the model's output is not finite, so nothing was written; export an earlier checkpoint")
        error = float((self._output(reload()) - ours).norm() / ours.norm())
        if not error <= TOLERANCE:
            raise UserError(
                f"stock diffusers reads this export with an error of {error:.1e} in its output, so nothing was "
                "written; try another format, or the diffusers version in constraints.txt"
            )
        log.info("Reloaded in stock diffusers: the outputs differ by %.1e.", error)

    def save_merged(self, folder: Path, save_pipeline: Callable[[Any], None]) -> None:
        save_pipeline(self.stock.filled(self._named(self.product.tensors)))
        self._compare(lambda: self.stock.kind.from_pretrained(folder / "transformer"))

    def save_adapter(self, folder: Path, format: str) -> None:
        adapted = self.product.adapted
        assert adapted is not None
        save_adapter(folder, folded([(self._named(tensors), scale) for tensors, scale in adapted.adapters]), format)

        def reload() -> Any:
            network = self.stock.filled(self._named(open_weights(adapted.base, "transformer").tensors))
            load_in_stock(network, folder, format)
            return network

        self._compare(reload)
