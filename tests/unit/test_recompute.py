"""The budget for activations, and compiled blocks."""

from collections import Counter
from functools import partial

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.training_utils import cast_training_params
from lightning.pytorch.callbacks import LambdaCallback
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_video import options as o
from lightning_video.backbones import recompute
from lightning_video.backbones.lean import blocks as lean
from lightning_video.backbones.lean import keeping
from lightning_video.backbones.lean.activations import block_bytes
from lightning_video.backbones.recompute import Budget
from lightning_video.core.errors import UserError
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.training.memory.fakes import AllocationTracker
from tests.lean import adapted, assert_close, denoiser_for, inputs, rows_seen
from tests.methods.distill.test_dmd import fit, make

TOKENS, TARGETS = 70, 36
IN_BLOCKS = o.Lora(rank=2, targets=("blocks",))  # so that no gate needs a gradient


def denoiser(networks, role="net"):
    return denoiser_for(networks.network(role), call=partial(networks.call, role))


def recomputed(networks, calls):
    """How often each block runs in the backward pass of a loss over this many calls."""
    seen = rows_seen(networks.network("net"), *(f"blocks.{index}.attn1" for index in range(3)))
    sum(denoiser(networks)(*inputs()).sum() for _ in range(calls)).backward()
    return [len(runs) - calls for runs in seen.values()]


class Kernels(TorchDispatchMode):
    """Counts the tokens that go through self-attention and the feed-forward layers, and the other linear layers."""

    supports_higher_order_operators = True

    def __init__(self, tokens=TOKENS):
        super().__init__()
        self.tokens, self.counts = tokens, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "run_with_rng_state":  # as compiled code recomputes attention
            self.counts["attention"] += args[3].shape[2] == self.tokens
        elif func is torch.ops.aten.addmm.default and args[0].ndim == 1:
            kind = {(24, 64): "up", (64, 24): "down"}.get(args[2].shape)
            self.counts[kind or "other"] += len(args[1]) if kind else 1
        elif "attention" in func.name() and "backward" not in func.name():
            self.counts["attention"] += args[1].shape[2] == self.tokens
        return func(*args, **kwargs or {})


def run_again(networks, calls=1, role="net"):
    """What the backward pass computes of the forward pass: self-attentions, and whether any of each kind of layer."""
    loss = sum(denoiser(networks, role)(*inputs()).sum() for _ in range(calls))
    with Kernels() as kernels:
        loss.backward()
    return kernels.counts.pop("attention", 0), set(+kernels.counts)


@pytest.fixture
def sliced(monkeypatch):
    monkeypatch.setattr(keeping, "SLICE_TOKENS", 8)


def test_a_budget_goes_to_attention_then_to_layers_then_to_whole_blocks(tmp_path):
    _, networks = adapted(tmp_path, lora=IN_BLOCKS, recompute=True)
    attention, layers = 2 * TOKENS * (24 + 2) * 4, 2 * TOKENS * (6 * 24 + 64) * 4

    def again(size, calls=1):
        networks.plans["net"].budget = Budget(o.Recompute(keep_gb=(size + 1) / 1e9))
        with torch.no_grad():
            denoiser(networks)(*inputs())
        found = run_again(networks, calls)
        assert run_again(networks, calls) == found
        return found

    assert run_again(networks) == (3, {"up", "other"})
    assert [again(count * attention)[0] for count in (1, 2, 3)] == [2, 1, 0]
    assert again(3 * attention, calls=2)[0] == 3
    assert again(3 * (attention + layers)) == (0, {"other"})  # the text's keys and values
    assert recomputed(networks, 1) == [1, 1, 1]
    assert again(1e9) == (0, set())
    assert recomputed(networks, 1) == [0, 0, 0]


def test_the_last_layer_is_recomputed_only_for_a_gate_that_needs_a_gradient(tmp_path):
    assert run_again(adapted(tmp_path, recompute=True)[1]) == (3, {"up", "down", "other"})


