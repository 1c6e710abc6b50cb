"""The lean pass gives what the stock class gives, and does less for it."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.helios.lean import make_lean
from lightning_video.backbones.helios.model import Denoiser
from lightning_video.core.batches import History, slice_batch
from lightning_video.core.padding import padded_from, used_rows
from lightning_video.diffusion.samplers import both_texts
from tests.lean import SIZE, WINDOW, adapted, assert_close, inputs, pair, rows_seen


def results(denoise, parameters, noisy, sigma, text, history):
    leaves = {"noisy": noisy.clone().requires_grad_()}
    if history is not None:
        leaves["history"] = history.frames.clone().requires_grad_()
        history = history._replace(frames=leaves["history"])
    velocity, leaves = denoise(leaves["noisy"], sigma, text, history), leaves | parameters
    weights = torch.randn(velocity.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad((velocity * weights).sum(), list(leaves.values()), materialize_grads=True)
    return {"velocity": velocity.detach(), **dict(zip(leaves, gradients, strict=True))}


def of_network(network, *given):
    return results(Denoiser(network, network, WINDOW), dict(network.named_parameters()), *given)


@pytest.mark.parametrize("with_history", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"zero_history_timestep": False},
        {"guidance_cross_attn": False},
        {"cross_attn_norm": False},
        {"is_amplify_history": True},
        {"is_amplify_history": True, "history_scale_mode": "scalar"},
        {"restrict_self_attn": True, "restrict_lora": True, "restrict_lora_rank": 2, "is_amplify_history": True},
    ],
    ids=lambda flags: "-".join(flags) or "plain",
)
def test_outputs_and_every_gradient_match_stock(flags, with_history):
    stock, lean = pair(**flags)
    *given, history = inputs()
    given = *given, history if with_history else None
    assert list(lean.state_dict()) == list(stock.state_dict())
    assert_close(of_network(lean, *given), of_network(stock, *given))


@pytest.mark.parametrize("lengths", [(0, 0), (11, 1), (12, 3)])
def test_any_amount_of_padding_matches_stock(lengths):
    stock, lean = pair()
    assert_close(of_network(lean, *inputs(lengths)), of_network(stock, *inputs(lengths)))


@pytest.mark.parametrize("recompute", [False, True, o.Recompute(keep_gb=3e-4)])
def test_an_adapter_matches_peft_with_checkpointing(recompute, tmp_path):
    stock, networks = adapted(tmp_path, recompute=recompute)
    ours = Denoiser(partial(networks.call, "net"), networks.network("net"), WINDOW)
    theirs = {name.replace(".default", ""): p for name, p in stock.named_parameters() if p.requires_grad}
    expected = results(Denoiser(stock, stock, WINDOW), theirs, *inputs())
    assert_close(results(ours, networks.trained_parameters("net"), *inputs()), expected)


def test_adapters_on_the_patch_convolutions_match_peft(tmp_path):
    stock, networks = adapted(tmp_path, lora=o.Lora(rank=2, targets=("patch_mid", "patch_long", "to_v")))
    ours = Denoiser(partial(networks.call, "net"), networks.network("net"), WINDOW)
    assert_close(ours(*inputs()), Denoiser(stock, stock, WINDOW)(*inputs()))


def test_bf16_is_as_close_to_fp32_as_stock_s_is():
    stock, lean = pair()
    exact = of_network(stock, *inputs())
    with torch.autocast("cpu", torch.bfloat16):
        found = [of_network(network, *inputs()) for network in (lean, stock)]
    ours, theirs = (sum((each[k] - exact[k]).norm() / exact[k].norm() for k in exact) for each in found)
    assert ours < 1.2 * theirs


def test_it_skips_the_padding_and_the_last_block_s_history():
    _, lean = pair()
    seen = rows_seen(lean, "condition_embedder.text_embedder", "blocks.1.ffn", "blocks.2.ffn", "blocks.2.attn1.to_k")
    Denoiser(lean, lean, WINDOW)(*inputs((5, 3)))
    assert list(seen.values()) == [[(2, 6)], [(2, 70)], [(2, 36)], [(2, 70)]]


def test_lora_dropout_keeps_every_padding_row_in_training(tmp_path):
    _, networks = adapted(tmp_path, lora=o.Lora(rank=2, dropout=0.5))
    network = networks.network("net")
    (seen,) = rows_seen(network, "condition_embedder.text_embedder").values()
    for training in (True, False):
        Denoiser(partial(networks.call, "net"), network.train(training), WINDOW)(*inputs((5, 3)))
    assert seen == [(2, 12), (2, 6)]


@pytest.mark.parametrize("restricted", [False, True])
@torch.no_grad()
def test_sampling_shares_work_between_texts_and_steps(restricted):
    stock, lean = pair(restrict_self_attn=restricted)
    (noisy, sigma, text, history), other = inputs(), inputs((1, 7))[2].flip(2)
    later = History(history.frames.flip(2), history.present)
    seen = rows_seen(lean, "blocks.0.attn1", "blocks.1.attn1", "blocks.1.attn2.to_k")
    cached, texts = Denoiser(lean, lean, WINDOW).with_cache(restricted), both_texts(text, other)
    for step, (own, past) in enumerate([(texts, history), (texts, history), (texts, later), (other, later)], 1):
        given = noisy / step, sigma / step, own, past
        assert_close(cached(*given), Denoiser(stock, stock, WINDOW)(*given))
    assert [[samples for samples, _ in calls] for calls in seen.values()] == [[2, 2, 2, 2], [4, 4, 4, 2], [4, 2]]


def test_a_call_with_gradient_takes_nothing_from_the_cache():
    stock, lean = pair()
    cached, given = Denoiser(lean, lean, WINDOW).with_cache(), inputs()
    with torch.no_grad():
        cached(*given)
    assert_close(results(cached, dict(lean.named_parameters()), *given), of_network(stock, *given))


def test_taps_match_stock_at_the_last_block_too():
    found, expected = (Denoiser(each, each, WINDOW).tapped(*inputs(), [0, 2])[1] for each in reversed(pair()))
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


def test_the_end_of_a_text_is_noted_for_its_slices_and_read_again_after_a_change():
    text = inputs((5, 3))[2]
    assert used_rows(text) == used_rows(slice_batch(text, slice(1, 2))) == 5
    assert used_rows(text[1:]) == 3
    text[1, 8, 0] = 1
    assert used_rows(text) == 9
    assert used_rows(text.requires_grad_()) == 12


def test_it_runs_on_fake_tensors_and_takes_the_text_s_end_from_a_note():
    with FakeTensorMode():
        make_lean(network := Stock(SIZE.config(), "transformer").build())
        (seen,) = rows_seen(network, "condition_embedder.text_embedder").values()
        noisy, sigma, text, history = inputs()
        for own in (text, padded_from(text.clone(), 4)):
            Denoiser(network, network, WINDOW)(noisy, sigma, own, history).sum().backward()
    assert seen == [(2, 12), (2, 5)]
