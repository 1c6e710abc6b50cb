"""Frozen weights in 8 or 4 bits, and in host memory."""

import threading
import time
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import gguf
import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from safetensors.torch import load_file
from torch.autograd import forward_ad

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.core.errors import UserError
from lightning_video.engine import offload
from lightning_video.engine.networks import Networks
from lightning_video.engine.offload import check_blocks
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.methods import opening
from lightning_video.weights.four_bits import make_packed, packed
from tests import variants
from tests.distributed.launching import assert_identical_runs, on_two_ranks, run_cases, settings
from tests.tiny import assert_same_weights, command, overrides, summary, train

FLOAT8 = ["lora={rank:2}", "regime.transformer.recompute=true", "+regime.transformer.frozen_dtype=float8"]
INT4 = [*FLOAT8[:2], "+regime.transformer.frozen_dtype=int4"]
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


def test_quantising_shrinks_the_blocks_also_after_a_recomputed_pass():
    def frozen_bytes(dtype):
        blocks = passed(frozen_dtype=dtype)[0].network("own").blocks
        return sum(x.nbytes for name, x in blocks.state_dict().items() if ".base_layer.weight" in name)

    assert 2 * frozen_bytes("float8") == frozen_bytes("bfloat16") == frozen_bytes("int4") * 16 / 4.5 > 0


def q4(weight):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.reshape(-1, 32).numpy(), kind), kind)).view_as(weight)


def test_int4_is_the_stock_network_with_the_weights_that_gguf_gives_back():
    stored = o.Role(weights="starter:history").start("transformer")
    stock = Stock(stored.config, "transformer").filled(stored.tensors)
    exact = stock(**inputs()).sample
    for layer in stock.blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = q4(layer.weight.data)
    (_, output, gradient), (_, _, precise) = passed(frozen_dtype="int4"), passed()
    assert error(output, stock(**inputs()).sample) < 0.25 * error(output, exact) < 0.05
    assert torch.cosine_similarity(gradient, precise, 0) > 0.9


def test_an_int4_layer_has_the_derivatives_of_a_plain_one_and_keeps_no_wide_weight():
    weight, x, direction = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    make_packed(layer := torch.nn.Linear(32, 32, bias=False, device="meta", dtype=torch.bfloat16))
    layer.weight, wide = torch.nn.Parameter(packed(weight), False), q4(weight.float())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent
    assert error(tangent.float(), direction.float() @ wide.T) < 0.01
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.dtype) or saved, lambda saved: saved):
        layer(x.requires_grad_()).backward(direction)
    assert error(x.grad.float(), direction.float() @ wide) < 0.01
    assert kept == [torch.uint8]


@pytest.mark.parametrize("dtype", ["float32", "float8", "int4"])
def test_offloading_changes_no_value_and_leaves_nothing_to_move(dtype):
    (_, *plain), (networks, *offloaded) = passed(frozen_dtype=dtype), passed(frozen_dtype=dtype, offload=True)
    torch.testing.assert_close(offloaded, plain, atol=0, rtol=0)
    assert all(".lora_" in name for name in networks.network("own").blocks.state_dict())


def test_each_offloaded_block_is_fetched_while_the_one_before_it_runs(monkeypatch):
    role, events = o.Role(**ADAPTED, offload=True), []
    networks, begin = Networks({"own": role}, "transformer", StrategyHooks(), 0, {}), offload._begin_copying
    blocks = networks.network("own").blocks

    def noted(frozen, device):
        events.append(("fetch", next(n for n, block in enumerate(blocks) if frozen[0][0] in list(block.modules()))))
        return begin(frozen, device)

    monkeypatch.setattr(offload, "_begin_copying", noted)
    for index, block in enumerate(blocks):
        block.attn1.register_forward_pre_hook(lambda *_, index=index: events.append(("run", index)))
    networks.call("own", **inputs()).sample.sum().backward()

    def one_pass(order):
        ahead = (each for now, then in pairwise(order) for each in (("fetch", then), ("run", now)))
        return [("fetch", order[0]), *ahead, ("run", order[-1])]

    assert events == one_pass(range(len(blocks))) + one_pass(range(len(blocks))[::-1])


