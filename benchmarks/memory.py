"""Predicted peak memory against real runs on a CPU: `python benchmarks/memory.py`. It fails on a miss of 15%.

With `ranks` it compares the strategies on two CPU ranks, and with `table` it prints the dry run of each experiment.
Measuring needs Linux and glibc. All weights are random, and nothing is fetched.
"""

import ctypes
import gc
import io
import json
import logging
import math
import os
import re
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages make it cheap to give memory back

import torch
from lightning import Callback
from PIL import Image
from safetensors.torch import save_file
from transformers import UMT5Config, UMT5EncoderModel

import lightning_video as lv
from lightning_video import data, engine, regimes
from lightning_video import options as o
from lightning_video.backbones.architecture import build_on_meta
from lightning_video.backbones.published import published_config
from lightning_video.cli.command import CONF
from lightning_video.core.run_dir import STARTERS
from lightning_video.media.video_out import write_video
from lightning_video.training.launch import Launch
from lightning_video.training.memory.dry_run import USABLE, plan_of
from lightning_video.training.memory.estimate import predict
from lightning_video.training.settings import RunSettings

TOLERANCE = 0.15
WINDOW = o.HistoryWindow(chunk=9, long=16, mid=2, short=1)  # with this codec, 9x16x16 latents and 736 tokens
BRIEF = o.HistoryWindow(chunk=1, long=4, mid=2, short=1)  # so that what strategies split is most of the peak
ONE_STEP = o.FlowSampler(steps=1, guidance=1)
SHARED = "LIGHTNING_VIDEO_BENCHMARK"  # tells further ranks the folder
NO_SAMPLES = [
    "moments",
    *(f"{a}_{b}" for a in ("yfcc", "cc12m", "cc3m", "vg", "sbu") for b in ("caption", "retrieval")),
]
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3


