"""What goes wrong on one rank must neither hang the others nor lose work."""

import math
import shutil

import pytest
import torch

import lightning_video as lv
from lightning_video.core.checkpoint_file import read_checkpoint
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.checkpoint_io import OneFile
from tests.distributed.launching import (
    MAIN_STRATEGIES,
    assert_close_runs,
    assert_identical_runs,
    logged,
    on_two_ranks,
    rewind,
    run_cases,
    settings,
)
from tests.tiny import FOOTAGE, assert_same_weights, command, summary

pytestmark = [pytest.mark.multiprocess, pytest.mark.timeout(1800)]
each_strategy = pytest.mark.parametrize("strategy", MAIN_STRATEGIES)

UNVALIDATED = "+trainer.limit_val_batches=0"
FAULTS = {
    "sigterm_on_rank_1": [UNVALIDATED],
    "bad_loss_on_rank_1": [UNVALIDATED, "steps=20", "checkpoint_every=1"],
    "disk_full_on_the_last_writer": [UNVALIDATED, "checkpoint_every=1"],
    "empty_history_on_rank_1": ["steps=2", "data.validation_clips=1", "regime.sampler.steps=1", "regime.bare=0"],
    "types_watched": [UNVALIDATED, "steps=2", "trainer.precision=bf16-mixed", "regime.transformer.recompute=false"],
    "no_history_tokens_on_rank_1": [UNVALIDATED, "steps=2", "regime.bare=0"],
}
VARIANTS = {
    "fp16": [UNVALIDATED, "trainer.precision=16-mixed"],
    "bf16_base": [UNVALIDATED, "steps=2", "+regime.transformer.frozen_dtype=bfloat16"],
    # Clips of 2 and 3 chunks among unusable ones, so that one rank has less to encode than the other.
    "uneven": ["steps=2", "data=folder", f"data.path={FOOTAGE / 'broken'}", "regime.sampler.steps=1"],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def outcomes(micro, root):
    """By fault and strategy, what each rank reported."""
    cases = {}
    for strategy in MAIN_STRATEGIES:
        for fault, extra in FAULTS.items():
            if fault != "no_history_tokens_on_rank_1" or not strategy.startswith("zero"):
                line = [
                    *settings("history", micro, *on_two_ranks(strategy), *extra),
                    f"output_dir={root / fault / strategy}",
                ]
                cases[f"{fault}/{strategy}"] = {"arguments": line, "fault": fault}
        for name, extra in VARIANTS.items():
            line = settings("history", micro, *on_two_ranks(strategy), *extra, lora=name == "bf16_base")
            cases[f"{name}/{strategy}"] = {"arguments": [*line, f"output_dir={root / name / strategy}"]}
    command("run", *settings("history", micro, UNVALIDATED, "checkpoint_every=3"), f"output_dir={root / 'one'}")
    rewind(root / "one", root / "grown")
    cases["grown"] = {"arguments": [f"resume={root / 'grown'}", "strategy=fsdp", "trainer.devices=2"]}
    rewind(root / "one", root / "split")
    cases["split"] = {"arguments": [f"resume={root / 'split'}", "strategy.sequence=2", "trainer.devices=2"]}
    line = settings("history", micro, *on_two_ranks("fsdp"), UNVALIDATED, "checkpoint_every=1", "keep_last=3")
    cases["slow"] = {"arguments": [*line, f"output_dir={root / 'slow'}"], "fault": "slow_disk_on_rank_1"}
    cases["rotten"] = {"arguments": [f"resume={root / 'rotten'}"], "rewind": [str(root / "slow"), str(root / "rotten")]}
    cases["rotten"]["fault"] = "newest_shard_of_rank_1_rots"
    best = ["steps=3", "validate_every=1", "keep_last=1", "keep_best={metric:val/calls}", "export_every=3"]
    best += ["data.validation_clips=1", "regime.sampler.steps=1", f"output_dir={root / 'best'}"]
    line = settings("history", micro, *on_two_ranks("fsdp"), *best, lora=True)
    cases["best"] = {"arguments": line, "fault": "saves_outlast_validations"}
    cases["fp16/zero3"]["fault"] = "prefetches_watched"
    ranks = run_cases(root, cases)
    return {name: [rank[name] for rank in ranks] for name in cases}


def saved_steps(folder):
    return [read_checkpoint(path, verify=True)["global_step"] for path in RunDir(folder).checkpoints()]


@each_strategy
def test_a_signal_to_one_rank_saves_and_stops_all(outcomes, root, strategy):
    name = f"sigterm_on_rank_1/{strategy}"
    assert [rank["status"] for rank in outcomes[name]] == [143, 0]
    assert saved_steps(root / name) == [3]
    assert not (root / name / "summary.json").exists()


@each_strategy
def test_a_bad_loss_on_one_rank_is_skipped_by_all_and_then_stops_the_run(outcomes, root, strategy):
    name = f"bad_loss_on_rank_1/{strategy}"
    assert all("not finite in 5 updates" in rank["message"] for rank in outcomes[name])
    assert saved_steps(root / name) == [1, 2]


@each_strategy
def test_a_failed_save_is_loud_and_leaves_the_earlier_one(outcomes, root, strategy):
    name = f"disk_full_on_the_last_writer/{strategy}"
    assert all("No space left" in rank["message"] for rank in outcomes[name])
    assert [path.name for path in (root / name / "checkpoints").iterdir()] == ["step_00000001.ckpt"]
    assert saved_steps(root / name) == [1]


@each_strategy
def test_history_on_one_rank_only_and_fewer_prompts_than_ranks(outcomes, root, strategy):
    folder = root / "empty_history_on_rank_1"
    assert math.isfinite(summary(folder / strategy)["val/loss"])
    assert_close_runs(folder / strategy, folder / "ddp")


def test_ranks_may_use_different_parameters_under_ddp_and_fsdp(outcomes, root):
    folder = root / "no_history_tokens_on_rank_1"
    assert_close_runs(folder / "fsdp", folder / "ddp")


@each_strategy
def test_mixed_precision_rounds_neither_times_nor_positions_nor_the_batch(outcomes, root, strategy):
    name = f"types_watched/{strategy}"
    exact = dict.fromkeys(("time", "rotary", "frequencies", "latents", "table", "matrix"), "torch.float32")
    rounded = dict.fromkeys(["compute", *["matrix"] * (strategy == "fsdp")], "torch.bfloat16")
    assert outcomes[name][0]["notes"] == exact | rounded
    if strategy == "fsdp":  # autocast rounds the same weights
        assert logged(root / name)[1] == pytest.approx(logged(root / "types_watched" / "ddp")[1], rel=1e-3)
    assert logged(root / name)[1] == pytest.approx(logged(root / "one")[1], rel=0.05)


@each_strategy
def test_fp16_undoes_its_loss_scale_before_clipping(outcomes, root, strategy):
    for row, expected in zip(logged(root / "fp16" / strategy), logged(root / "one"), strict=True):
        assert row == pytest.approx(expected, rel=0.02)
    assert_same_weights(root / "fp16" / strategy, root / "one", atol=1e-4)


@each_strategy
def test_a_bf16_base_and_uneven_clips(outcomes, root, strategy):
    assert logged(root / "bf16_base" / strategy)[1] == pytest.approx(logged(root / "bf16_base" / "ddp")[1], rel=0.02)
    assert_close_runs(root / "uneven" / strategy, root / "uneven" / "ddp")


def test_fsdp_resumes_on_more_or_fewer_ranks(outcomes, root):
    shrunk = shutil.copytree(root / "sigterm_on_rank_1" / "fsdp", root / "shrunk")
    command("run", f"resume={shrunk}", "strategy=single", "trainer.devices=1")
    assert_close_runs(shrunk, root / "one")
    assert_close_runs(root / "grown", root / "one")


def test_a_run_of_one_process_goes_on_with_its_samples_split(outcomes, root):
    assert "2 to a sample, 4 samples a step" in (root / "split" / "run.log").read_text()
    assert_close_runs(root / "split", root / "one")


def test_training_goes_on_during_a_save_which_holds_its_own_step(outcomes, root):
    assert [rank["status"] for rank in outcomes["slow"]] == [0, 0]
    assert outcomes["slow"][1]["notes"]["published"] == ["step_00000001.ckpt", "step_00000002.ckpt"]
    assert saved_steps(root / "slow") == [2, 3, 4]
    ours, one = (OneFile().load_checkpoint(RunDir(root / name).checkpoint_file(3)) for name in ("slow", "one"))
    torch.testing.assert_close(ours["state_dict"], one["state_dict"], atol=1e-5, rtol=0)
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (ours, one)), atol=1e-7, rtol=1e-3)


