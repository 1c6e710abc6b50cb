"""Sources with their own sizes, lengths and repeats; whole clips; small sets; and a range of noise."""

from collections import Counter

import pytest
import torch

import lightning_video as lv
from lightning_video import data
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.clips import mixture
from lightning_video.datasets.ranks import Ranks
from lightning_video.diffusion.flow import FlowSchedule
from lightning_video.regimes import HistoryRegime
from lightning_video.training.memory.examples import examples
from tests import layouts, variants
from tests.datasets.fine_tuning import line, starter, still, surveyed, tuned
from tests.distributed.launching import assert_close_runs, assert_identical_runs, on_two_ranks, run_cases
from tests.made_footage import captioned
from tests.tiny import command, summary


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """Large stills, and small clips of 7, 14 and 30 frames."""
    root = tmp_path_factory.mktemp("usual")
    for number, count in enumerate((7, 14, 30)):
        captioned(root / "clips" / f"{count}.mp4", count, first=number)
    for number in range(4):
        still(root / "stills" / f"still{number}.png", number)
    stills = {"path": root / "stills", "size": [64, 96], "repeats": 3}
    return {"stills": stills, "clips": {"path": root / "clips", "lengths": [9, 13]}}


def typed(sources):
    return "data.sources=" + str(sources).replace("PosixPath(", "").replace(")", "").replace("'", "")


def test_an_epoch_shows_each_item_as_often_as_its_source_repeats_at_that_size_and_length(usual):
    folder = surveyed(sources=usual, chunk=5, encoded=True)
    items = folder.splits.training
    order = mixture(items, folder.weights, 1, 0, folder.repeats)
    for epoch in range(2):
        clips = (items[order.at(epoch * order.steps + step)].clip for step in range(order.steps))
        assert Counter((clip.caption, clip.length, *clip.format[:2]) for clip in clips) == {
            **{(f"still{number}", 1, 64, 96): 3 for number in range(4)},
            **{(name, length, 32, 32): 1 for name, length in (("7", 5), ("14", 13), ("30", 13))},
        }
    assert folder.check()[:2] == (32, 32)  # videos are generated at the size of the clips


def test_the_dry_run_takes_each_source_at_its_own_largest_shape(usual):
    folder, regime = data.VideoFolder(sources=usual, size=(32, 32), batch_size=1), starter(chunk=5)
    regime.check(folder)
    found = [batch.chunks[0].latents.shape[2:] for batch in examples(folder, regime).training]
    stride = regime.codec.stride
    assert found == [(4, 32 // stride, 32 // stride), (1, 64 // stride, 96 // stride)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"repeats": 2, "weight": 2}, "weight and repeats"),
        ({"repeats": 0}, "sources.a.repeats=0"),
        ({"repeat": 2}, "did you mean 'repeats'"),
        ({"size": [32]}, "sources.a.size"),
        ({"stride": 2, "windows": 2}, "remove one"),
        ({"mask_path": "nowhere"}, "holds no mask"),
    ],
)
def test_a_wrong_source_is_refused(settings, cause, usual):
    with pytest.raises(UserError, match=cause):
        data.VideoFolder(sources={"a": {"path": usual["clips"]["path"], **settings}}).check()


def test_a_small_set_trains_whole_and_its_loss_says_so(usual, tmp_path):
    run = tuned(tmp_path / "run", typed(usual), "keep_best={metric:val/training_set_loss}")
    assert "7 clips: 10 chunks to train on, 0 held out" in (run / "run.log").read_text()
    assert {name for name in summary(run) if "loss" in name} == {
        "val/training_set_loss",
        "val/training_set_loss_before",
    }
    assert RunDir(run).best()["metric"] == "val/training_set_loss"
    assert "training_set_loss" in (run / "report.html").read_text()
    scores = lv.score(lv.load(run), data.VideoFolder(sources=usual, size=(32, 32)), accelerator="cpu")
    assert scores["val/training_set_loss"] == pytest.approx(summary(run)["val/training_set_loss"], rel=1e-4)
    previews = RunDir(run).checkpoint()["lightning_video"]["scores"]["clips"][""]
    assert previews.shape[1:4] == (9, 32, 32)  # not a long video at the size of the stills


def test_a_run_that_goes_by_the_held_out_loss_holds_some_out(usual, tmp_path):
    run = tuned(tmp_path / "run", typed(usual), "objective=val/loss", "steps=1")
    assert "val/loss" in summary(run)