@pytest.mark.parametrize("settings", [{}, {"offload": True}, {"frozen_dtype": "int4"}, {"frozen_dtype": "float8"}])
def test_auto_spends_what_a_gpu_has_free_and_changes_no_value(settings, sliced, monkeypatch, tmp_path):
    _, networks = adapted(tmp_path, lora=IN_BLOCKS, recompute="auto", **settings)
    expected = gradients(networks, "net", *inputs())
    assert run_again(networks)[0] == (3 if settings else 0)
    assert "up" in run_again(networks)[1]
    monkeypatch.setattr(recompute, "free_bytes", lambda _: 1e9)
    assert run_again(networks) == (0, {"other"})
    assert recomputed(networks, 1) == [1, 1, int(bool(settings))]  # as on a rank that has nothing free
    torch.testing.assert_close(gradients(networks, "net", *inputs()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [IN_BLOCKS, o.Lora(rank=2)], ids=["blocks", "all"])
def test_slices_match_peft_in_a_second_backward_pass_too(lora, sliced, tmp_path):
    stock, networks = adapted(tmp_path, lora=lora, recompute="auto")
    theirs = {name.replace(".default", ""): p for name, p in stock.named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(denoiser_for(stock)(*inputs()).square().sum(), list(theirs.values()))
    (seen,) = rows_seen(networks.network("net"), "blocks.0.ffn").values()
    loss, ours = denoiser(networks)(*inputs()).square().sum(), networks.trained_parameters("net")
    for _ in range(2):
        found = torch.autograd.grad(loss, [ours[name] for name in theirs], retain_graph=True)
        assert_close(dict(zip(theirs, found, strict=True)), dict(zip(theirs, expected, strict=True)))
    assert sorted(tokens for _, tokens in seen) == [17] * 6 + [18] * 6


def test_slices_are_recomputed_with_their_own_dropout_and_adapter(sliced, tmp_path):
    _, networks = adapted(tmp_path, ("net", "other"), o.Lora(rank=2, dropout=0.5), recompute="auto")
    network = networks.network("net").train()
    torch.manual_seed(0)
    found = gradients(networks, "net", *inputs())
    network._gradient_checkpointing_func = lambda run, *given: run(*given)
    torch.manual_seed(0)
    assert_close(found, gradients(networks, "net", *inputs()))


def test_a_layer_with_a_hook_sees_all_tokens_and_true_results(sliced, tmp_path):
    _, networks = adapted(tmp_path, lora=IN_BLOCKS, recompute="auto")
    seen, layer = [], networks.network("net").blocks[0].ffn.net[2]
    layer.register_forward_hook(lambda _, x, y: seen.append(y.detach()))
    gradients(networks, "net", *inputs())
    first, second = seen
    assert first.shape[1] == TOKENS
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_auto_needs_no_more_memory_than_stock_and_a_budget_adds_at_most_itself(dtype, tmp_path):
    o.Wan(num_layers=4, num_attention_heads=1, ffn_dim=744, text_dim=8).build().save_pretrained(tmp_path)
    role = o.Role(weights=tmp_path, lora=IN_BLOCKS, optim=o.Optim(), recompute=True, frozen_dtype=dtype)
    networks = Networks({"net": role}, "transformer", StrategyHooks(), 0, {})

    stock = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=getattr(torch, dtype))
    stock.add_adapter(LoraConfig(r=2, target_modules=IN_BLOCKS.layers(stock)))
    stock.enable_gradient_checkpointing()
    cast_training_params(stock)

    def peak(setting, call=partial(networks.call, "net"), network=networks):
        networks.plans["net"].budget = Budget(setting)
        with AllocationTracker({}) as tracker:
            given = (tracker.fake(torch.empty(shape)) for shape in ((1, 16, 8, 32, 32), (1,), (1, 16, 8)))
            with torch.autocast("cpu", enabled=dtype == "bfloat16"):
                loss = call(*given).sample.sum()
            torch.autograd.grad(loss, [each for each in network.parameters() if each.requires_grad])
        return tracker.peak

    least = peak(True)
    assert 0.85 * least < peak("auto") <= peak(True, stock, stock)
    assert least + 1e7 < peak(o.Recompute(keep_gb=0.02)) <= least + 2e7


@pytest.mark.parametrize(("setting", "runs"), [(True, [1, 1, 1]), ("auto", [1, 1, 0]), (False, [0, 0, 0])])
def test_true_recomputes_every_block_auto_all_but_the_last_and_false_none(setting, runs, tmp_path):
    assert recomputed(adapted(tmp_path, recompute=setting)[1], 1) == runs


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attention": o.HistoryAttention(restrict=True, lora_rank=2, amplify="per_head")},
        {"lora": o.Lora(rank=2, dropout=0.1)},
    ],
    ids=["plain", "restricted", "dropout"],
)
def test_the_estimate_bounds_what_a_block_keeps(settings, mixed, tmp_path):
    _, networks = adapted(tmp_path, **settings)
    network, kept, inside, estimates = networks.network("net"), {}, [], []
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}

    def enter(block, given):
        weights.update(x.untyped_storage().data_ptr() for x in given[:4])  # which recomputation keeps too
        estimates.append(block_bytes(block, given[0], TARGETS, 12))
        inside.append(True)

    def pack(x):
        if inside and (storage := x.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return x

    network.blocks[1].register_forward_pre_hook(enter)
    network.blocks[1].register_forward_hook(lambda *_: inside.clear())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast("cpu", enabled=mixed):
        denoiser(networks)(*inputs((12, 12)))
    assert 0.75 * estimates[0] < sum(kept.values()) <= estimates[0]


def test_settings_that_could_not_work_are_refused():
    trains = {"weights": "starter:history", "lora": o.Lora(), "optim": o.Optim()}
    with pytest.raises(ValueError, match="recompute=true"):
        o.Role(**trains, recompute=o.Recompute(keep_gb=1), offload=True)
    for setting in ({"recompute": o.Recompute(keep_gb=1)}, {"compile": True}):
        with pytest.raises(UserError, match="need the lean pass"):
            o.Role(model=o.Moebius(), optim=o.Optim(), **setting).architecture("unet")


def forget_graphs():
    lean._compiled_update.cache_clear()
    torch._dynamo.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Counts compilations. They are traced and differentiated as usual, but no kernels are generated."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    forget_graphs()
    yield counter
    forget_graphs()


def gradients(networks, role, *given):
    velocity, trained = denoiser(networks, role)(*given), networks.trained_parameters(role)
    found = torch.autograd.grad(velocity.square().sum(), list(trained.values()))
    return {"velocity": velocity.detach(), **dict(zip(trained, found, strict=True))}


@pytest.mark.slow
def test_a_distillation_compiles_nothing_after_its_first_step(graphs):
    counts = []
    after_step = LambdaCallback(on_train_batch_end=lambda *_: counts.append(graphs.frame_count))
    fit(make(o.Lora(rank=2), role={"compile": True}, gan=None), 6, after_step)
    assert counts == [3] * 6  # with gradient, and without it on a live and on an idle adapter


@pytest.mark.slow
def test_two_graphs_serve_every_block_role_size_and_text(graphs, tmp_path):
    roles, budget = ("student", "critic"), o.Recompute(keep_gb=3e-4)
    plain, compiled = (adapted(tmp_path, roles, recompute=budget, compile=flag)[1] for flag in (False, True))
    for lengths, side in (((5, 3), 6), ((9, 2), 4), ((12, 1), 2), ((0, 0), 6)):
        noisy, *rest = inputs(lengths)
        for role in roles:
            given = role, noisy[:, :, :, :side], *rest
            assert_close(gradients(compiled, *given), gradients(plain, *given))
    assert graphs.frame_count == 2  # for a whole block, and for one that keeps its attention
    assert run_again(compiled, role="student")[0] == 0
    with torch.no_grad():
        for role in roles:
            assert_close(denoiser(compiled, role)(*inputs()), denoiser(plain, role)(*inputs()))
    assert graphs.frame_count == 3
