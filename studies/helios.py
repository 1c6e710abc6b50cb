"""What history corruption does for drift, and the GAN for a student, on the demo world over three seeds."""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import lightning_video as lv
from lightning_video.core.batches import Text
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.metrics import FollowsPrompt

SEEDS = (0, 1, 2)
CHUNKS = 20
QUIET = ["+trainer.enable_progress_bar=false", "+trainer.num_sanity_val_steps=0"]


def train(folder: Path, *settings: str) -> Path:
    line = [sys.executable, "-m", "lightning_video.run", *settings, *QUIET, f"output_dir={folder}"]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
    return folder


@torch.no_grad()
def drift(run: Path) -> str:
    regime: Any = lv.load(run).cpu()
    captions = list(CAPTIONS) * 2
    text, negative = (Text.cat([regime.result.embedded(c) for c in each]) for each in (captions, [""] * len(captions)))
    history = regime.window.empty(torch.empty(len(captions), *regime.shape))
    chunks = regime.chunks("transformer", regime.sampler, history, text, negative, Draws((0,), range(len(captions))))
    first, last = map(regime.codec.decode, itertools.islice(chunks, 0, CHUNKS, CHUNKS - 1))
    colour = 127.5 * (last.mean((2, 3, 4)) - first.mean((2, 3, 4))).abs().mean()
    follows = [f"{FollowsPrompt()(pixels, captions):.0%}" for pixels in (first, last)]
    return (
        f"{follows[0]} follow the prompt in chunk 1, {follows[1]} in chunk {CHUNKS}; the mean colour moves {colour:.2f}"
    )


def corruption(root: Path) -> None:
    optim = "regime.transformer.optim={kind:muon,lr:2e-3,decay:{start:100,end:300}}"
    settings = ["+experiment=history", "steps=300", optim, "regime.sampler.steps=8", "+trainer.limit_val_batches=0"]
    for seed, on in itertools.product(SEEDS, (True, False)):
        off = [] if on else ["regime.corruption=null", "regime.saturation=null"]
        run = train(root / f"history_{seed}_{on}", *settings, f"seed={seed}", *off)
        print(f"seed {seed}, corruption {'on' if on else 'off'}: {drift(run)}", flush=True)


def gan(root: Path, choices: tuple[bool, ...] = (True, False)) -> None:
    for seed, on in itertools.product(SEEDS, choices):
        run = train(root / f"dmd_{seed}_{on}", "+experiment=dmd", f"seed={seed}", *["regime.gan=null"] * (not on))
        scores = json.loads((run / "summary.json").read_text())
        shown = ", ".join(
            f"{name} {scores[f'val/{name}']:.3f}" for name in ("follows_prompt", "start_spread", "chunk_error")
        )
        print(f"seed {seed}, GAN {'on' if on else 'off'}: {shown}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        corruption(Path(folder))
        gan(Path(folder))
