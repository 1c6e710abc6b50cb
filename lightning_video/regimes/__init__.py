"""One LightningModule for each way of training."""

from lightning_video.regimes.autoencoder import AutoencoderRegime
from lightning_video.regimes.base import Regime
from lightning_video.regimes.dmd import DMDRegime
from lightning_video.regimes.history import HistoryRegime
from lightning_video.regimes.ldr import LDRRegime
from lightning_video.regimes.pyramid import PyramidRegime

__all__ = ["AutoencoderRegime", "DMDRegime", "HistoryRegime", "LDRRegime", "PyramidRegime", "Regime"]
