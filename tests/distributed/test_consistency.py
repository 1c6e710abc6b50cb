"""sCM's derivative and the teacher's samples, on two ranks."""

import pytest
import torch
from safetensors.torch import load_file

from lightning_video.methods.distill.teacher_samples import KIND
from tests.distributed.launching import on_two_ranks, run_cases
from tests.methods.distill.test_consistency_runs import LORA, on_prompts
from tests.tangents import NOTED, error_of_derivative
from tests.tiny import assert_same_weights, command, overrides

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]
DERIVATIVES = {
    "fsdp": on_two_ranks("fsdp"),
    "fsdp_lora": [*on_two_ranks("fsdp"), LORA],
    "zero3_lora": [*on_two_ranks("zero3"), LORA],
    "split_tokens": [*on_two_ranks("fsdp"), "strategy.sequence=2", "weights=starter:history"],
}


def samples_in(folder):
    return {path.name: load_file(path) for path in folder.glob(f"cache/*/{KIND}/*")}


def test_the_derivative_and_the_samples(tmp_path):
    def from_prompts(name, *extra):
        (tmp_path / name).mkdir()
        own = [
            "regime.samples_per_prompt=3",
            "+regime.student.optim.eps=1e-3",
            "+regime.critic.optim.eps=1e-3",
            "steps=3",
        ]
        return [*on_prompts("anyflow", tmp_path / name, *own, *extra), f"output_dir={tmp_path / name / 'run'}"]

    lines = {name: overrides("scm", *NOTED, *own, f"output_dir={tmp_path / name}") for name, own in DERIVATIVES.items()}
    lines |= {f"prompts_{each}": from_prompts(f"prompts_{each}", *on_two_ranks(each)) for each in ("ddp", "fsdp")}
    for outcomes in run_cases(tmp_path, {name: {"arguments": line} for name, line in lines.items()}):
        assert not any(each["status"] for each in outcomes.values()), outcomes

    errors = {(name, rank): error_of_derivative(tmp_path / name, rank) for name in DERIVATIVES for rank in range(2)}
    print(errors)
    assert max(errors.values()) < 1e-4

    # In the third step one rank needs a new sample, and the other none.
    command("run", *from_prompts("alone", "data.batch_size=4"))
    alone = samples_in(tmp_path / "alone")
    for name in ("prompts_ddp", "prompts_fsdp"):
        torch.testing.assert_close(samples_in(tmp_path / name), alone)
        assert_same_weights(tmp_path / name / "run", tmp_path / "alone" / "run", atol=1e-5)
    assert len(alone) == 9
