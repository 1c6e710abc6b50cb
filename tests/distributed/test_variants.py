"""Each published layout trains on two FSDP ranks to the weights of one process, and so does its student."""

import pytest

from tests import variants
from tests.distributed.launching import STRATEGIES, logged, run_cases, settings
from tests.tiny import UNSCORED, assert_same_weights, command, state

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]


def exact(*roles):
    """In fp32, and with an eps under which a gradient of the wrong size shows."""
    optim = [f"++regime.{role}.optim.{key}" for role in roles for key in ("eps=1e-3", "lr=1e-2", "warmup=0")]
    frozen = [f"regime.{role}.frozen_dtype=float32" for role in (*roles, *["teacher"] * ("student" in roles))]
    return [*optim, *frozen, "trainer.limit_val_batches=1"]


def _wan(tmp_path):
    lines = {}
    for name in (name for name in variants.LAYOUTS if name.startswith("wan")):
        (folder := tmp_path / name).mkdir()
        lines[name, "fsdp"] = variants.tuning(name, folder, *exact("transformer"))
    for name in ("wan22_i2v", "wan22_ti2v"):
        student = variants.distilling(name, tmp_path / name / "base", *exact("student", "critic"))
        lines[f"{name}_student", "fsdp"] = student
    return lines | {
        (name, other): lines[name, "fsdp"] for name in ("wan22_i2v", "wan22_i2v_student") for other in ("ddp", "zero3")
    }


def _ltx2(tmp_path):
    """In full, each block also holds frozen layers, and some that are never called."""
    kinds = {"ltx2": [], "ltx2_full": ["lora=null"]}
    lines = {name: variants.tuning("ltx2", tmp_path, *exact("transformer"), *own) for name, own in kinds.items()}
    return {(name, strategy): line for name, line in lines.items() for strategy in ("fsdp", "ddp", "zero3")}


@pytest.mark.parametrize(
    ("experiment", "setting"), [("rcm", "regime.scm.derivative=difference"), ("removal", "regime.adaptive=true")]
)
def test_fsdp_in_bf16_trains_as_one_device(experiment, setting, micro, tmp_path):
    """A finite difference needs unrounded weights, and an adaptive weight a backward pass from inside the network."""
    line = settings(experiment, micro, setting, "trainer.precision=bf16-mixed", "steps=1", UNSCORED)
    cases = {"fsdp": {"arguments": [*line, "strategy=fsdp", f"output_dir={tmp_path / 'fsdp'}"]}}
    run_cases(tmp_path, cases, each=1)
    command("run", *line, f"output_dir={tmp_path / 'one'}")
    assert logged(tmp_path / "fsdp")[0] == pytest.approx(logged(tmp_path / "one")[0], rel=1e-3)


@pytest.mark.parametrize("family", [_wan, _ltx2])
def test_two_ranks_equal_one_process(family, tmp_path):
    lines = family(tmp_path)

    def line(name, folder, *extra):
        own = [each for each in lines[name, "fsdp"] if not each.startswith("output_dir=")]
        return [*own, *extra, f"output_dir={tmp_path / 'runs' / name / folder}"]

    two = ["trainer.devices=2", "data.batch_size=1", "strategy.timeout=120"]
    cases = {f"{name} {each}": {"arguments": line(name, each, *STRATEGIES[each], *two)} for name, each in lines}
    assert not {name: case for rank in run_cases(tmp_path, cases) for name, case in rank.items() if case["status"]}
    for name, strategy in lines:
        if not (one := tmp_path / "runs" / name / "one").exists():
            command("run", *line(name, "one", "data.batch_size=2"))
        moved = (value.abs().max() > 1e-4 for key, value in state(one).items() if "lora_B" in key)
        assert name.endswith("_full") or any(moved)
        assert_same_weights(one.with_name(strategy), one, atol=1e-5)
