"""A world that a small model learns from scratch in a minute: three photographs, under a camera that sways slowly."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from omegaconf import OmegaConf
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.cli.command import CONF
from lightning_video.core.batches import Text
from lightning_video.core.draws import Draws
from lightning_video.datasets.photo_world import WHOLE, PhotoClip
from lightning_video.diffusion.flow import psnr
from lightning_video.media.video_out import to_frames

SEEDS = (0, 1, 2)
SIDE, FRAMES = 48, 9
SWAY, PERIOD = 3.0, 640  # pixels and frames
SUBJECTS = WHOLE[:3]
CAPTIONS = SUBJECTS * 8
SHIPPED: Any = OmegaConf.load(CONF / "regime" / "_latent.yaml")  # the small experiments' settings for history
SHARED: dict[str, Any] = {
    "codec": o.Codec(weights="starter:footage_autoencoder"),
    "text": o.TextEncoder(weights="starter:text", length=16),
    "window": o.HistoryWindow(chunk=3, long=4, mid=2, short=1),
}
MODEL = o.Helios(
    num_layers=2,
    num_attention_heads=4,
    attention_head_dim=32,
    ffn_dim=256,
    text_dim=32,
    freq_dim=64,
    rope_dim=(8, 12, 12),
    rope_theta=0.5,
)
_RUNS = tempfile.TemporaryDirectory()


def clip(caption: str, start: int, frames: int) -> Tensor:
    """`[3, frames, SIDE, SIDE]`. The camera goes round a small circle, so a clip of any length stays in the world."""
    picture = PhotoClip("training", WHOLE.index(caption), 1, (SIDE, SIDE), whole=True).render(1).transpose(0, 1)
    angles = 2 * torch.pi * (start + torch.arange(frames)) / PERIOD
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, SIDE, SIDE], align_corners=False)
    grid = grid + 2 * SWAY / SIDE * torch.stack([angles.cos(), angles.sin()], 1)[:, None, None]
    seen = F.grid_sample(picture.expand(frames, -1, -1, -1), grid, "bicubic", "reflection", align_corners=False)
    return seen.transpose(0, 1).clamp(-1, 1)


def fit(regime: regimes.Regime, steps: int, seed: int, contrast: float = 1.0) -> Path:
    starts = itertools.product(SUBJECTS, range(0, PERIOD, 16))
    clips = [(to_frames(contrast * clip(each, start, 4 * FRAMES)), each) for each, start in starts]
    world = data.Clips(clips, validation=0)
    quiet = {"enable_progress_bar": False, "limit_val_batches": 0, "keep_best": None, "validate_every": None}
    return lv.fit(regime, world, steps=steps, seed=seed, output_dir=tempfile.mkdtemp(dir=_RUNS.name), **quiet)


def from_scratch(steps: int, **settings: Any) -> regimes.HistoryRegime:
    optim = o.Optim(kind="muon", lr=3e-3, warmup=20, decay=o.Decay(start=steps // 3, end=steps))
    return regimes.HistoryRegime(
        transformer=o.Role(model=MODEL, optim=optim),
        schedule=o.FlowSchedule(shift=3.0),
        sampler=o.FlowSampler(steps=10, guidance=1.0, shift=3.0),
        **SHARED | {"dropout": o.HistoryDropout(**SHIPPED.dropout)} | settings,
    )


def true_chunks(later: int = 0) -> Tensor:
    """One for each of `CAPTIONS`, at starts that are not trained on, or so many chunks `later`."""
    return torch.stack([clip(each, 26 * n + 1 + later * FRAMES, FRAMES) for n, each in enumerate(CAPTIONS)])


def fidelity(chunks: Tensor) -> float:
    """The mean PSNR of one chunk for each of `CAPTIONS`, against the true chunk that it is nearest to."""
    true = {
        caption: clip(caption, 0, PERIOD + FRAMES).unfold(1, FRAMES, 8).permute(1, 0, 4, 2, 3) for caption in SUBJECTS
    }
    return mean(float(psnr(chunk[None], true[each]).max()) for chunk, each in zip(chunks, CAPTIONS, strict=True))


def in_time(chunks: Tensor, later: int) -> float:
    """The mean PSNR against what the camera really sees by then, which a frozen video loses."""
    return float(psnr(chunks, true_chunks(later)).mean())


def print_baselines(later: Sequence[int] = ()) -> None:
    true, codec = true_chunks(), FrozenCodec(SHARED["codec"])
    blurred = {each: clip(each, 0, PERIOD).mean(1, keepdim=True).expand(-1, FRAMES, -1, -1) for each in SUBJECTS}
    for name, chunks in {
        "the last given frame, held still": true[:, :, -1:].expand_as(true),
        "the mean frame": torch.stack([blurred[each] for each in CAPTIONS]),
    }.items():
        copy = codec.decode(codec.encode(chunks, None))
        timed = (f"; {in_time(copy, number):.1f} in time at chunk {number}" for number in later)
        print(f"The codec's copy of {name}: {fidelity(copy):.1f} dB", *timed, sep="")


@torch.no_grad()
def sampled(regime: Any, chunks: Sequence[int], first: Tensor | None = None) -> list[Tensor]:
    """Generate a video for each of `CAPTIONS`, going on from any `first` chunk. Return the pixels of these chunks."""
    text, draws = Text.cat([regime.result.embedded(each) for each in CAPTIONS]), Draws((0,), range(len(CAPTIONS)))
    history = regime.window.empty(torch.empty(len(CAPTIONS), *regime.shape))
    if first is not None:
        latents = regime.codec.encode(first, None)
        history = regime.window.advance(history, latents, latents[:, :, :1])
    made = regime.chunks(regime.main_role, regime.sampler, history, text, text, draws, fresh=first is None)
    numbered = enumerate(itertools.islice(made, max(chunks)), 1)
    return [regime.codec.decode(chunk) for number, chunk in numbered if number in chunks]


def write_sheet(rows: Sequence[Sequence[Tensor]], labels: Sequence[str], titles: Sequence[str], path: Path) -> None:
    """Draw the middle frame of each chunk `[3, T, H, W]`, with a label for each row and a title for each column."""
    side, left, top = 2 * SIDE, 84, 18
    sheet = Image.new("RGB", (left + side * len(titles), top + side * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for column, title in enumerate(titles):
        pen.text((left + side * column + 4, 3), title, "black")
    for number, (row, label) in enumerate(zip(rows, labels, strict=True)):
        pen.text((4, top + side * number + side // 3), label, "black")
        for column, chunk in enumerate(row):
            frame = Image.fromarray(to_frames(chunk)[FRAMES // 2].numpy()).resize((side - 2, side - 2))
            sheet.paste(frame, (left + side * column, top + side * number))
    sheet.save(path)
