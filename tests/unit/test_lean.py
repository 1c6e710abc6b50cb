"""The lean pass gives what the stock class gives, and does less for it."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.lean.attention import text_keys
from lightning_video.core.batches import History, Text, slice_batch
from tests.lean import SIZE, adapted, assert_close, denoiser_for, inputs, make_lean, pair, rows_seen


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
    return results(denoiser_for(network), dict(network.named_parameters()), *given)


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


@pytest.mark.parametrize(("used", "rows"), [(1, 64), (63, 64), (64, 128), (100, 128), (191, 192), (192, 200)])
def test_a_long_text_is_cut_at_a_multiple_of_64_rows(used, rows):
    (stock, lean), (noisy, sigma, _, history) = pair(), inputs()
    given = noisy, sigma, Text.padded(torch.randn(2, used, 8), 200), history
    (seen,) = rows_seen(lean, "condition_embedder.text_embedder").values()
    assert_close(denoiser_for(lean)(*given), denoiser_for(stock)(*given))
    assert seen == [(2, rows)]


@pytest.mark.parametrize("recompute", [False, True, o.Recompute(keep_gb=3e-4)])
def test_an_adapter_matches_peft_with_checkpointing(recompute, tmp_path):
    stock, networks = adapted(tmp_path, recompute=recompute)
    ours = denoiser_for(networks.network("net"), call=partial(networks.call, "net"))
    theirs = {name.replace(".default", ""): p for name, p in stock.named_parameters() if p.requires_grad}
    expected = results(denoiser_for(stock), theirs, *inputs())
    assert_close(results(ours, networks.trained_parameters("net"), *inputs()), expected)


def test_adapters_on_the_patch_convolutions_match_peft(tmp_path):
    stock, networks = adapted(tmp_path, lora=o.Lora(rank=2, targets=("patch_mid", "patch_long", "to_v")))
    ours = denoiser_for(networks.network("net"), call=partial(networks.call, "net"))
    assert_close(ours(*inputs()), denoiser_for(stock)(*inputs()))


@pytest.mark.parametrize("flags", [{}, {"restrict_self_attn": True, "restrict_lora": True, "restrict_lora_rank": 2}])
def test_bf16_is_as_close_to_fp32_as_stock_s_is(flags):
    stock, lean = pair(**flags)
    exact = {name: value for name, value in of_network(stock, *inputs()).items() if value.any()}
    with torch.autocast("cpu", torch.bfloat16):
        found = [of_network(network, *inputs()) for network in (lean, stock)]
    ours, theirs = (sum((each[k] - exact[k]).norm() / exact[k].norm() for k in exact) for each in found)
    assert ours < 1.2 * theirs


def test_attention_gets_bf16_from_bf16_weights_without_autocast():
    """The norms of queries and keys give fp32, which no kernel takes beside bf16 values."""
    block, text = pair()[1].bfloat16().blocks[0], torch.randn(1, 5, 24).bfloat16()
    assert block.attn1(text, None, None, torch.randn(1, 5, 24), original_context_length=5).dtype == torch.bfloat16
    assert block.attn2(text, text_keys(block.attn2, text, None), None).dtype == torch.bfloat16


def test_it_skips_the_padding_and_the_last_block_s_history():
    _, lean = pair()
    seen = rows_seen(lean, "condition_embedder.text_embedder", "blocks.1.ffn", "blocks.2.ffn", "blocks.2.attn1.to_k")
    denoiser_for(lean)(*inputs((5, 3)))
    assert list(seen.values()) == [[(2, 6)], [(2, 70)], [(2, 36)], [(2, 70)]]


def test_lora_dropout_keeps_every_padding_row_in_training(tmp_path):
    _, networks = adapted(tmp_path, lora=o.Lora(rank=2, dropout=0.5))
    network = networks.network("net")
    (seen,) = rows_seen(network, "condition_embedder.text_embedder").values()
    for training in (True, False):
        denoiser_for(network.train(training), call=partial(networks.call, "net"))(*inputs((5, 3)))
    assert seen == [(2, 12), (2, 6)]


@pytest.mark.parametrize("restricted", [False, True])
@torch.no_grad()
def test_sampling_shares_work_between_texts_and_steps(restricted):
    stock, lean = pair(restrict_self_attn=restricted)
    (noisy, sigma, text, history), other = inputs(), inputs((1, 7))[2]
    later, other = History(history.frames.flip(2), history.present), other._replace(rows=other.rows.flip(2))
    seen = rows_seen(lean, "blocks.0.attn1", "blocks.1.attn1", "blocks.1.attn2.to_k")
    for own, past in [(Text.cat([text, other]), history), (other, later)]:
        velocity = denoiser_for(lean).bind(own, past)
        for step in (1, 2):
            assert_close(
                velocity(noisy / step, sigma / step), denoiser_for(stock)(noisy / step, sigma / step, own, past)
            )
    assert [[samples for samples, _ in calls] for calls in seen.values()] == [[2, 2, 2, 2], [4, 4, 2, 2], [4, 2]]
    assert [tokens for _, tokens in seen["blocks.0.attn1"]] == [70, 36 if restricted else 70] * 2


def test_a_call_with_gradient_takes_nothing_from_the_cache():
    (stock, lean), (noisy, sigma, text, _) = pair(), inputs()
    velocity = denoiser_for(lean).bind(text, None)
    with torch.no_grad():
        velocity(noisy, sigma)
    found = results(lambda x, time, *_: velocity(x, time), dict(lean.named_parameters()), noisy, sigma, text, None)
    assert_close(found, of_network(stock, noisy, sigma, text, None))


def test_taps_match_stock_at_the_last_block_too():
    found, expected = (denoiser_for(each).with_features(*inputs(), [0, 2])[1] for each in reversed(pair()))
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


def test_the_end_of_a_text_survives_collating_slicing_and_caption_dropout():
    long, short = (Text.padded(torch.ones(rows, 8), 12) for rows in (5, 3))
    text = default_collate([long, short])
    assert (text.rows.shape, text.used, slice_batch(text, slice(1, 2)).used) == ((2, 12, 8), 5, 5)
    assert default_collate([short, short]).where(torch.tensor([False, True]), text).used == 5
    assert Text.padded(text.rows[1:], 12).used == 3


def test_it_runs_on_fake_tensors_and_a_plain_tensor_keeps_every_row():
    given = inputs()
    with FakeTensorMode() as mode:
        make_lean(network := Stock(SIZE.config(), "transformer").build())
        (seen,) = rows_seen(network, "condition_embedder.text_embedder").values()
        noisy, sigma, text, history = tree_map_only(torch.Tensor, mode.from_tensor, given)
        for own in (text.rows, Text(text.rows, 4)):
            denoiser_for(network)(noisy, sigma, own, history).sum().backward()
    assert seen == [(2, 12), (2, 5)]
