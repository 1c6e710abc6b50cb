"""Prompts as people type and save them."""

import pytest
import torch

import lightning_video as lv
from lightning_video.cli.command import _as_typed
from lightning_video.core.errors import UserError
from lightning_video.data import read_video
from lightning_video.methods.result import Result
from lightning_video.regimes import Regime
from lightning_video.scoring.ball import judge
from tests.tiny import command


@pytest.mark.parametrize(
    "prompt",
    [
        "a, b",
        'it\'s "so"',
        "'a' and 'b'",
        "${x}",
        r"\${x} \\${y}",
        "a=b [c] {d: e}",
        "海辺, é",
        "ends in \\",
        "12",
        "(x",
    ],
)
def test_a_prompt_arrives_as_typed(prompt, monkeypatch, tmp_path):
    requests = []
    monkeypatch.setattr(Regime, "restore", lambda self, run: self)
    monkeypatch.setattr(Result, "write", lambda self, request, output: requests.append(request))
    command("generate", "run=starter:history", f"prompt={prompt}", f"output={tmp_path}")
    assert [request.prompt for request in requests] == [prompt]


def test_quotes_round_a_prompt_are_dropped():
    assert _as_typed('prompt="a ${x} ball"') == _as_typed("prompt=a ${x} ball")


def test_a_prompts_file_gives_a_video_for_each_line(tmp_path):
    prompts = ["a red ball moves left", "a blue ball, ${海}"]
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-16")
    command("generate", "run=starter:pyramid", f"prompts={tmp_path}/prompts.txt", "frames=3", f"output={tmp_path}/out")
    for number, prompt in enumerate(prompts, 1):
        expected = lv.load("starter:pyramid").generate(prompt, frames=3).frames.float()
        assert (read_video(tmp_path / "out" / f"{number:04d}.mp4").frames - expected).abs().mean() < 4
        assert (tmp_path / "out" / f"{number:04d}.txt").read_text(encoding="utf-8") == f"{prompt}\n"


def test_a_script_changes_the_prompt_from_chunk_to_chunk(tmp_path):
    prompts, regime = ["a red ball moves left", "a blue ball moves up"], lv.load("starter:pyramid")
    (tmp_path / "script.txt").write_text("\n".join(prompts))
    command("generate", "run=starter:pyramid", f"script={tmp_path}/script.txt", "hold=2", f"output={tmp_path}/out")
    changing, steady = read_video(tmp_path / "out").frames, regime.generate(prompts[0]).frames
    assert torch.equal(changing, regime.generate(prompts, hold=2).frames)
    assert torch.equal(changing[:18], steady[:18])
    assert not torch.equal(changing[18:27], steady[18:27])
    assert judge(changing[:18].permute(3, 0, 1, 2)[None] / 127.5 - 1, prompts[:1]).follows.all()
    with pytest.raises(UserError, match="ends before the last prompt"):
        regime.generate(prompts, frames=9)
