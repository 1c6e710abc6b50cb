"""Frozen weights in 8 bits, and in host memory."""

import pytest
import torch
from diffusers.hooks import apply_layerwise_casting

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.core.errors import UserError
from lightning_video.engine.networks import Networks
from lightning_video.engine.offload import check_blocks
from lightning_video.engine.strategy_hooks import StrategyHooks
from tests.tiny import assert_same_weights, command, overrides, summary, train

FLOAT8 = ["lora={rank:2}", "regime.transformer.recompute=true", "+regime.transformer.frozen_dtype=float8"]
ADAPTED = {"weights": "starter:history", "optim": o.Optim(), "lora": o.Lora(rank=2), "recompute": True}


def inputs():
    generator = torch.Generator().manual_seed(0)
    noisy, text = (torch.randn(shape, generator=generator) for shape in ((2, 8, 3, 8, 8), (2, 16, 32)))
    return {"hidden_states": noisy, "timestep": torch.tensor([300.0, 800.0]), "encoder_hidden_states": text}


def passed(**settings):
    """The networks after one backward pass, its output, and the adapter's gradient."""
    networks = Networks({"own": o.Role(**ADAPTED, **settings)}, "transformer", StrategyHooks(), 0, {})
    output = networks.call("own", **inputs()).sample.float()
    output.square().mean().backward()
    gradients = [p.grad.flatten() for p in networks.trainable("own") if p.grad is not None]
    return networks, output.detach(), torch.cat(gradients)


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def test_float8_is_what_stock_layerwise_casting_computes():
    stored = o.Role(weights="starter:history").start("transformer")
    stock = Stock(stored.config, "transformer").filled(stored.tensors)
    exact = stock(**inputs()).sample
    apply_layerwise_casting(stock.blocks, torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("norm",))
    rounded = stock(**inputs()).sample
    (_, output, gradient), (_, _, precise) = passed(frozen_dtype="float8"), passed()
    assert error(output, rounded) < 0.5 * error(output, exact) < 0.05  # what is left is bf16's rounding
    assert torch.cosine_similarity(gradient, precise, 0) > 0.98


def test_float8_halves_the_blocks_also_after_a_recomputed_pass():
    def frozen_bytes(dtype):
        blocks = passed(frozen_dtype=dtype)[0].network("own").blocks
        return sum(x.nbytes for name, x in blocks.state_dict().items() if ".base_layer." in name)

    assert 2 * frozen_bytes("float8") == frozen_bytes("bfloat16") > 0


@pytest.mark.parametrize("dtype", ["float32", "float8"])
def test_offloading_changes_no_value_and_leaves_nothing_to_move(dtype):
    (_, *plain), (networks, *offloaded) = passed(frozen_dtype=dtype), passed(frozen_dtype=dtype, offload=True)
    torch.testing.assert_close(offloaded, plain, atol=0, rtol=0)
    assert all(".lora_" in name for name in networks.network("own").blocks.state_dict())


@pytest.mark.slow
def test_a_float8_run_resumes_exactly_and_its_adapter_is_not_rounded_away(tmp_path):
    settings = (*FLOAT8, "regime.sampler.steps=1")
    whole, parts = train("history", tmp_path / "a", *settings), train("history", tmp_path / "b", *settings, "steps=1")
    command("run", f"resume={parts}", "steps=2")
    assert_same_weights(whole, parts)
    assert summary(whole)["val/loss"] != summary(whole)["val/loss_before"]
    regime = lv.load(whole)
    weight = regime.networks.network("transformer").blocks[0].attn1.to_q.base_layer.weight
    start = o.Role(weights="starter:history").start("transformer").tensors["blocks.0.attn1.to_q.weight"]
    assert torch.equal(weight, start().bfloat16())
    assert regime.generate("a ball", frames=2).frames.shape == (2, 64, 64, 3)


@pytest.mark.parametrize(
    ("experiment", "settings", "words"),
    [
        ("history", [*FLOAT8, "regime.transformer.recompute=false"], "set recompute=true"),
        ("history", [*FLOAT8, "+regime.transformer.compile=true"], "remove compile"),
        ("history", [*FLOAT8, "strategy=fsdp", "trainer.devices=2"], "float8 weights cannot be sharded"),
        ("history", FLOAT8[1:], "the base of a lora"),
    ],
)
def test_float8_is_refused_where_it_cannot_work(experiment, settings, words, refusal):
    assert words in refusal("run", *overrides(experiment, *settings, "dry_run=true"))


@pytest.mark.parametrize("setting", [{"frozen_dtype": "float8"}, {"offload": True}])
def test_a_network_without_blocks_refuses_both(setting):
    with pytest.raises(UserError, match="acts on a transformer's blocks"):
        check_blocks("teacher", o.Role(weights="starter:history", **setting), torch.nn.Linear(1, 1))
