"""Removal's peak memory on a long clip, against a short one: `python benchmarks/removal_memory.py`."""

import resource
import tempfile
from pathlib import Path

import torch
from PIL import Image

import lightning_video as lv
from lightning_video.media.video_out import write_video

HEIGHT, WIDTH = 360, 640
LENGTHS = (90, 900)


def main() -> None:
    regime, peaks = lv.load("starter:removal"), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mask = Image.new("L", (WIDTH, HEIGHT))
        mask.paste(255, (300, 160, 340, 200))
        mask.save(folder / "mask.png")
        for length in LENGTHS:
            frames = (torch.full((HEIGHT, WIDTH, 3), index % 256, dtype=torch.uint8) for index in range(length))
            write_video(folder / "clip.mp4", frames, 30)
            regime.result.write(
                regime.request(input=folder / "clip.mp4", mask=folder / "mask.png"), folder / "result.mp4"
            )
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"{LENGTHS[1]} frames need {peaks[1] / peaks[0]:.2f} times the peak memory of {LENGTHS[0]}.")


if __name__ == "__main__":
    main()
