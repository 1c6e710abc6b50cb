"""Under every strategy, a run's samples and LoRA files are those of one process."""

import pytest
import torch
from safetensors.torch import load_file

from tests import layouts, variants
from tests.distributed.launching import STRATEGIES, run_cases
from tests.distributed.test_variants import exact
from tests.fine_tuning.test_samples import pixels, shown
from tests.tiny import assert_same_weights, command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]


def test_two_ranks_sample_and_export_as_one_process(tmp_path):
    fast, style = layouts.accelerator_lora(tmp_path), layouts.kohya_lora(tmp_path)
    own = [*exact("transformer"), "regime.transformer.ema={decay:0.5}", "data.validation=0", "text.length=16"]
    own += [f"base_loras={style}:0.5", f"lora.weights={layouts.comfy_lora(tmp_path)}", "export_every=1"]
    own += [f"samples={{prompts:[a,b,c],frames:1,steps:2,every:1,loras:['{fast}']}}"]

    def line(folder, *extra):
        return variants.tuning("wan21_t2v", tmp_path, *own, *extra, f"output_dir={tmp_path / folder}")

    two = ["trainer.devices=2", "strategy.timeout=120"]
    lines = {name: [*STRATEGIES[name], "data.batch_size=1"] for name in ("ddp", "fsdp", "zero2", "zero3")}
    lines["split"] = ["strategy=ddp", "strategy.sequence=2", "data.batch_size=2"]
    cases = {name: {"arguments": line(name, *each, *two)} for name, each in lines.items()}
    assert not {name: case for rank in run_cases(tmp_path, cases) for name, case in rank.items() if case["status"]}
    command("run", *line("one", "data.batch_size=2"))
    expected = shown(one := tmp_path / "one")
    assert [len(files) for files in expected] == [4] * 3
    for run in (tmp_path / name for name in lines):
        assert_same_weights(run, one, atol=1e-5)
        for found, wanted in zip(shown(run), expected, strict=True):
            assert all((pixels(found[name]) - pixels(path)).abs().max() <= 1 for name, path in wanted.items())
        for name in ("wan_step1.safetensors", "wan_step2.safetensors"):
            torch.testing.assert_close(load_file(run / "loras" / name), load_file(one / "loras" / name))