def status(name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


class Meter(Callback):
    """The process's resident peak from the first validation on, above what it held before any network was built."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        gc.collect()
        LIBC.malloc_trim(0)
        self.before = status("RssAnon")

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        gc.collect()
        LIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.peak = status("VmHWM") - status("RssFile") - status("RssShmem") - self.before
        ups = [p for name, p in pl_module.named_parameters() if ".lora_B." in name and ".blocks.0." in name]
        assert math.isfinite(pl_module.stepper.latest["train/loss"])
        assert trainer.world_size > 1 or all(p.any() for p in ups), "an adapter has not moved from zero"


def encoders(folder: Path) -> dict[str, Any]:
    """As thin as they can be, with the published widths at their outputs."""
    if not (folder / "vae").exists():
        codec: Any = o.WanVae(base_dim=4, dim_mult=(1, 1, 1), num_res_blocks=1).build()
        codec.save_pretrained(folder / "vae")
        shutil.copytree(STARTERS / "text" / "tokenizer", folder / "tokenizer")
        config = UMT5Config.from_pretrained(STARTERS / "text" / "text_encoder", d_model=4096)
        UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")
    return {"codec": o.Codec(weights=str(folder)), "text": o.TextEncoder(weights=str(folder), length=8)}


def weights(folder: Path, heads: int, ffn: int, blocks: int) -> str:
    model, folder = o.Helios(num_attention_heads=heads, ffn_dim=ffn, num_layers=blocks), folder / f"{heads}x{blocks}"
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model.config()))
        state = build_on_meta(model).state_dict()
        values = (0.02 * torch.randn(max(like.numel() for like in state.values()))).bfloat16()
        save_file(
            {name: values[: x.numel()].view(x.shape).clone() for name, x in state.items()}, folder / "a.safetensors"
        )
    return str(folder)


def history(folder: Path, size: tuple[int, int, int], window: o.HistoryWindow = WINDOW, **role: Any) -> regimes.Regime:
    transformer = o.Role(weights=weights(folder, *size), optim=o.Optim(), **role)
    return regimes.HistoryRegime(transformer=transformer, window=window, sampler=ONE_STEP, **encoders(folder))


def dmd(folder: Path, size: tuple[int, int, int]) -> regimes.Regime:
    start = weights(folder, *size)
    adapted = o.Role(weights=start, optim=o.Optim(), lora=o.Lora(rank=16))
    return regimes.DMDRegime(
        student=adapted,
        critic=adapted,
        teacher=o.Role(weights=start),
        window=WINDOW,
        sampler=o.FewStepSampler(steps=(1, 1, 1)),
        teacher_sampler=ONE_STEP,
        gan=o.Gan(blocks=(1,), width=64),
        ratio=1,
        **encoders(folder),
    )


def compare(folder: Path, label: str, regime: regimes.Regime, batch: int, **settings: Any) -> bool:
    """Two steps, since only the second holds the optimizer's states beside its activations."""
    clips = data.DemoWorld(
        clips=2, chunks=1, validation_clips=1, batch_size=batch, validation_batch_size=1, cache=str(folder)
    )
    strategy = settings.pop("strategy", "auto")
    trainer = {"accelerator": "cpu", "enable_progress_bar": False, **settings}
    run = folder / re.sub(r"\W", "_", f"run {label}")
    lv.fit(regime, clips, steps=2, output_dir=run, strategy=strategy, callbacks=[meter := Meter()], **trainer)
    if not label or not regime.trainer.is_global_zero:
        return True
    shutil.rmtree(run)
    found = predict(plan_of(regime, clips, Launch(RunSettings(steps=2, strategy=strategy, trainer=trainer))))
    error = (predicted := found.peak + found.host) / meter.peak - 1
    figures = f"{found.parameters / 1e6:,.0f} M | {predicted / 1e6:,.0f} MB | {meter.peak / 1e6:,.0f} MB"
    print(f"| {label} | {figures} | {error:+.1%} |", flush=True)
    return abs(error) <= TOLERANCE


def sizes(folder: Path) -> Iterator[bool]:
    adapter = o.Lora(rank=16)
    compare(folder, "", history(folder, (1, 64, 1), lora=adapter, frozen_dtype="bfloat16"), 1)  # loads the libraries
    yield compare(folder, "Width 384, 4 blocks, LoRA, batch 8", history(folder, (3, 1040, 4), lora=adapter), 8)
    yield compare(folder, "Width 512, 4 blocks, DMD with a GAN, batch 2", dmd(folder, (4, 1376, 4)), 2)
    full = history(folder, (6, 2048, 8), recompute=True, ema=o.Ema())
    yield compare(folder, "Width 768, 8 blocks, trained in full, recomputed", full, 1)
    narrow = history(folder, (12, 8960, 3), BRIEF, lora=adapter, recompute=True, frozen_dtype="float8")
    yield compare(folder, "Width 1536, 3 blocks, LoRA on float8, recomputed", narrow, 1, precision="bf16-mixed")
    wan = history(folder, (12, 8960, 30), lora=adapter, recompute=True, frozen_dtype="bfloat16")
    yield compare(folder, "Wan 1.3B's shape, LoRA on bfloat16, recomputed", wan, 1, precision="bf16-mixed")


def ranks(folder: Path) -> Iterator[bool]:
    strategies: dict[str, Callable[[], Any]] = {"DDP": engine.DDP, "FSDP": engine.FSDP}
    strategies |= {f"ZeRO-{stage}": lambda stage=stage: engine.DeepSpeed(stage=stage) for stage in (1, 2, 3)}  # type: ignore[misc]
    size = (6, 2048, 8)
    weights(folder, *size)
    compare(folder, "", history(folder, (1, 64, 1), BRIEF), 1, devices=2, strategy=engine.DeepSpeed())
    for name, strategy in strategies.items():
        yield compare(folder, name, history(folder, size, BRIEF), 1, devices=2, strategy=strategy())


def stand_ins(folder: Path) -> dict[str, list[str]]:
    """What each experiment needs a user to supply. Where a Hub id would be asked for more than its size, a config."""
    for name in ("clips", "pictures"):
        (folder / name).mkdir()
    write_video(folder / "clips" / "a.mp4", iter(torch.zeros(2, 48, 80, 3, dtype=torch.uint8)), 16)
    (folder / "clips" / "a.txt").write_text("a prompt")
    Image.new("RGB", (512, 512)).save(folder / "pictures" / "a.png")
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    configs = {
        f"wan/{part}": published_config("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", part) for part in ("transformer", "vae")
    }
    configs["kl/vae"] = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        **levels,
    }
    for name, config in configs.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    clips, prompts = f"data.path={folder}/clips", f"data.path={folder}/clips/a.txt"
    return {
        "removal_wan": [clips, f"weights={folder}/wan", f"codec.weights={folder}/wan"],
        "removal_image_226m": [f"data.path={folder}/pictures", f"codec.weights={folder}/kl"],
        "ode_14b|wan_dmd|(dcm|scm|rcm|anyflow)_1_3b": [prompts],
        "tokens_9b": [clips, "regime.random_backbone=true"],
        r"wan|ltx2|wan_(5b|a14b)|.*_(14b|1_3b).*": [clips],
        "perceiver_base": [f"datasets={CONF.parent}/tests/tasks", *(f"data.tasks.{name}=null" for name in NO_SAMPLES)],
        ".*": [],
    }


