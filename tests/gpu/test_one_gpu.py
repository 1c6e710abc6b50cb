"""What only a GPU can show. `make gpu` runs the quick ones, and `pytest -m gpu` all."""

import gc
import math
import sys

import pytest
import torch
from lightning import Trainer

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.recompute import Budget
from lightning_video.core.batches import History
from lightning_video.datasets.base import RegimeData
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks
from tests.distributed.launching import STRATEGIES, logged, settings, started
from tests.lean import denoiser_for
from tests.memory.test_small_cards import FLOAT8
from tests.methods.distill.test_dmd import QUIET
from tests.tiny import PROFILES, assert_same_weights, command, summary, train
from tests.unit.test_engine import data, regime
from tests.unit.test_recompute import Kernels

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
DEVICE = "cuda"


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def line(*extra):
    return settings("dmd", "starter:history", f"trainer.accelerator={DEVICE}", *extra)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    command("run", *line("trainer.accelerator=cpu"), f"output_dir={(run := tmp_path_factory.mktemp('cpu'))}")
    return run


@pytest.mark.parametrize("precision", ["bf16-mixed", *(slow(each) for each in ("32-true", "16-mixed"))])
@pytest.mark.parametrize("strategy", ["single", *STRATEGIES])
def test_each_strategy_and_precision_trains_as_the_cpu_does(strategy, precision, on_cpu, tmp_path):
    """Autocast, attention kernels, the loss scale, offloading and the CUDA branch of each strategy."""
    run, log = tmp_path / "run", tmp_path / "log"
    arguments = line(*STRATEGIES.get(strategy, []), f"trainer.precision={precision}", "steps=24", f"output_dir={run}")
    with started("-m", "lightning_video.run", *arguments, log=log, accelerator=DEVICE) as process:
        assert process.wait(500) == 0, log.read_text()[-3000:]
    assert logged(run)[0]["train/flow"] == pytest.approx(logged(on_cpu)[0]["train/flow"], rel=0.1)
    norms = [[row["train/critic_grad_norm"] for row in logged(each)] for each in (run, on_cpu)]
    assert next(filter(math.isfinite, norms[0])) == pytest.approx(norms[1][0], rel=0.9)
    assert summary(run)["val/chunk_error"] != summary(run)["val/chunk_error_before"]
    assert lv.load(run).generate("a red ball moves left", frames=9).frames.shape == (9, 64, 64, 3)


@pytest.mark.parametrize("experiment", [name for name, profile in PROFILES.items() if profile.roles])
def test_each_regime_trains_and_generates(experiment, tmp_path):
    run, profile = train(experiment, tmp_path, f"trainer.accelerator={DEVICE}"), PROFILES[experiment]
    assert lv.load(run).generate(**profile.request).frames.shape == profile.generated


def test_a_resume_draws_the_same_noise(tmp_path):
    """CUDA kernels may add in another order, so this is close and not bit-identical."""
    command("run", *line(), f"output_dir={tmp_path / 'whole'}")
    command("run", *line("steps=3"), f"output_dir={tmp_path / 'parts'}")
    command("run", f"resume={tmp_path / 'parts'}", "steps=4")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", atol=1e-4)


def test_validation_on_its_own():
    (scores,) = Trainer(accelerator=DEVICE, devices=1, **QUIET).validate(regime(ema=o.Ema()), data(), verbose=False)
    assert scores["val/loss"] < 0.5


def test_recomputation_saves_memory_on_a_block_of_the_published_size():
    if torch.cuda.get_device_properties(0).total_memory < 38e9:
        pytest.skip("a 14B block at 384x640 needs a card of 40 GB")

    def peak(recompute):
        gc.collect()  # a lean network refers to itself
        role = o.Role(model=o.Helios(num_layers=2), optim=o.Optim(), recompute=recompute)
        network = Networks({"net": role}, "transformer", StrategyHooks(), 0, {}).cuda().network("net")
        noisy, text = torch.randn(1, 16, 9, 48, 80).cuda(), torch.randn(1, 512, 4096).cuda()
        history = History(torch.randn(1, 16, 20, 48, 80).cuda(), None)
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16):
            loss = denoiser_for(network, o.HistoryWindow())(noisy, torch.ones(1).cuda(), text, history).square().mean()
        loss.backward()
        return torch.cuda.max_memory_allocated()

    plain, recomputed = peak(False), peak(True)
    print(f"two blocks peak at {plain / 1e9:.1f} GB, or {recomputed / 1e9:.1f} GB with recomputation", file=sys.stderr)
    assert recomputed < plain