@pytest.mark.parametrize("dtype", ["float8", "int4"])
def test_weights_that_arrive_late_on_a_second_stream_are_waited_for(dtype, monkeypatch):
    """The stream is a stand-in, and pinning takes its time."""
    _, *plain = passed(frozen_dtype=dtype)
    stream, threads = mock.Mock(), set()

    def pinned(x):
        threads.add(threading.current_thread())
        time.sleep(1e-4)
        return x.clone()

    monkeypatch.setattr(offload, "_has_streams", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    with mock.patch.multiple(
        torch.cuda, Stream=lambda: stream, stream=nullcontext, set_device=mock.DEFAULT, current_stream=mock.DEFAULT
    ):
        networks, *offloaded = passed(frozen_dtype=dtype, offload=True)
        with torch.inference_mode():
            assert torch.equal(networks.call("own", **inputs()).sample.float(), plain[0])
    torch.testing.assert_close(offloaded, plain, atol=0, rtol=0)
    assert threading.current_thread() not in threads
    assert [call[0] for call in stream.method_calls] == ["wait_event", "synchronize"] * len(threads) != []


@pytest.mark.parametrize(("free", "offloaded"), [(1e6, True), (1e9, False)])
def test_a_quantised_run_generates_offloaded_only_without_room(free, offloaded, monkeypatch):
    role, regime = o.Role(**ADAPTED, frozen_dtype="float8"), mock.Mock(part="transformer")
    monkeypatch.setattr(opening, "free_bytes", lambda _: free)
    loaded = role.for_inference("run", has_room=opening._has_room(role, regime))
    assert (loaded.offload, loaded.frozen_dtype) == (offloaded, "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("quantised", [FLOAT8, INT4], ids=["float8", "int4"])
def test_a_quantised_run_resumes_exactly_and_its_adapter_is_not_rounded_away(quantised, tmp_path):
    own = (*quantised, "regime.sampler.steps=1")
    whole, parts = train("history", tmp_path / "a", *own), train("history", tmp_path / "b", *own, "steps=1")
    command("run", f"resume={parts}", "steps=2")
    assert_same_weights(whole, parts)
    assert summary(whole)["val/loss"] != summary(whole)["val/loss_before"]
    regime = lv.load(whole)
    weight = regime.networks.network("transformer").blocks[0].attn1.to_q.base_layer.weight
    start = o.Role(weights="starter:history").start("transformer").tensors["blocks.0.attn1.to_q.weight"]
    assert torch.equal(weight, start().bfloat16())
    assert regime.generate("a ball", frames=2).frames.shape == (2, 64, 64, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan22_ti2v", "wan22_i2v", "ltx2"])
def test_each_backbone_trains_on_int4_and_exports_over_the_original_weights(name, tmp_path):
    run = variants.tuned(name, tmp_path, "regime.transformer.frozen_dtype=int4", "regime.transformer.optim.lr=1e-2")
    assert summary(run)["val/loss"] != summary(run)["val/loss_before"]
    regime = lv.load(run)
    assert len(regime.generate("a cat", **variants.pictures(name, tmp_path)).frames) == variants.frames(name)
    factors = load_file(next(regime.export(tmp_path / "lora", "lora").glob("*.safetensors")))
    key = next(key for key in factors if key.endswith("attn1.to_q.lora_B.weight"))
    change = factors[key].float() @ factors[key.replace("lora_B", "lora_A")].float()
    before, after = (
        load_file(next((folder / "transformer").glob("*.safetensors")))[key.partition(".")[2].replace("lora_B.", "")]
        for folder in (tmp_path / "base", regime.export(tmp_path / "whole"))
    )
    assert error(after.float() - before.float(), change) < 0.02


@pytest.mark.slow
@pytest.mark.multiprocess
@pytest.mark.timeout(900)
def test_int4_on_two_ranks_resumes_exactly(tmp_path, micro):
    own = ["weights=starter:history", *INT4, "+regime.transformer.offload=true", "steps=2", "checkpoint_every=1"]
    cases = {
        "two": {"arguments": [*settings("history", micro, *own, *on_two_ranks("ddp")), f"output_dir={tmp_path}/two"]}
    }
    cases["again"] = {"rewind": [f"{tmp_path}/two", f"{tmp_path}/again"], "arguments": [f"resume={tmp_path}/again"]}
    assert [case["status"] for rank in run_cases(tmp_path, cases) for case in rank.values()] == [0] * 4
    assert_identical_runs(tmp_path / "again", tmp_path / "two")


@pytest.mark.parametrize(
    ("experiment", "settings", "words"),
    [
        ("history", [*FLOAT8, "regime.transformer.recompute=false"], "set recompute=true"),
        ("history", [*FLOAT8, "+regime.transformer.compile=true"], "remove compile"),
        ("history", [*FLOAT8, "strategy=fsdp", "trainer.devices=2"], "float8 weights cannot be sharded"),
        ("history", [*INT4, "strategy=fsdp", "trainer.devices=2"], "int4 weights cannot be sharded"),
        ("history", FLOAT8[1:], "the base of a lora"),
    ],
)
def test_quantising_is_refused_where_it_cannot_work(experiment, settings, words, refusal):
    assert words in refusal("run", *overrides(experiment, *settings, "dry_run=true"))


@pytest.mark.parametrize("setting", [{"frozen_dtype": "float8"}, {"frozen_dtype": "int4"}, {"offload": True}])
def test_a_network_without_blocks_refuses_each(setting):
    with pytest.raises(UserError, match="acts on a transformer's blocks"):
        check_blocks("teacher", o.Role(weights="starter:history", **setting), torch.nn.Linear(1, 1))
