"""Data modules, and the readers of footage."""

from lightning_video.datasets.demo_world import DemoWorld
from lightning_video.datasets.folder import VideoFolder
from lightning_video.datasets.helios_cache import HeliosCache
from lightning_video.datasets.in_memory import Clips
from lightning_video.datasets.photo_world import PhotoWorld
from lightning_video.datasets.prompt_list import Prompts
from lightning_video.datasets.survey import scan
from lightning_video.media.video_in import read_video
from lightning_video.methods.ldr.data import PhyWorld, SimulatedPhysics
from lightning_video.methods.ldr.phyworld_file import write_phyworld
from lightning_video.methods.perceiver.data.folder import TaskFolder
from lightning_video.methods.perceiver.data.mix import TaskMix
from lightning_video.methods.removal.image.data import ImageScenes
from lightning_video.methods.removal.image.folder import ImageFolder
from lightning_video.methods.removal.masks import read_mask
from lightning_video.methods.removal.video.sources import MaskedScenes, MaskedVideos
from lightning_video.methods.tokens.data import TokenRows

__all__ = [
    "Clips",
    "DemoWorld",
    "HeliosCache",
    "ImageFolder",
    "ImageScenes",
    "MaskedScenes",
    "MaskedVideos",
    "PhotoWorld",
    "PhyWorld",
    "Prompts",
    "SimulatedPhysics",
    "TaskFolder",
    "TaskMix",
    "TokenRows",
    "VideoFolder",
    "read_mask",
    "read_video",
    "scan",
    "write_phyworld",
]