def test_twenty_clips_are_split_and_a_run_keeps_its_choice(tmp_path):
    for number in range(19):
        still(tmp_path / f"still{number}.png", number)
    small = surveyed(tmp_path, encoded=True)
    assert (len(small.splits.training), len(small.splits.validation), small.scores_training_set) == (19, 8, True)
    assert not surveyed(tmp_path, encoded=True, validation=0.1).scores_training_set
    still(tmp_path / "more.png", 19)
    large = surveyed(tmp_path, encoded=True)
    assert (len(large.splits.training), len(large.splits.validation), large.scores_training_set) == (18, 2, False)
    large.past = small.state_dict()
    large.fill(large.needs, Ranks())
    assert (len(large.splits.training), large.held_out, large.comparable) == (20, small.held_out, True)


@pytest.mark.parametrize(("name", "frames"), [("wan21_t2v", 81), ("wan22_ti2v", 121), ("ltx2", 121)])
def test_a_clip_trains_whole_up_to_the_published_length(name, frames, tmp_path):
    regime = HistoryRegime.from_pretrained(getattr(layouts, name)(tmp_path / "base"), history=False)
    for count in (43, frames):
        captioned(tmp_path / "clips" / f"{count}.mp4", count, 16, 16)
    folder = data.VideoFolder(tmp_path / "clips", size=(64, 64))
    folder.settle(regime, Ranks(), regime.check)
    assert [clip.spans for clip in folder.clips] == [((0, 41),), ((0, frames),)]
    folder.past = {"ends": True}  # as 0.1.0 left it
    folder.settle(regime, Ranks(), regime.check)
    assert folder.clips[0].spans == ((0, 41), (2, 43))
    assert regime.codec.pixel_frames(regime.latent_frames(None)) == frames


def test_a_run_with_the_earlier_defaults_resumes_under_its_command(tmp_path):
    for number in range(2):
        captioned(tmp_path / "clips" / f"{number}.mp4", 10, first=number)
    same = [
        each for each in line(f"data.path={tmp_path}/clips", "++trainer.limit_val_batches=0") if "chunk" not in each
    ]
    command("run", *same, "regime.window.chunk=2", "data.validation=0.1", f"output_dir={tmp_path}/run")
    before = RunDir(tmp_path / "run").checkpoint()["VideoFolder"]
    command("run", *same, "steps=3", f"resume={tmp_path}/run")
    assert RunDir(tmp_path / "run").checkpoint()["VideoFolder"] == before


@pytest.mark.parametrize("weighting", ["uniform", "logit_normal"])
def test_a_noise_range_cuts_the_distribution_and_keeps_its_shape(weighting):
    whole, cut = (FlowSchedule(weighting=weighting, shift=3.0, noise_range=own) for own in (None, (0.5, 0.9)))
    sigmas, inside = (each.sigma(each.draw(Draws((0,), range(3000))), (1, 2, 2)) for each in (whole, cut))
    assert 0.5 <= inside.min() < 0.505 < 0.895 < inside.max() <= 0.9 + 1e-9
    shares = torch.tensor([0.25, 0.5, 0.75]).double()
    expected = sigmas[(sigmas >= 0.5) & (sigmas <= 0.9)].quantile(shares)
    torch.testing.assert_close(inside.quantile(shares), expected, atol=0.015, rtol=0)
    assert FlowSchedule(noise_range=(0.9, 1)).sigma(torch.zeros(1), (1, 2, 2)) == 1


def test_a_noise_range_must_reach_each_trained_expert(tmp_path, refusal):
    own = variants.tuning("wan22_i2v", tmp_path, "regime.schedule.noise_range=[0,0.8]")
    assert "set regime.experts=low" in refusal("run", *own)


@pytest.mark.slow
@pytest.mark.multiprocess
@pytest.mark.timeout(900)
def test_repeats_buckets_and_masks_are_the_same_on_two_ranks_and_after_a_resume(usual, tmp_path):
    still(tmp_path / "masks" / "14.png", 5)
    sources = usual | {"clips": usual["clips"] | {"mask_path": tmp_path / "masks"}}
    own = [typed(sources), "steps=10", "checkpoint_every=5", "regime.schedule.noise_range=[0.2,0.9]"]
    two = [*line(*own, *on_two_ranks("ddp"), f"data.cache={tmp_path}/cache"), f"output_dir={tmp_path}/two"]
    again = {"rewind": [str(tmp_path / name) for name in ("two", "again")], "arguments": [f"resume={tmp_path}/again"]}
    ranks = run_cases(tmp_path, {"two": {"arguments": two}, "again": again})
    assert [case["status"] for rank in ranks for case in rank.values()] == [0] * 4
    assert_close_runs(tmp_path / "two", tuned(tmp_path / "one", *own, "data.batch_size=4"))
    assert_identical_runs(tmp_path / "again", tmp_path / "two")