def test_the_best_is_named_only_once_it_is_on_disk_and_outlives_keep_last(outcomes, root):
    """Its score never changes, so the first stays the best."""
    assert outcomes["best"][0]["notes"] == {"on_disk": [True]}, outcomes["best"][0]["message"]
    assert saved_steps(root / "best") == [1, 3]
    assert lv.load(f"{root / 'best'}@best").export(format="lora").exists()
    assert len(list(root.glob("best/loras/*_step3.safetensors"))) == 1


def test_each_rank_reads_its_own_shard_and_all_pass_over_a_rotten_one(outcomes, root):
    for number, rank in enumerate(outcomes["rotten"]):
        assert rank["notes"] == {"verified": [f"shard_{number:05d}"] * 2, "joined": 0}
    log = (root / "rotten" / "run.log").read_text()
    assert "step_00000003.ckpt/shard_00001.pt is damaged" in log
    assert "from step 2 to 4" in log
    assert_identical_runs(root / "rotten", root / "slow")


def test_zero3_gathers_weights_ahead(outcomes):
    notes = outcomes["fp16/zero3"][0]["notes"]
    assert notes["prefetch"] > 0, notes


def test_deepspeed_says_that_it_cannot(outcomes, root, refusal):
    message = refusal("run", f"resume={root / 'sigterm_on_rank_1' / 'zero2'}", "trainer.devices=1")
    assert "stage 2 on 2 ranks" in message
    assert "weights=" in message
