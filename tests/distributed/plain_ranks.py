"""A plain Trainer that splits samples over two ranks. Arguments: a run to start from, and the file for the results."""

import os
import sys

import torch
from lightning import Trainer, seed_everything
from torch.utils.data import DataLoader

import lightning_video as lv
from lightning_video import engine, regimes
from lightning_video import options as o
from tests.lean import rows_seen

BARE = {"accelerator": "cpu", "barebones": True, "limit_val_batches": 0}


def results(weights, rank=0, **placement):
    """Each rank's loader gives other pixels, as one with random transforms would. The first rank's must count."""
    seed_everything(0)
    pixels = torch.randint(256, (2, 18, 32, 32, 3), generator=torch.Generator().manual_seed(rank)).byte()
    loader = DataLoader([(clip, "a ball") for clip in pixels], 2)
    regime = regimes.HistoryRegime.from_pretrained(weights, optim=o.Optim(lr=1e-3, eps=1e-3, warmup=0))
    (trainer := Trainer(max_steps=2, use_distributed_sampler=False, **BARE, **placement)).fit(regime, loader)
    found = {name: value.detach() for name, value in regime.networks.named_parameters()}
    if rank == 0:  # outside a step it needs no other rank
        regime.generate("a ball", frames=1)
    loaded = lv.load(weights)
    rows = rows_seen(loaded.networks.network("transformer"), "proj_out")["proj_out"]
    trainer.strategy.barrier()
    placement |= {"strategy": engine.DDP(sequence=2)} if placement else {}
    videos = Trainer(**BARE, **placement).predict(loaded, [{"prompt": each, "frames": 11} for each in ("a", "ball")])
    return {"weights": found, "frames": [video.frames for (video,) in videos], "rows": rows[0][1]}


if __name__ == "__main__":
    own = int(os.environ["RANK"])
    found = results(sys.argv[1], own, devices=2, strategy=engine.DDP(sequence=2, timeout=120))
    torch.save(found, f"{sys.argv[2]}_{own}.pt")
