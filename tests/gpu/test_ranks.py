"""Split samples, background saves and sharded resumes with NCCL. What needs more GPUs than there are is skipped."""

import shutil

import pytest
import torch

from lightning_video.core.run_dir import RunDir
from tests.distributed.launching import logged, rewind, settings, started
from tests.tiny import assert_same_weights, command

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
SAVING = ["strategy=fsdp", "checkpoint_every=1"]


def line(*extra):
    return settings("history", "starter:history", "trainer.accelerator=cuda", *extra)


def launch(folder, *arguments):
    with started("-m", "lightning_video.run", *arguments, log=folder / "log", accelerator="cuda") as process:
        assert process.wait(500) == 0, (folder / "log").read_text()[-3000:]


def needs(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} GPUs")


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([], id="one"),
        pytest.param(["trainer.devices=2", "strategy.sequence=2"], id="split", marks=needs(2)),
        pytest.param(["trainer.devices=4", "strategy.sequence=2", "data.batch_size=2"], id="2x2", marks=needs(4)),
    ],
)
def test_fsdp_trains_saves_and_resumes_as_one_gpu_does(ranks, tmp_path):
    """CUDA kernels may add in another order, so this is close and not bit-identical."""
    one, run, again, alone = (tmp_path / name for name in ("one", "run", "again", "alone"))
    command("run", *line(), f"output_dir={one}")
    launch(tmp_path, *line(*SAVING, *ranks), f"output_dir={run}")
    assert RunDir(run).checkpoints()[-1].is_dir()
    rewind(run, again)
    shutil.copytree(again, alone)
    launch(tmp_path, f"resume={again}")
    command("run", f"resume={alone}", "strategy=single", "trainer.devices=1")
    for each in (run, again, alone):
        assert_same_weights(each, one, atol=1e-4)


def test_gathering_in_bf16_gives_the_gradient_of_autocast(tmp_path):
    command("run", *line("trainer.precision=bf16-mixed"), f"output_dir={tmp_path / 'one'}")
    launch(tmp_path, *line("trainer.precision=bf16-mixed", *SAVING), f"output_dir={tmp_path / 'fsdp'}")
    assert logged(tmp_path / "fsdp")[0] == pytest.approx(logged(tmp_path / "one")[0], rel=1e-2)
