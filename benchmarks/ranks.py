"""What each rank holds when samples are split, and when FSDP resumes: `python benchmarks/ranks.py`.

It runs on forked CPU ranks, and needs Linux and glibc. Each figure is that of the rank with the highest.
"""

import gc
import logging
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from memory import BRIEF, LIBC, M_MMAP_THRESHOLD, history, status

import lightning_video as lv
from lightning_video import data, engine, regimes
from lightning_video import options as o
from lightning_video.core.run_dir import RunDir
from lightning_video.training.launch import Launch
from lightning_video.training.memory.dry_run import plan_of
from lightning_video.training.memory.estimate import predict
from lightning_video.training.settings import RunSettings

SPLIT, RESUMED, TINY = (4, 1376, 4), (6, 2048, 8), (1, 64, 1)  # heads of width 128, FFN, blocks
BATCH = 4
QUIET: dict[str, Any] = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 0}


def on_ranks(count: int, work: Callable[..., list[float]], *arguments: Any) -> list[float]:
    results = torch.zeros(count, 2, dtype=torch.float64).share_memory_()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def run(rank: int) -> None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(count), LOCAL_RANK=str(rank))
        results[rank] = torch.tensor(work(count, *arguments))

    torch.multiprocessing.start_processes(run, nprocs=count, start_method="fork")
    return list(results.amax(0).tolist())


def restart_peak() -> int:
    """Reset the resident peak, and return what is resident now."""
    gc.collect()
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def bytes_read() -> int:
    found = re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())
    assert found is not None
    return int(found[1])


def fit(folder: Path, name: str, regime: regimes.Regime, batch: int, **settings: Any) -> data.DemoWorld:
    clips = data.DemoWorld(clips=2, chunks=1, validation_clips=1, batch_size=batch, cache=str(folder))
    lv.fit(regime, clips, output_dir=folder / name, **QUIET, **settings)
    return clips


class StepPeak(Callback):
    def on_train_batch_start(self, *_: Any) -> None:
        self.before = restart_peak()

    def on_train_batch_end(self, *_: Any) -> None:
        self.rise = status("VmHWM") - self.before


def activations(ranks: int, folder: Path, recompute: bool) -> list[float]:
    """Return the rise of memory in the second step, and the activations that a dry run predicts."""
    regime, meter = history(folder, SPLIT, lora=o.Lora(rank=4), recompute=recompute), StepPeak()
    strategy = engine.DDP(sequence=ranks)
    clips = fit(
        folder,
        f"split {ranks} {recompute}",
        regime,
        BATCH,
        steps=2,
        devices=ranks,
        strategy=strategy,
        callbacks=[meter],
    )
    launch = Launch(RunSettings(steps=2, strategy=strategy, trainer={"accelerator": "cpu", "devices": ranks}))
    return [meter.rise, predict(plan_of(regime, clips, launch)).phases["training"]["activations"]]


class SaveClock(Callback):
    """Times the first save: until training goes on, and until the checkpoint is on disk."""

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            self.began = time.perf_counter()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == 1:
            self.stalled = time.perf_counter() - self.began
            trainer.strategy.finish_saving()
            self.written = time.perf_counter() - self.began


def saving(ranks: int, folder: Path) -> list[float]:
    settings = {"steps": 2, "checkpoint_every": 1, "keep_last": 1, "devices": ranks, "strategy": engine.FSDP()}
    fit(folder, "saved", history(folder, RESUMED, BRIEF), BATCH // ranks, callbacks=[clock := SaveClock()], **settings)
    return [clock.stalled, clock.written]


class RestoredError(Exception):
    """Ends a resumed run before its first step."""


class Restored(Callback):
    peak = 0

    def on_train_start(self, *_: Any) -> None:
        self.peak = status("VmHWM")
        raise RestoredError


def resuming(ranks: int, folder: Path) -> list[float]:
    """Return the rise of memory, with the pages of mapped files, and the bytes that were read for checksums."""
    fit(folder, f"warm {ranks}", history(folder, TINY, BRIEF), 1, steps=1, devices=ranks, strategy=engine.FSDP())
    before, read, meter = restart_peak(), bytes_read(), Restored()
    with suppress(RestoredError):
        lv.fit(resume=folder / "saved", steps=3, devices=ranks, callbacks=[meter])
    return [meter.peak - before, bytes_read() - read]


def main() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**16)  # freed tensors go back to the system at once
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in (SPLIT, RESUMED, TINY):
            history(folder, size)  # writes its weights
        print("| Activations on each rank | One rank | `sequence=2` | Ratio | Predicted ratio |\n|---|--:|--:|--:|--:|")
        for label, recompute in (("Kept", False), ("Recomputed", True)):
            (one, planned_one), (two, planned_two) = (on_ranks(n, activations, folder, recompute) for n in (1, 2))
            sizes = f"{one / 1e6:.0f} MB | {two / 1e6:.0f} MB"
            print(f"| {label} | {sizes} | {two / one:.2f} | {planned_two / planned_one:.2f} |", flush=True)

        stalled, written = on_ranks(2, saving, folder)
        size_mb = sum(file.stat().st_size for file in RunDir(folder / "saved").checkpoints()[-1].iterdir()) / 1e6
        print(
            f"\nTwo ranks save {size_mb:.0f} MB. Training stops for {stalled / written:.2f} of the time that it takes."
        )
        print("\n| Ranks that resume it | Peak on each | Read for checksums |\n|--:|--:|--:|")
        for ranks in (1, 2, 4):
            peak, read = on_ranks(ranks, resuming, folder)
            print(f"| {ranks} | {peak / 1e6:.0f} MB | {read / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
