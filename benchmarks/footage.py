"""How `prepare` scales: `python benchmarks/footage.py`. It takes about six minutes of one core, and fails on a miss.

Each measurement has a process of its own, and counts CPU time and peak memory from the end of its imports.
"""

import contextlib
import io
import json
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

FEW, MANY = 40, 400
MINUTES, RATE = 10, 30


def write_clip(path: Path, frames: int, height: int, width: int, seed: int) -> None:
    """A square that crosses a gradient."""
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".txt").write_text(f"square {seed}")
    ground = np.linspace(*np.random.default_rng(seed).integers(0, 256, (2, 3)), width).astype(np.uint8)
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast", "bf": "0"})
        stream.height, stream.width = height, width
        for index in range(frames):
            pixels = np.tile(ground, (height, 1, 1))
            pixels[height // 4 : height // 2, index * width // (2 * frames) :][:, : height // 4] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def repeat(clip: Path, times: int) -> None:
    """Make a clip longer by copying its packets, which costs no encoding."""
    short = clip.replace(clip.with_suffix(".short"))
    with av.open(short) as source, av.open(clip, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for index, (data, is_key) in enumerate(packets * times):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, RATE), is_key
            packet.pts, packet.dts, packet.duration = index, index, 1
            target.mux(packet)
    short.unlink()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def child(work: str, *arguments: str) -> None:
    import lightning_video.cli.experiment  # noqa: F401
    from lightning_video.media.video_in import iter_frames

    memory, began, printed = peak_megabytes(), time.process_time(), io.StringIO()
    if work == "read":
        counts = [sum(1 for _ in iter_frames(Path(arguments[0])))]
    else:
        sys.argv[1:] = arguments
        with contextlib.redirect_stdout(printed):
            runpy.run_module("lightning_video.prepare", run_name="__main__")
        counts = list(map(int, re.findall(r"Encoded (\d+) clips and (\d+) captions", printed.getvalue())[0]))
    print(json.dumps({"seconds": time.process_time() - began, "megabytes": peak_megabytes() - memory, "n": counts}))


def measure(label: str, *arguments: object) -> dict[str, Any]:
    line, environment = [sys.executable, __file__, *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(line, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(done.stderr)
    result = dict(json.loads(done.stdout))
    counts = ("{} frames" if len(result["n"]) == 1 else "{} clips and {} captions encoded").format(*result["n"])
    print(f"{label:<34}{result['seconds']:7.1f} s{result['megabytes']:7.0f} MB   {counts}", flush=True)
    return result


def main(root: Path) -> None:
    def prepare(label: str, name: str, *extra: str) -> dict[str, Any]:
        places = f"data.path={root / name}", f"data.cache={root / name}_cache", f"output_dir={root / name}_report"
        return measure(label, "prepare", *places, "trainer.accelerator=cpu", *extra)

    for name, count in (("few", FEW), ("many", MANY)):
        for number in range(count):
            write_clip(root / name / f"{number}.mp4", 36, 180, 320, number)
    write_clip(root / "long" / "clip.mp4", 2 * RATE, 1080, 1920, 0)
    repeat(root / "long" / "clip.mp4", 30 * MINUTES)

    few, many = prepare(f"prepare, {FEW} clips", "few"), prepare(f"prepare, {MANY} clips", "many")
    again = prepare(f"prepare, the {MANY} again", "many")
    read = measure(f"{MINUTES} minutes of 1080p, every frame", "read", root / "long" / "clip.mp4")
    long = prepare(f"{MINUTES} minutes of 1080p, prepare", "long", "data.fps=16")
    ratio, growth = many["seconds"] / few["seconds"], many["megabytes"] - few["megabytes"]
    claims = {
        f"ten times the clips take {ratio:.1f} times as long": ratio < 12 and many["n"][0] == MANY,
        f"and {growth:.0f} MB more": growth < 50,
        "a second prepare encodes nothing": again["n"] == [0, 0],
        "the long clip needs under 1 GB": max(read["megabytes"], long["megabytes"]) < 1000,
        "and is read to its end": read["n"] == [60 * MINUTES * RATE],
    }
    for claim, holds in claims.items():
        print(f"{'ok  ' if holds else 'MISS'} {claim}")
    raise SystemExit(not all(claims.values()))


if __name__ == "__main__":
    if sys.argv[1:]:
        child(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
