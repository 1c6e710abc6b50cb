"""`+experiment=wan` at Wan 1.3B's real size, beside a hand-written loop over stock diffusers.

It prints the speed of a step, and measured beside predicted memory. All weights are random, and nothing is fetched.
Without a GPU, or with `--small`, it runs a small model, which shows only that the script works.
"""

import argparse
import gc
import logging
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import hydra
import torch
from _measure import now, peak_mb, reset_peak
from _ours import without_spare_memory
from _stock_wan import WanLearner
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from lightning import Callback
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

import lightning_video as lv
from lightning_video import config
from lightning_video.backbones.published import published_config
from lightning_video.cli.command import CONF, plain
from lightning_video.core.run_dir import STARTERS
from lightning_video.media.video_out import write_video
from lightning_video.training.launch import Launch
from lightning_video.training.memory.dry_run import plan_of
from lightning_video.training.memory.estimate import predict
from lightning_video.training.settings import RunSettings

WARM_UP, TIMED = 2, 5  # steps
CAPTION = " ".join(["a red ball moves left"] * 20)
REAL = {"transformer": published_config("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "transformer"), "vae": {}}
SMALL = {
    "transformer": {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 64, "text_dim": 32},
    "vae": {"base_dim": 4, "num_res_blocks": 1},
}


def write_model(folder: Path, size: dict[str, Any]) -> None:
    """The text encoder has the real width at its output, and is otherwise tiny."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformer = WanTransformer3DModel.from_config(size["transformer"]).bfloat16().cpu()
    text = UMT5Config.from_pretrained(STARTERS / "text" / "text_encoder", d_model=transformer.config.text_dim)
    WanPipeline(
        AutoTokenizer.from_pretrained(STARTERS / "text" / "tokenizer"),
        UMT5EncoderModel(text),
        AutoencoderKLWan(**size["vae"]),
        UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        transformer,
    ).save_pretrained(folder)


def write_clips(folder: Path, frames: int, height: int, width: int) -> None:
    folder.mkdir()
    for name in "ab":
        write_video(folder / f"{name}.mp4", iter(torch.randint(256, (frames, height, width, 3), dtype=torch.uint8)), 16)
        (folder / f"{name}.txt").write_text(CAPTION)


class Meter(Callback):
    """The times at which steps end, and the peak of each phase."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peaks: dict[str, float] = {}

    def on_train_start(self, trainer: Any, regime: Any) -> None:
        self.device = regime.device
        reset_peak()

    def on_train_batch_end(self, trainer: Any, regime: Any, outputs: Any, batch: Any, index: int) -> None:
        self.ends.append(now())
        self.peaks["training"] = peak_mb()
        self.batch = batch.chunks[0].latents.cpu(), batch.text.rows.cpu()

    def on_validation_start(self, trainer: Any, regime: Any) -> None:
        reset_peak()

    def on_validation_end(self, trainer: Any, regime: Any) -> None:
        self.peaks["validation"] = peak_mb()


def ours(folder: Path, overrides: list[str]) -> tuple[Meter, dict[str, float], int]:
    """Also the predicted megabytes of each phase, and the LoRA's rank."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        values = plain(hydra.compose("config", ["+experiment=wan", *overrides]))
    regime, data = (config.build(values[key], key, trust=False) for key in ("regime", "data"))
    steps, trainer = WARM_UP + TIMED, values["trainer"] | {"enable_progress_bar": False}
    lv.fit(regime, data, steps=steps, output_dir=folder, callbacks=[meter := Meter()], **trainer)
    shutil.rmtree(folder)
    phases = predict(plan_of(regime, data, Launch(RunSettings(steps=steps, trainer=trainer)))).phases
    regime.codec.vae.cpu()
    return meter, {name: sum(parts.values()) / 1e6 for name, parts in phases.items()}, values["lora"]["rank"]


def seconds_a_step(ends: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(ends[WARM_UP - 1 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small model, also on a GPU")
    has_gpu = torch.cuda.is_available()
    small = parser.parse_args().small or not has_gpu
    frames, height, width = (5, 32, 48) if small else (33, 480, 832)
    logging.getLogger("lightning_video").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "wan", SMALL if small else REAL)
        write_clips(folder / "clips", frames, height, width)
        places = [f"weights='{folder}/wan'", f"data.path='{folder}/clips'", f"data.cache='{folder}/cache'"]
        sizes = [f"data.size=[{height},{width}]", f"regime.window.chunk={frames // 4 + 1}", "data.validation=0.5"]
        line = [*places, *sizes, "regime.sampler.steps=2"]
        with without_spare_memory():
            meter, predicted, rank = ours(folder / "run", line)
        meters = {"same_memory": meter}
        for variant, more in (
            {"default": [], "compiled": ["+regime.transformer.compile=true"]}.items() if has_gpu else ()
        ):
            gc.collect()
            meters[variant] = ours(folder / "run", [*line, *more])[0]
        gc.collect()
        learner = WanLearner(folder / "wan" / "transformer", rank, "bf16-mixed", meter.device)
        reset_peak()
        stock_ends = [learner.step(*meter.batch) or now() for _ in range(WARM_UP + TIMED)]

    stock = seconds_a_step(stock_ends)
    where = torch.cuda.get_device_name() if has_gpu else f"No GPU, but {meter.device.type}"
    print(f"{where}: a LoRA step on {'a small model' if small else 'Wan 1.3B'}, {frames} frames of {height}x{width}")
    print(f"  stock            {stock:8.3f} s")
    for variant, each in meters.items():
        own = seconds_a_step(each.ends)
        print(f"  {variant:17}{own:8.3f} s  {stock / own:.2f}x  {each.peaks['training']:8.0f} MB")
    print(f"Peak memory of same_memory{'' if has_gpu else ', measured as that of the whole process'}")
    for phase, size in predicted.items():
        print(f"  {phase:17}{meter.peaks[phase]:8.0f} MB measured  {size:8.0f} MB predicted")
    print(f"  stock's training {peak_mb():8.0f} MB measured, without a VAE")


if __name__ == "__main__":
    main()
