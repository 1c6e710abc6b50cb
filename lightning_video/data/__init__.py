"""Data modules, and the readers of footage."""

from lightning_video.core.video_in import read_video
from lightning_video.data.demo_world import DemoWorld
from lightning_video.data.folder import VideoFolder
from lightning_video.data.listing import scan
from lightning_video.data.physics import PhyWorld, SimulatedPhysics
from lightning_video.data.phyworld_file import write_phyworld

__all__ = ["DemoWorld", "PhyWorld", "SimulatedPhysics", "VideoFolder", "read_video", "scan", "write_phyworld"]
