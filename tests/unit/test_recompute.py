"""The budget for activations, and compiled blocks."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_video import options as o
from lightning_video.backbones.lean import blocks as lean
from lightning_video.backbones.lean.activations import block_bytes
from lightning_video.core.errors import UserError
from tests.lean import adapted, assert_close, denoiser_for, inputs, rows_seen
from tests.methods.distill.test_dmd import fit, make

TOKENS, TARGETS = 70, 36


def denoiser(networks, role="net"):
    return denoiser_for(networks.network(role), call=partial(networks.call, role))


def one_block(network):
    return block_bytes(network.blocks[0], torch.empty(2, TOKENS, 24), TARGETS, 12)


def recomputed(networks, calls):
    """How often each block runs in the backward pass of a loss over this many calls."""
    seen = rows_seen(networks.network("net"), *(f"blocks.{index}.attn1" for index in range(3)))
    sum(denoiser(networks)(*inputs()).sum() for _ in range(calls)).backward()
    return [len(runs) - calls for runs in seen.values()]


@pytest.mark.parametrize(
    ("blocks", "once", "twice"),
    [(0.9, [1, 1, 1], [2, 2, 2]), (1.1, [1, 1, 0], [2, 2, 1]), (4.1, [0, 0, 0], [1, 1, 0]), (6.1, [0] * 3, [0] * 3)],
)
def test_the_last_blocks_keep_what_fits_over_all_calls_of_a_loss(blocks, once, twice, tmp_path):
    size = one_block(adapted(tmp_path)[1].network("net"))
    _, networks = adapted(tmp_path, recompute=o.Recompute(keep_gb=blocks * size / 1e9))
    with torch.no_grad():
        denoiser(networks)(*inputs())
    assert [recomputed(networks, calls) for calls in (1, 2, 1)] == [once, twice, once]


@pytest.mark.parametrize(("recompute", "runs"), [(True, [1, 1, 1]), (False, [0, 0, 0])])
def test_true_recomputes_every_block_and_false_none(recompute, runs, tmp_path):
    assert recomputed(adapted(tmp_path, recompute=recompute)[1], 1) == runs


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


@pytest.fixture
def graphs(monkeypatch):
    """Counts compilations. They are traced and differentiated as usual, but no kernels are generated."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    yield counter
    lean._compiled_update.cache_clear()
    torch._dynamo.reset()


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
def test_one_graph_serves_every_block_role_size_and_text(graphs, tmp_path):
    roles, budget = ("student", "critic"), o.Recompute(keep_gb=3e-4)
    plain, compiled = (adapted(tmp_path, roles, recompute=budget, compile=flag)[1] for flag in (False, True))
    for lengths, side in (((5, 3), 6), ((9, 2), 4), ((12, 1), 2), ((0, 0), 6)):
        noisy, *rest = inputs(lengths)
        for role in roles:
            given = role, noisy[:, :, :, :side], *rest
            assert_close(gradients(compiled, *given), gradients(plain, *given))
    assert graphs.frame_count == 1
    with torch.no_grad():
        for role in roles:
            assert_close(denoiser(compiled, role)(*inputs()), denoiser(plain, role)(*inputs()))
    assert graphs.frame_count == 2
