"""Every notebook runs as it is, in a real kernel."""

import ast
import os
from pathlib import Path

import pytest

from tests.tiny import summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# What the text of each promises.
LEARNED = {
    "fine_tuning": lambda scores: scores["val/training_set_loss"] < 0.5 * scores["val/training_set_loss_before"],
    "distilling": lambda scores: scores["val/follows_prompt"] > scores["val/follows_prompt_before"] + 0.3,
    "ldr": lambda scores: scores["val/id_pos_centred"] < 0.5 * scores["val/id_pos_centred_before"],
    "removal": lambda scores: scores["val/hole_psnr"] > scores["val/hole_psnr_mean_fill"] + 3,
    "extending": lambda scores: scores["step"] > 0,
}


def assert_the_look_follows_its_trigger(outputs):
    texts = (output.get("data", {}).get("text/plain", "") for output in outputs)
    print(scores := ast.literal_eval(next(text for text in texts if text.startswith("{'base'"))))
    base, triggered, plain = scores.values()
    assert abs(base["look"]) < 0.1 and abs(plain["look"]) < 0.1 and abs(triggered["look"] - 1) < 0.2
    assert plain["follows"] >= 0.9 and triggered["follows"] >= 0.5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plays_its_videos(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    notebook = nbformat.read(path, as_version=4)
    try:
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, startup_timeout=300).execute()
    finally:
        nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("<video" in output.get("data", {}).get("text/html", "") for output in outputs)
    if path.stem == "fine_tuning":
        assert_the_look_follows_its_trigger(outputs)
    runs = list(tmp_path.glob("runs/*/*"))
    assert runs
    assert all(LEARNED[path.stem](summary(run)) for run in runs), [summary(run) for run in runs]
