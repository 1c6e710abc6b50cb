"""The published experiments on each published layout, with only their sizes and steps made small."""

import torch
from PIL import Image

from lightning_video.media.video_out import write_video
from tests import layouts
from tests.tiny import command

# The settings of `generate` that each one needs a picture for.
LAYOUTS = {
    "wan21_i2v": ["input"],
    "wan21_flf2v": ["input", "last"],
    "wan22_ti2v": ["input"],
    "wan22_t2v": [],
    "wan22_i2v": ["input"],
    "ltx2": ["input"],
}
SMALL = ["data.size=[32,64]", "regime.window.chunk=2", "steps=2", "lora.rank=2", "trainer.log_every_n_steps=1"]
ON_CPU = ["trainer.accelerator=cpu", "trainer.precision=32-true"]


def _noise(seed, *shape):
    return torch.randint(256, (*shape, 32, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def frames(name):
    """Of a chunk."""
    return 9 if name.startswith("ltx") else 5


def clips(folder, name=""):
    """Three clips of one chunk, and a still."""
    if not (folder := folder / "clips").exists():
        folder.mkdir()
        Image.fromarray(_noise(9).numpy()).save(folder / "still.png")
        for number in range(3):
            write_video(folder / f"{number}.mp4", _noise(number, max(frames(name), 8)), 24)
        for stem in ("still", 0, 1, 2):
            (folder / f"{stem}.txt").write_text(f"cat {stem}")
    return folder


def pictures(name, folder):
    """Named as a model card's program expects them."""
    files = dict(zip(LAYOUTS[name], (folder / "first.png", folder / "last.png"), strict=False))
    for seed, file in enumerate(files.values()):
        Image.fromarray(_noise(seed).numpy()).save(file)
    return files


def _line(*settings):
    return list({setting.partition("=")[0]: setting for setting in settings}.values())


def tuning(name, folder, *extra):
    base = folder / "base" if (folder / "base").exists() else getattr(layouts, name)(folder / "base")
    own = [f"weights={base}", f"data.path={clips(folder, name)}", "data.validation=0.3", "regime.sampler.steps=3"]
    experiment = ["+experiment=ltx2", "text.length=16"] if name.startswith("ltx") else ["+experiment=wan"]
    return _line(*experiment, *SMALL, *ON_CPU, *own, "samples=null", f"output_dir={folder / 'tuned'}", *extra)


def distilling(name, weights, *extra):
    own = [f"weights={weights}", f"data.path={clips(weights.parent, name)}", "regime.teacher_sampler.steps=2"]
    own += ["regime.ratio=1", "data.validation_prompts=1", f"output_dir={weights.parent / 'student'}"]
    return _line("+experiment=wan_dmd", *SMALL, *ON_CPU, *own, *extra)


def tuned(name, folder, *extra):
    command("run", *tuning(name, folder, *extra))
    return folder / "tuned"


def distilled(name, weights, *extra):
    command("run", *distilling(name, weights, *extra))
    return weights.parent / "student"
