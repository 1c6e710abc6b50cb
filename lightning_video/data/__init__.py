"""Data modules, and the readers of footage."""

from lightning_video.core.video_in import read_video
from lightning_video.data.demo_world import DemoWorld
from lightning_video.data.folder import VideoFolder
from lightning_video.data.helios_cache import HeliosCache
from lightning_video.data.in_memory import Clips
from lightning_video.data.masked_sources import MaskedScenes, MaskedVideos
from lightning_video.data.masks import read_mask
from lightning_video.data.physics import PhyWorld, SimulatedPhysics
from lightning_video.data.phyworld_file import write_phyworld
from lightning_video.data.prompt_list import Prompts
from lightning_video.data.still_folder import ImageFolder
from lightning_video.data.stills import ImageScenes
from lightning_video.data.survey import scan
from lightning_video.data.task_folder import TaskFolder
from lightning_video.data.task_mix import TaskMix
from lightning_video.data.token_rows import TokenRows

__all__ = [
    "Clips",
    "DemoWorld",
    "HeliosCache",
    "ImageFolder",
    "ImageScenes",
    "MaskedScenes",
    "MaskedVideos",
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
