"""Data for the starter Wan model, surveyed, encoded or trained on at a small size."""

from PIL import Image

from lightning_video import data
from lightning_video import options as o
from lightning_video.datasets.ranks import Ranks
from lightning_video.regimes import HistoryRegime
from tests.made_footage import pattern
from tests.tiny import command

WAN = ["+experiment=wan", "weights=starter:wan", "data.size=[32,32]", "regime.window.chunk=3", "regime.sampler.steps=1"]
WAN += [
    "lora.rank=2",
    "trainer.accelerator=cpu",
    "trainer.precision=32-true",
    "regime.transformer.frozen_dtype=float32",
]
WAN += ["steps=2", "trainer.log_every_n_steps=1"]


def starter(chunk=3, **settings):
    return HistoryRegime.from_pretrained("starter:wan", window=o.HistoryWindow(chunk=chunk), **settings)


def surveyed(path=None, chunk=3, encoded=False, **settings):
    folder, regime = data.VideoFolder(path, **{"size": (32, 32), "fps": 16} | settings), starter(chunk)
    regime.check(folder)
    needs = folder.settle(regime, Ranks(), regime.check)
    if encoded:
        folder.fill(needs, Ranks())
    return folder


def line(*extra):
    return list({setting.partition("=")[0]: setting for setting in [*WAN, *map(str, extra)]}.values())


def tuned(folder, *extra):
    command("run", *line(*extra), f"output_dir={folder}")
    return folder


def still(path, number=0, height=48, width=64):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pattern(number, height, width)).save(path)
    path.with_suffix(".txt").write_text(path.stem)
    return path
