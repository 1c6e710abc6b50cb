"""Threads that each run a part of the tokens give the velocity of one, and average to its gradient."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

from lightning_video.backbones.sequence import SequenceRanks, splitting
from lightning_video.core.devices import best_device
from lightning_video.core.errors import UserError
from lightning_video.engine import DDP
from tests.lean import assert_close, denoiser_for, inputs, make_lean, pair, rows_seen
from tests.tiny import overrides

RESTRICTED = {"restrict_self_attn": True, "restrict_lora": True, "restrict_lora_rank": 2}


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ranks, scatter, gather):
        ctx.back, (sent, barrier) = (ranks, gather, scatter), ranks.group
        assert x.shape[scatter] % ranks.size == 0
        sent[ranks.own] = x.chunk(ranks.size, scatter)
        barrier.wait()
        received = torch.cat([parts[ranks.own] for parts in sent], gather)
        barrier.wait()
        return received

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, *ctx.back), None, None, None


class Threads(SequenceRanks):
    def exchanged(self, x, scatter, gather):
        return Exchange.apply(x, self, scatter, gather)


def on_threads(size, network, work):
    group = [None] * size, threading.Barrier(size, timeout=60)

    def run(own, twin):
        with splitting(Threads(size, own, group)):
            return work(twin)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size), [copy.deepcopy(network) for _ in range(size)]))


def assert_split_is_exact(size, network, outputs_of):
    def work(twin):
        outputs = outputs_of(twin)
        sum(
            (each * torch.linspace(-1, 2, each.numel()).view(each.shape)).square().mean() for each in outputs
        ).backward()
        return dict(enumerate(outputs)), {n: p.grad for n, p in twin.named_parameters() if p.grad is not None}

    ranks, (outputs, gradients) = on_threads(size, network, work), work(network)
    for own, _ in ranks:
        assert_close(own, outputs)
    assert_close({name: sum(own[name] for _, own in ranks) / size for name in ranks[0][1]}, gradients)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, {"guidance_cross_attn": False, "is_amplify_history": True, "history_scale_mode": "scalar"}),
        (5, {**RESTRICTED, "is_amplify_history": True}),  # which divides no count of tokens, and exceeds the heads
    ],
)
def test_helios_with_history_and_the_features_of_a_gan(size, flags):
    def outputs_of(network):
        velocity, features = denoiser_for(network).with_features(*inputs(), blocks=[0, 2])
        return [velocity, *features]

    assert_split_is_exact(size, pair(**flags)[1], outputs_of)


def test_wan_with_a_picture_and_a_time_for_each_token():
    torch.manual_seed(0)
    size = {"num_attention_heads": 3, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 2, "freq_dim": 8}
    network = WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=8, image_dim=6, added_kv_proj_dim=36, **size
    )
    make_lean(network)
    noisy, text, picture = torch.randn(2, 4, 4, 6, 6), torch.randn(2, 12, 8), torch.randn(2, 5, 6)
    times = torch.tensor([[300.0], [900.0]]) * (torch.arange(36) >= 9)
    assert_split_is_exact(2, network, lambda twin: twin(noisy, times, text, picture, return_dict=False))


def test_a_sampler_s_calls_share_the_history_and_each_rank_runs_its_own_tokens():
    noisy, sigma, text, history = inputs()
    guided = text._replace(rows=torch.cat([text.rows, text.rows.flip(0)]))

    @torch.no_grad()
    def work(network):
        seen, velocity = rows_seen(network, "blocks.1.ffn"), denoiser_for(network).bind(guided, history)
        return velocity(noisy, sigma) + velocity(-noisy, sigma / 2), seen["blocks.1.ffn"]

    network = pair(**RESTRICTED)[1]
    ranks, (expected, rows) = on_threads(3, network, work), work(network)
    assert rows == [(4, 70), (4, 36)]
    for velocity, own_rows in ranks:
        assert_close(velocity, expected)
        assert own_rows == [(4, 24), (4, 12)]


@pytest.mark.parametrize(
    ("experiment", "extra", "message"),
    [
        ("history", ["trainer.devices=3"], "strategy.sequence=2 does not divide the number of devices, which is 3"),
        ("dmd", ["trainer.devices=2", "+regime.critic.lean=false"], "regime.critic: strategy.sequence splits tokens"),
        ("autoencoder", ["trainer.devices=2", "strategy=fsdp"], "only a Wan or Helios transformer"),
    ],
)
def test_what_cannot_be_split_is_refused(experiment, extra, message, refusal):
    assert message in refusal("run", *overrides(experiment, *extra, "strategy.sequence=2", "dry_run=true"))


@pytest.mark.parametrize(("others", "refused"), [([1, 2, 2], False), ([2, 2, 2], True), ([1, 1, 2], True)])
def test_the_first_rank_also_refuses_unequal_seeds_in_any_pair(others, refused, monkeypatch):
    def gather(seeds, own):
        seeds[:] = own, *others

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    outcome = pytest.raises(UserError, match="same seed") if refused else nullcontext()
    with mock.patch("lightning.pytorch.strategies.DDPStrategy.setup") as setup, outcome:
        DDP(sequence=2).setup(mock.Mock(lightning_module=mock.Mock(seed=1)))
    assert setup.called != refused


@pytest.mark.parametrize(
    ("place", "device"),
    [({}, "cuda"), ({"LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, "cuda:3"), ({"SLURM_LOCALID": "5"}, "cuda:1")],
)
def test_each_rank_loads_a_run_onto_its_own_gpu(place, device):
    four_gpus = mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 4)
    with four_gpus, mock.patch.dict("os.environ", place, clear=True):
        assert best_device() == torch.device(device)
