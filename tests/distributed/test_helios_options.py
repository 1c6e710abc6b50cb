"""The options that make ranks exchange data, or choose network calls by it."""

import pytest

from tests.distributed.launching import assert_close_runs, on_two_ranks, run_cases, settings
from tests.profiles.helios import staged
from tests.tiny import command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]

OPTIONS = {
    "history": [
        "regime.corruption=null",
        "regime.recycling={bins:1,size:3}",
        "+regime.transformer.attention={restrict:true,lora_rank:2,amplify:per_head}",
        "+lora.full=[patch_mid]",
    ],
    "dmd": [
        "regime.sampler.amplify=true",
        "regime.sampler.steps=[1,1,1]",
        "regime.gan.final=false",
        "regime.decoupled={start:1,end:2}",
        "regime/reward=motion",
        "+regime/regularizers=[consistency,mean_variance]",
        "regime.ode={chunks:1,pairs:{chunks:1,steps:1}}",
        "steps=3",
    ],
}


@pytest.mark.parametrize("experiment", OPTIONS)
def test_two_ranks_match_one_process(experiment, micro, tmp_path, subtests):
    def line(name, *extra):
        own = [
            *OPTIONS[experiment],
            *[f"+regime.ode_teacher.weights={staged(micro)}"] * (experiment == "dmd"),
            *extra,
            f"output_dir={tmp_path / name}",
        ]
        return settings(experiment, micro, *own, lora=True)

    strategies = ("ddp", "fsdp", "zero3")
    outcomes = run_cases(tmp_path, {name: {"arguments": line(name, *on_two_ranks(name))} for name in strategies})
    command("run", *line("one"))
    for name in strategies:
        with subtests.test(name):
            assert outcomes[0][name]["status"] == 0, outcomes[0][name]["message"]
            assert_close_runs(tmp_path / name, tmp_path / "one")
