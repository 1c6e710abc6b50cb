"""Comparing `generate` with what the program on a model card made."""

from unittest import mock

import torch

from tests.contracts.stock_sampling import run_card, watching
from tests.reference.loading import Replay


def assert_generates(regime, stock, surplus=0):
    """On stock's noise, and in as many network calls, but for stock's `surplus`."""
    draws = Replay(**stock["drawn"])
    assert stock["prompt"] == regime.text.prefix + "your prompt"
    with mock.patch("lightning_video.methods.prompting.Draws", return_value=draws), watching() as ours:
        frames = regime.generate("your prompt").frames
    found, expected = (torch.cat(each["latents"], 2) for each in (stock, ours))
    error = (found - expected).norm() / expected.norm()
    print(f"relative L2 {error:.1e} in {stock['calls']} calls")
    assert draws.used_up()
    assert error < 1e-4
    assert stock["calls"] == ours["calls"] + surplus > 0
    assert 0 <= len(frames) - len(stock["pixels"]) < 4  # stock trims to 4n + 1 frames
    torch.testing.assert_close(255 * stock["pixels"], frames[: len(stock["pixels"])].float(), atol=1, rtol=0)


def assert_card_generates(regime, folder, *links):
    """`links` are the folders on this disk that the card asks for."""
    for link in links:
        assert f"`{link.name}`, or link that here" in (folder / "README.md").read_text(encoding="utf-8")
        (folder / link.name).symlink_to(link)
    assert_generates(regime, run_card(folder))
