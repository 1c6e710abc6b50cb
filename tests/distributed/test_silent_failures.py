"""Each known way to train wrongly without an error is put in on purpose, to show that the comparison catches it."""

import pytest

from tests.distributed.launching import assert_close_runs, on_two_ranks, run_cases, settings
from tests.tiny import command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]

MISTAKES = {
    "idle_role_is_stepped": "zero2",
    "idle_role_is_not_frozen": "zero2",
    "plain_backward": "ddp",
    "first_adapter_frozen_when_wrapped": "ddp",
    "recomputed_with_the_wrong_adapter": "ddp",
    "root_stays_gathered_while_frozen": "fsdp",
}
# On a shared base every update ends with a backward pass through the one root, which splits it again.
NEEDS_SEPARATE_NETWORKS = {"root_stays_gathered_while_frozen"}
ADAPTERS = {mistake: mistake not in NEEDS_SEPARATE_NETWORKS for mistake in MISTAKES}


@pytest.fixture(scope="module")
def root(micro, tmp_path_factory):
    root = tmp_path_factory.mktemp("mistakes")
    for lora in (True, False):
        command("run", *settings("dmd", micro, lora=lora), f"output_dir={root / f'lora_{lora}'}")
    lines = {f: settings("dmd", micro, *on_two_ranks(strategy), lora=ADAPTERS[f]) for f, strategy in MISTAKES.items()}
    run_cases(
        root,
        {fault: {"arguments": [*line, f"output_dir={root / fault}"], "fault": fault} for fault, line in lines.items()},
    )
    return root


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_mistake_shows(root, mistake):
    assert (root / mistake / "summary.json").exists()
    with pytest.raises(AssertionError):
        assert_close_runs(root / mistake, root / f"lora_{ADAPTERS[mistake]}")
