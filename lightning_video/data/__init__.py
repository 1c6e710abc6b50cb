"""Data modules, and the readers of footage."""

from lightning_video.core.video_in import read_video
from lightning_video.data.demo_world import DemoWorld
from lightning_video.data.folder import VideoFolder
from lightning_video.data.listing import scan
from lightning_video.data.masked_sources import MaskedScenes, MaskedVideos
from lightning_video.data.masks import read_mask

__all__ = ["DemoWorld", "MaskedScenes", "MaskedVideos", "VideoFolder", "read_mask", "read_video", "scan"]
