"""A LoRA step of plain Wan at 1.3B's width, with the settings of `+experiment=wan`, beside the stock loops."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import _ours
import _workload as w
import torch
from _measure import DEVICE, differences, matmul_rate, state_mb
from _stock_wan import DiffSynthLearner, WanLearner
from omegaconf import OmegaConf

from lightning_video import options as o
from lightning_video.cli.command import CONF
from lightning_video.core.batches import Chunk, History, LatentBatch

SIZE = o.Wan(num_layers=6)
NARROW = dataclasses.replace(SIZE, num_attention_heads=1, ffn_dim=744)  # the same proportions
MOST_FRAMES, GRID = 21, (60, 104)  # the latent frames, rows and columns of 81 frames at 480x832
FRAME_TOKENS = GRID[0] * GRID[1] // 4
DEFAULTS: Any = OmegaConf.load(CONF / "experiment" / "wan.yaml")


def saved(size: o.Wan, folder: Path) -> Path:
    torch.manual_seed(0)
    size.build().bfloat16().save_pretrained(folder)
    return folder


def regime_of(weights: Path, precision: str, **settings: Any) -> Any:
    role = o.Role(
        weights=weights,
        lora=o.Lora(rank=DEFAULTS.lora.rank, targets=tuple(DEFAULTS.lora.targets)),
        optim=o.Optim(lr=w.RATE),
        frozen_dtype="float32" if precision == "32-true" else "bfloat16",
        **{"recompute": DEFAULTS.regime.transformer.recompute} | settings,
    )
    return _ours.plain_wan(role, MOST_FRAMES)


def data(frames: int) -> LatentBatch:
    latents = torch.randn(1, w.CHANNELS, frames, *GRID)
    chunk = Chunk(latents, History(latents[:, :, :0], torch.ones(1, 0, dtype=torch.bool)))
    return w.SHAPES["wide"].data()._replace(chunks=[chunk])


def timed(weights: Path, frames: int, precision: str, rounds: int, diffsynth: Path | None) -> dict[str, Any]:
    """A row for each variant. `stock` is the faster of `stock_eager` and `stock_compiled`."""
    batch, regime, how = data(frames), regime_of(weights, precision), (weights, DEFAULTS.lora.rank, precision, DEVICE)
    learners = {"stock_eager": WanLearner(*how), "stock_compiled": WanLearner(*how).compiled()}
    learners |= {"diffsynth": DiffSynthLearner(diffsynth, *how)} if diffsynth else {}
    steps = {name: partial(each.step, batch.chunks[0].latents, batch.text.rows) for name, each in learners.items()}
    turns = _ours.Turns({"same_memory": {}, "fastest": {"recompute": False}}, steps, profiled=True)
    with _ours.without_spare_memory():
        times = turns.run(regime, batch, rounds, precision)
    held = {name: state_mb(each.network, each.optimizer) for name, each in learners.items()}
    held |= dict.fromkeys(turns.ours, state_mb(regime.networks, *regime.trainer.optimizers))
    rate, rows = matmul_rate(precision), {}
    for name, size in held.items():
        seconds, profile = median(times[name]), turns.profiles[name]
        rows[name] = {"seconds": seconds, "rounds": times[name], "peak_mb": size + profile.rise_mb}
        rows[name] |= {"profile": profile.shares}
        if name in turns.flops:
            rows[name] |= {"tflop": turns.flops[name] / 1e12, "matmul_share": turns.flops[name] / seconds / rate}
    rows = {"stock": min(rows["stock_eager"], rows["stock_compiled"], key=lambda row: row["seconds"]), **rows}
    return {name: row | {"speed": rows["stock"]["seconds"] / row["seconds"]} for name, row in rows.items()}


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def agreement(frames: int) -> tuple[float, float]:
    """How far the default settings are from stock in fp32, on the same tokens and blocks at a twelfth of the width."""
    with tempfile.TemporaryDirectory() as folder:
        weights, batch = saved(NARROW, Path(folder)), data(frames)
        learner, regime = WanLearner(weights, DEFAULTS.lora.rank, "32-true", DEVICE), regime_of(weights, "32-true")
        regime.configure_model()
    ours = regime.to(DEVICE).networks.trained_parameters("transformer")
    latents, text, time = batch.chunks[0].latents.to(DEVICE), batch.text.on(DEVICE), torch.rand(1, device=DEVICE)
    with _ours.without_spare_memory():
        return differences(
            (ours, lambda: regime.denoiser("transformer")(latents, time, text, None) - latents),
            (learner.network, lambda: learner.velocity(latents, 1000 * time, text.rows) - latents),
        )
