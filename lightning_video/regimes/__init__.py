"""One LightningModule for each way of training."""

from lightning_video.regimes.autoencoder import AutoencoderRegime
from lightning_video.regimes.base import Regime
from lightning_video.regimes.dmd import DMDRegime
from lightning_video.regimes.history import HistoryRegime
from lightning_video.regimes.image_removal import ImageRemovalRegime
from lightning_video.regimes.ldr import LDRRegime
from lightning_video.regimes.ode import OdeRegime
from lightning_video.regimes.perceiver import PerceiverRegime
from lightning_video.regimes.pyramid import PyramidRegime
from lightning_video.regimes.removal import RemovalRegime
from lightning_video.regimes.tokens import TokenImageRegime, TokenInterpolationRegime, TokenRegime

__all__ = [
    "AutoencoderRegime",
    "DMDRegime",
    "HistoryRegime",
    "ImageRemovalRegime",
    "LDRRegime",
    "OdeRegime",
    "PerceiverRegime",
    "PyramidRegime",
    "Regime",
    "RemovalRegime",
    "TokenImageRegime",
    "TokenInterpolationRegime",
    "TokenRegime",
]
