"""Training steps and sampling, beside hand-written loops over stock diffusers. It uses a GPU if there is one.

The variants take turns in one process, and each time is a median. The headline is the section `wan`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import _h100
import _headline
import _ours
import _stock
import _workload as w
import torch
from _measure import DEVICE, PRECISION, differences, matmul_rate, peak_mb, seconds, weights_mb

from lightning_video import options as o

ROUNDS = {"wan": 3, "history": 7, "compiled": 3, "wide": 1, "pyramid": 3, "dmd": 3, "sampling": 3, "overhead": 7}
SECTIONS = [*ROUNDS, "h100"]
AGREEMENT = "  Relative to stock in fp32, the output differs by {:.0e} and gradients by {:.0e}"
# A CPU without bf16 instructions would take hours over bf16.
HEADLINE = "bf16-mixed" if torch.cpu.get_capabilities().get("avx512_bf16") else PRECISION
MEMORY_STEPS = 2  # the second holds the optimizer's state


def settings_of(shape: w.Shape) -> dict[str, dict[str, Any]]:
    return {
        "least_memory": {"recompute": True},
        "same_memory": {"recompute": o.Recompute(keep_gb=shape.keep_gb)},
        "fastest": {"recompute": False},
    }


def print_own_peak(shape: w.Shape, variant: str, weights: Path) -> None:
    """Over what the imports hold, which are the same for every variant."""
    before, batch = peak_mb(), shape.data()
    if variant == "stock":
        learner = _stock.Learner(weights)
        for _ in range(MEMORY_STEPS):
            _stock.history_step(learner, batch)
    else:
        _ours.fit(_ours.history(weights, **settings_of(shape)[variant]), batch, MEMORY_STEPS)
    print(peak_mb() - before)


def peak_of(shape: str, variant: str, weights: Path) -> float:
    """glibc is told to hand back every freed tensor, so that resident memory is what is in use."""
    command = [sys.executable, __file__, "--peak", shape, variant, str(weights)]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
    return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def timed(turns: _ours.Turns, regime: Any, shape: w.Shape, rounds: int) -> dict[str, dict[str, float]]:
    times, rate = turns.run(regime, shape.data(), rounds), matmul_rate()
    rows = {name: {"seconds": median(times[name])} for name in (*turns.others, *turns.ours)}
    for name, row in rows.items():
        row["matmul_share"] = turns.flops[name.removesuffix("_compiled")] / row["seconds"] / rate
    return rows


def history(shape_name: str, weights: Path, rounds: int, variants: tuple[str, ...]) -> dict[str, dict[str, float]]:
    shape = w.SHAPES[shape_name]
    with ThreadPoolExecutor(min(torch.get_num_threads(), 2)) as pool:
        names = "stock", *variants
        peaks = dict(zip(names, pool.map(lambda name: peak_of(shape_name, name, weights), names), strict=True))
    stock = {"stock": partial(_stock.history_step, _stock.Learner(weights), shape.data())}
    turns = _ours.Turns({name: settings_of(shape)[name] for name in variants}, stock)
    rows = timed(turns, _ours.history(weights, recompute=True), shape, rounds)
    return {name: row | {"peak_mb": peaks[name]} for name, row in rows.items()}


def compiled(shape: w.Shape, weights: Path, rounds: int) -> dict[str, dict[str, float]]:
    learners = {"stock": _stock.Learner(weights), "stock_compiled": _stock.Learner(weights, compiled=True)}
    stock = {name: partial(_stock.history_step, learner, shape.data()) for name, learner in learners.items()}
    ours = {"fastest": {"recompute": False}, "fastest_compiled": {"recompute": False, "compile": True}}
    return timed(_ours.Turns(ours, stock), _ours.history(weights), shape, rounds)


def pyramid(shape: w.Shape, weights: Path, rounds: int) -> dict[str, dict[str, float]]:
    ours = {name: settings_of(shape)[name] for name in ("least_memory", "fastest")}
    turns = _ours.Turns(ours, {"stock": partial(_stock.pyramid_step, _stock.Learner(weights), shape.data())})
    return timed(turns, _ours.pyramid(weights, recompute=True), shape, rounds)


def dmd(shape: w.Shape, weights: Path, rounds: int) -> dict[str, dict[str, float]]:
    plain, regime = _stock.Distillation(weights), _ours.dmd(weights, recompute=True)
    ours = {name: settings_of(shape)[name] for name in ("least_memory", "fastest")}
    turns = _ours.Turns(ours, {"stock": partial(plain.cycle, shape.data())}, length=w.RATIO)
    rows = timed(turns, regime, shape, rounds)
    three = weights_mb(plain.student.network, plain.critic.network, plain.teacher)
    return {n: row | {"weights_mb": three if n == "stock" else weights_mb(regime.networks)} for n, row in rows.items()}


def sampling(shape: w.Shape, weights: Path, rounds: int) -> dict[str, dict[str, float]]:
    batch = shape.data()
    samplers = {"stock": partial(_stock.sample, _stock.pipeline(weights)), "ours": _ours.sampler(weights)}
    times = [{name: seconds(partial(each, batch)) for name, each in samplers.items()} for _ in range(1 + rounds)]
    return {name: {"seconds": median(each[name] for each in times[1:])} for name in samplers}


def overhead(shape: w.Shape, weights: Path, rounds: int) -> float:
    _ours.fit(_ours.history(weights), shape.data(), rounds + 1, watch := _ours.Overhead())
    return median(watch.shares[1:])


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def agreement(shape: w.Shape, weights: Path) -> tuple[float, float]:
    """In fp32, the largest difference from stock of the output and of any gradient, over its largest value."""
    learner, regime, batch = _stock.Learner(weights), _ours.history(weights), shape.data()
    regime.configure_model()
    ours = regime.to(DEVICE).networks.trained_parameters("transformer")
    latents, history = batch.chunks[0]
    latents, text, time, frames = (
        x.to(DEVICE) for x in (latents, batch.text.rows, torch.rand(shape.batch), history.frames)
    )
    given = latents, time, batch.text.on(DEVICE), history._replace(frames=frames)
    return differences(
        (ours, lambda: regime.denoiser("transformer")(*given) - latents),
        (learner.network, lambda: _stock.velocity(learner.network, latents, time, text, frames, fp32=True) - latents),
    )


def show(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    columns = {
        "seconds": "{:8.3f} s",
        "speed": "{:5.2f}x",
        "peak_mb": "{:6.0f} MB at peak",
        "weights_mb": "{:6.0f} MB of weights",
        "matmul_share": "{:4.0%} of the matmul rate",
        **{kind: f"{{:5.2f}} s {kind}" for kind in _h100.RATES},
        "activations_gb": "{:5.1f} GB of activations",
    }
    print(f"\n{title}")
    for name, given in rows.items():
        row = {**given, "speed": rows["stock"]["seconds"] / given["seconds"]}
        print(f"  {name:17}", *(form.format(row[key]) for key, form in columns.items() if key in row), sep="  ")
    sys.stdout.flush()


def report(section: str, weights: Path, rounds: int) -> None:
    shape = w.SHAPES["wide" if section == "wide" else "small"]
    if section == "history":
        show(f"A history step: {shape}", rows := history("small", weights, rounds, tuple(settings_of(shape))))
        if rows["same_memory"]["peak_mb"] > rows["stock"]["peak_mb"]:
            print("  same_memory is over stock's peak on this device; lower keep_gb in _workload.py")
        print(AGREEMENT.format(*agreement(shape, weights)))
    elif section == "wide":
        show(f"At Wan 1.3B's width: {shape}", history("wide", weights, rounds, ("same_memory", "fastest")))
    elif section == "overhead":
        print(f"\nLightning and bookkeeping: {overhead(shape, weights, rounds):.1%} of the fastest history step")
    else:
        title, measure = {
            "compiled": ("A history step with compiled blocks", compiled),
            "pyramid": (f"A pyramid step of {list(w.PYRAMID_ITEMS)} items", pyramid),
            "dmd": (f"A DMD cycle of 1 student and {w.RATIO} critic updates", dmd),
            "sampling": (f"Sampling {w.SAMPLED_CHUNKS} chunks in {w.SAMPLING_STEPS} guided steps each", sampling),
        }[section]
        show(title, measure(shape, weights, rounds))


def headline(weights: Path, arguments: argparse.Namespace) -> None:
    frames, rounds = arguments.latent_frames, arguments.rounds or ROUNDS["wan"]
    with contextlib.redirect_stdout(sys.stderr):  # where libraries print
        output, gradients = _headline.agreement(frames)
        rows = _headline.timed(weights, frames, arguments.precision, rounds, arguments.diffsynth)
    tokens = frames * _headline.FRAME_TOKENS
    facts = {"tokens": tokens, "blocks": _headline.SIZE.num_layers, "precision": arguments.precision}
    if arguments.json:
        facts |= {"threads": torch.get_num_threads(), "output_error": output, "gradient_error": gradients}
        return print(json.dumps(rows | facts))
    show("A LoRA step of Wan at 1.3B's width: {blocks} blocks, {tokens} tokens, {precision}".format(**facts), rows)
    print(AGREEMENT.format(output, gradients))
    for name, row in list(rows.items())[1:]:
        print(f"  {name:17}", *(f"{share:4.0%} {kind}" for kind, share in row["profile"].items()), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    kind.add_argument("--json", action="store_true", help="print the headline alone, as JSON")
    kind.add_argument("--peak", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, help="timed runs of each variant, after one that warms up")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], default=HEADLINE, help="of the headline")
    lengths = range(1, _headline.MOST_FRAMES + 1)
    parser.add_argument("--latent-frames", type=int, default=3, choices=lengths, metavar="N", help="at 480x832")
    parser.add_argument("--diffsynth", type=Path, help="a folder that holds DiffSynth-Studio's package, to time it too")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.diffsynth and not (arguments.diffsynth / "diffsynth").is_dir():
        parser.error(f"first run: pip install --no-deps --target {arguments.diffsynth} diffsynth==2.1.12")
    if arguments.peak:
        shape, variant, weights = arguments.peak
        return print_own_peak(w.SHAPES[shape], variant, Path(weights))

    with tempfile.TemporaryDirectory() as folder:

        def saved(shape: str) -> Path:
            if not (weights := Path(folder, shape)).exists():
                _headline.saved(_headline.SIZE, weights) if shape == "wan" else w.SHAPES[shape].save_weights(weights)
            return weights

        if arguments.json:
            return headline(saved("wan"), arguments)
        where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU threads: {torch.get_num_threads()}"
        print(f"{where}, {PRECISION}, {matmul_rate() / 1e9:.0f} GFLOP/s in a large matrix product")
        for section in arguments.only:
            if section == "wan":
                headline(saved("wan"), arguments)
            elif section == "h100":
                show("An estimate, not a measurement: Wan 1.3B at 480x832x81 on an H100", _h100.estimate(saved("wan")))
            else:
                report(section, saved("wide" if section == "wide" else "small"), arguments.rounds or ROUNDS[section])


if __name__ == "__main__":
    main()
