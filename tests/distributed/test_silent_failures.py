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


@pytest.fixture(scope="module")
def root(micro, tmp_path_factory):
    root = tmp_path_factory.mktemp("mistakes")
    command("run", *settings("dmd", micro, lora=True), f"output_dir={root / 'one'}")
    lines = {fault: settings("dmd", micro, *on_two_ranks(strategy), lora=True) for fault, strategy in MISTAKES.items()}
    run_cases(
        root,
        {fault: {"arguments": [*line, f"output_dir={root / fault}"], "fault": fault} for fault, line in lines.items()},
    )
    return root


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_mistake_shows(root, mistake):
    assert (root / mistake / "summary.json").exists()
    with pytest.raises(AssertionError):
        assert_close_runs(root / mistake, root / "one")