def dry_run(experiment: str, overrides: list[str]) -> str:
    logging.getLogger("lightning_video").addHandler(kept := logging.StreamHandler(text := io.StringIO()))
    sys.argv = ["run", f"+experiment={experiment}", "dry_run=true", "trainer.accelerator=cpu", *overrides]
    runpy.run_module("lightning_video.run", run_name="__main__")
    logging.getLogger("lightning_video").removeHandler(kept)
    return text.getvalue()


def peak_in(report: str) -> str:
    found = re.search(r"Predicted peak memory.*: (.*B), in", report)
    return "no prediction" if found is None else found[1] + "*" * ("Validation is not" in report)


def table(folder: Path, names: list[str]) -> None:
    needs = stand_ins(folder)
    print("| Experiment | Parameters | Trained | Predicted peak | On each of 8, with FSDP |\n|---|--:|--:|--:|--:|")
    for name in names or sorted(path.stem for path in (CONF / "experiment").glob("*.yaml")):
        own = next(overrides for pattern, overrides in needs.items() if re.fullmatch(pattern, name))
        report = dry_run(name, own)
        counts = re.search(r"Parameters: ([\d,]+), .*\((.*)\)", report)
        size = f"{int(counts[1].replace(',', '')) / 1e6:,.1f} M | {counts[2]}" if counts else " | "
        large = re.fullmatch(r"([\d.]+) GB\*?", peak := peak_in(report))
        too_large = large is not None and float(large[1]) > USABLE * 80
        split = peak_in(dry_run(name, [*own, "strategy=fsdp", "trainer.devices=8"])) if too_large else ""
        print(f"| `{name}` | {size} | {peak} | {split} |", flush=True)


def main(mode: str = "sizes", *names: str) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning_video").addHandler(logging.NullHandler())
    logging.getLogger("lightning_video").propagate = False
    with tempfile.TemporaryDirectory() as own:
        folder = Path(os.environ.setdefault(SHARED, own))
        if mode == "table":
            return table(folder, list(names))
        LIBC.mallopt(M_MMAP_THRESHOLD, 2**18)  # freed tensors go back to the system at once
        if folder == Path(own):
            print("| Run | Parameters | Predicted | Measured | Error |\n|---|--:|--:|--:|--:|")
        if not all(list({"sizes": sizes, "ranks": ranks}[mode](folder))):
            sys.exit(f"A prediction is more than {TOLERANCE:.0%} from the measured peak.")


if __name__ == "__main__":
    main(*sys.argv[1:])