def test_offloaded_blocks_train_the_same_weights(tmp_path):
    moved = [f"+regime.{role}.offload=true" for role in ("student", "critic", "teacher")]
    for name, extra in (("plain", []), ("offloaded", moved)):
        command("run", *line("lora={rank:2}", *extra), f"output_dir={tmp_path / name}")
    assert_same_weights(tmp_path / "offloaded", tmp_path / "plain", atol=1e-5)


def lora_gradients(folder, **settings):
    """In bf16, with enough tokens for slices, and a caption that is cut. Also the attention kernels that run again."""
    role = o.Role(
        weights=folder, lora=o.Lora(targets=("blocks",)), optim=o.Optim(), frozen_dtype="bfloat16", **settings
    )
    networks = Networks({"net": role}, "transformer", StrategyHooks(), 0, {}, torch.device(DEVICE)).to(DEVICE)
    torch.manual_seed(0)
    for parameter in (trained := networks.trainable("net")):
        parameter.data.normal_(std=0.02)
    noisy, text = torch.randn(1, 16, 8, 32, 32, device=DEVICE), torch.randn(1, 512, 32, device=DEVICE)
    text[:, 100:], cut = 0, {"text_rows": 100} if role.lean else {}
    loss = networks.call("net", noisy, noisy.new_ones(1), text, **cut).sample.float().square().mean()
    with Kernels(tokens=2048) as kernels:
        found = torch.autograd.grad(loss, trained)
    return torch.cat([each.flatten() for each in found]), kernels.counts["attention"]


@pytest.mark.parametrize(
    ("settings", "attentions"),
    [
        ({"recompute": True}, 3),
        ({"recompute": "auto"}, 0),
        ({"recompute": "auto", "offload": True}, 0),
        ({"recompute": "auto", "compile": True}, 0),
        ({"recompute": o.Recompute(keep_gb=0.004)}, 0),
    ],
)
def test_each_way_to_recompute_gives_stock_s_gradients(settings, attentions, tmp_path):
    """The budget from free memory, the GPU's attention kernels, the second stream and Triton."""
    o.Wan(num_layers=3, num_attention_heads=2, ffn_dim=1024, text_dim=32).build().save_pretrained(tmp_path)
    (expected, _), (found, again) = lora_gradients(tmp_path, lean=False), lora_gradients(tmp_path, **settings)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert again == attentions


def test_auto_keeps_nothing_more_on_a_full_gpu():
    budget, device = Budget("auto"), torch.device(DEVICE, 0)
    total = torch.cuda.get_device_properties(device).total_memory
    budget.choose_limit(device, saved=5, needed=0)
    assert 5 < budget.limit < total / 2
    budget.choose_limit(device, saved=5, needed=total)
    assert budget.limit == 5


def test_batches_come_from_pinned_memory(tmp_path, monkeypatch):
    pinned = []

    def note(self, batch, index):
        pinned.append(batch.text.rows.is_pinned() and batch.chunks[0].latents.is_pinned())
        return batch

    monkeypatch.setattr(RegimeData, "on_before_batch_transfer", note)
    train("history", tmp_path, f"trainer.accelerator={DEVICE}")
    assert set(pinned) == {True}


def test_a_float8_run_generates_without_offloading_where_it_fits(tmp_path):
    run = train("history", tmp_path, f"trainer.accelerator={DEVICE}", "weights=starter:history", *FLOAT8)
    assert not lv.load(run).networks.roles["transformer"].offload
