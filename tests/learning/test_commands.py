"""Every command and example in the README and the docs runs, page by page, in a folder with the files that they name.

Training is cut to a few steps on little data; the other tests here train at full length.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
from PIL import Image

import lightning_video as lv
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames, write_video
from tests.contracts.test_docs import PAGES, ROOT
from tests.helios.files import write_recipe
from tests.helios.test_recipes import SMALLEST
from tests.tiny import PROFILES, command

BLOCK = re.compile(r"(?ms)^(?:<!-- needs: (\w+) -->\n)?```(sh|python)\n(.*?)^```")
OURS = "lightning_video."
SOURCES = {"data", "data.sources"}
# Each is a target whose recipe runs here by another name.
TARGETS = {"demo": "python -m lightning_video.run +experiment=dmd", "test": None}


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    assert {needs for needs, _, _ in found} <= {"", "gpu", "download"}
    return [(language, text) for needs, language, text in found if not needs]


def lay_out(folder, page):
    """The files that a reader is taken to have."""
    for name in ("my_clips", "stock"):
        (folder / name).mkdir()
        clips = [BallClip(name, number, 8) for number in range(4)]
        for clip in clips:
            write_video(folder / name / f"{clip.number}.mp4", to_frames(clip.render(72)), 16)
            (folder / name / f"{clip.number}.txt").write_text(clip.caption)
    (folder / "stock" / "metadata.csv").write_text("video,prompt\n0.mp4,a ball\n1.mp4,another ball\n")
    shutil.copy(folder / "my_clips" / "0.mp4", folder / "clip.mp4")
    mask = Image.new("L", (64, 64))
    mask.paste(255, (20, 20, 40, 40))
    mask.save(folder / "mask.png")
    for name in ("photo", "other"):
        Image.radial_gradient("L").resize((64, 64)).convert("RGB").save(folder / f"{name}.png")
    rows = [{"image": "photo.png"}, {"image": "other.png"}] if "image" in page.stem else [{"video": "clip.mp4"}]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row | {"prompt": "background"}) + "\n" for row in rows))
    write_recipe(folder / "stage_1_init.yaml", SMALLEST)
    write_recipe(folder / "correct.yaml", {"training_config.learning_rate": 1e-5})


def shortened(arguments):
    typed = {each.lstrip("+").partition("=")[0]: each.partition("=")[2] for each in arguments}
    kept = [each for each in arguments if not each.startswith("steps=")]
    if "resume" in typed:
        return [*kept, "steps=3"]
    if "dry_run" in typed or "experiment" not in typed:
        return arguments
    profile = PROFILES.get(typed["experiment"])
    fixed = ("model.",) * bool(typed.keys() & {"weights", "teacher"}) + ("data.",) * bool(typed.keys() & SOURCES)
    tiny = [each for each in (profile and profile.tiny) or () if not each.lstrip("+").startswith(fixed)]
    tiny = [each for each in tiny if each.lstrip("+").partition("=")[0] not in typed]
    return [*kept, *tiny, "steps=2", *["hydra.sweeper.n_trials=2"] * ("search" in typed)]


def run_line(line):
    words = shlex.split(line, comments=True)
    if not words:
        return
    if words[0] == "make":
        return run_line(TARGETS[words[1]] or "")
    assert words[0] == "python", f"do not know how to run {line}"
    if words[1] == "-m" and words[2].startswith(OURS):
        name, arguments = words[2].removeprefix(OURS), words[3:]
        words = [*words[:3], *(arguments := shortened(arguments) if name == "run" else arguments)]
        if not any(each.startswith("trainer.devices=") for each in arguments) or "dry_run=true" in arguments:
            return command(name, *arguments)  # in this process, which saves the imports
    words = [str(ROOT / word) if word.startswith(("benchmarks/", "studies/")) else word for word in words]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, *words[1:]], check=True, timeout=900, env=environment)


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))  # so that a run can name its classes
    fit, names = lv.fit, vars(module)
    monkeypatch.setattr(lv, "fit", lambda *given, **settings: fit(*given, **settings | {"steps": 2}))
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, page)
    before = set(Path().rglob("*"))
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        else:
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line)
    assert "__builtins__" in names or "dry_run" in str(blocks(page)) or set(Path().rglob("*")) > before
