"""One LightningModule for each way of training."""

from lightning_video.methods.autoencoder import AutoencoderRegime
from lightning_video.methods.base import Regime
from lightning_video.methods.distill.anyflow import AnyFlowRegime
from lightning_video.methods.distill.base import DistillationRegime
from lightning_video.methods.distill.dcm import DCMRegime
from lightning_video.methods.distill.dmd import DMDRegime
from lightning_video.methods.distill.ode import OdeRegime
from lightning_video.methods.distill.rcm import RCMRegime
from lightning_video.methods.distill.scm import SCMRegime
from lightning_video.methods.flow.history import HistoryRegime
from lightning_video.methods.flow.pyramid import PyramidRegime
from lightning_video.methods.ldr.regime import LDRRegime
from lightning_video.methods.perceiver.regime import PerceiverRegime
from lightning_video.methods.removal.image.regime import ImageRemovalRegime
from lightning_video.methods.removal.video.regime import RemovalRegime
from lightning_video.methods.tokens.regimes import TokenImageRegime, TokenInterpolationRegime, TokenRegime

__all__ = [
    "AnyFlowRegime",
    "AutoencoderRegime",
    "DCMRegime",
    "DMDRegime",
    "DistillationRegime",
    "HistoryRegime",
    "ImageRemovalRegime",
    "LDRRegime",
    "OdeRegime",
    "PerceiverRegime",
    "PyramidRegime",
    "RCMRegime",
    "Regime",
    "RemovalRegime",
    "SCMRegime",
    "TokenImageRegime",
    "TokenInterpolationRegime",
    "TokenRegime",
]
