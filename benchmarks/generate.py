"""Peak memory of `generate` for a video, and for one ten times as long. Each runs in a process of its own."""

import os
import subprocess
import sys
import tempfile

FRAMES = 180


def peak_mb(frames: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["run=starter:pyramid", "prompt=a red ball moves left", f"frames={frames}", f"output={folder}/a.mp4"]
        process = subprocess.Popen(
            [sys.executable, "-m", "lightning_video.generate", *settings], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("generate failed")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    short, long = peak_mb(FRAMES), peak_mb(10 * FRAMES)
    print(f"generate: {short:.0f} MB for {FRAMES} frames, {long:.0f} MB for {10 * FRAMES} ({long / short:.3f} times)")
