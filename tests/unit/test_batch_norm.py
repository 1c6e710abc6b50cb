"""BatchNorm's statistics and the gradient probes, as the engine keeps them."""

import copy

import pytest
import torch

from lightning_video import options as o
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.methods.removal.probes import Probes

SIZE = o.Moebius(
    sample_size=4,
    block_out_channels=(4, 8),
    layers_per_block=1,
    num_attention_heads=2,
    norm_num_groups=2,
    local_size=3,
    cross_attention_dim=4,
    embedding_dim=4,
    num_embeddings=4,
)
STOCK = o.StockUNet(
    unet={
        "block_out_channels": [4, 8],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "layers_per_block": 1,
        "attention_head_dim": 2,
        "norm_num_groups": 2,
        "cross_attention_dim": 4,
    }
)


def networks_of(model=SIZE, **settings):
    return Networks({"net": o.Role(model=model, optim=o.Optim(), **settings)}, "unet", StrategyHooks(), 0, {})


def inputs(seed=0, height=4, width=4):
    sample = torch.randn(4, 9, height, width, generator=torch.Generator().manual_seed(seed))
    return {"sample": sample, "timestep": torch.arange(4) * 300, "foreground": torch.arange(4) % 2 == 0}


def statistics(networks):
    return copy.deepcopy(networks.statistics["net"].buffers())


@pytest.mark.parametrize("recompute", [False, True])
def test_an_update_moves_the_statistics_once_as_torch_would(recompute):
    networks, plain = networks_of(recompute=recompute), SIZE.build()
    plain.load_state_dict(networks.network("net").state_dict())
    (y,) = networks.call("net", **inputs())
    y.square().mean().backward()
    networks.commit_batch_norm("net", keep=True)
    torch.testing.assert_close(y, plain(**inputs())[0])
    torch.testing.assert_close(networks.network("net").state_dict(), plain.state_dict())


def test_accumulated_batches_count_once_and_skipped_or_scored_ones_never():
    networks = networks_of()
    before = statistics(networks)
    networks.call("net", **inputs() | {"sample": torch.full((4, 9, 4, 4), torch.nan)})
    networks.commit_batch_norm("net", keep=False)
    with torch.no_grad():
        alone = networks.call("net", **{name: value[:1] for name, value in inputs().items()})[0]
        torch.testing.assert_close(networks.call("net", **inputs())[0][:1], alone)
    networks.commit_batch_norm("net", keep=True)
    torch.testing.assert_close(statistics(networks), before, atol=0, rtol=0)
    for seed in range(3):
        networks.call("net", **inputs(seed))
    networks.commit_batch_norm("net", keep=True)
    assert {int(value) for name, value in statistics(networks).items() if name.endswith("tracked")} == {1}


def test_statistics_are_saved_and_belong_to_the_average():
    networks, other = networks_of(ema=o.Ema()), networks_of(ema=o.Ema())
    networks.call("net", **inputs())
    networks.commit_batch_norm("net", keep=True)
    other.load(networks.saved())
    torch.testing.assert_close(statistics(other), statistics(networks), atol=0, rtol=0)
    assert set(networks.trained_keys("net")) == set(SIZE.build().state_dict())
    assert set(networks.trained_keys("net").values()) <= set(networks.saved())


def test_frozen_weights_keep_their_statistics(tmp_path):
    (plain := SIZE.build())(**inputs(1))
    torch.save(plain.state_dict(), file := tmp_path / "net.bin")
    networks = networks_of(weights=file, lora=o.Lora(rank=1))
    torch.testing.assert_close(networks.call("net", **inputs())[0], plain.eval()(**inputs())[0])
    assert all(".lora_" in key for key in networks.saved())


def test_reinitialising_keeps_only_the_tokens(tmp_path):
    (plain := SIZE.build())(**inputs(1))
    torch.save(plain.state_dict(), file := tmp_path / "net.bin")
    networks = networks_of(weights=file, ema=o.Ema())
    networks.reinitialise("net", "diff_model", "unet", 0)
    expected = networks_of().network("net").state_dict() | {"embedding_layer.weight": plain.embedding_layer.weight}
    torch.testing.assert_close({name: read() for name, read in networks.merged("net").items()}, dict(expected))


@pytest.mark.parametrize("model", [SIZE, STOCK], ids=["moebius", "stock"])
def test_a_probe_gives_the_norm_of_the_weight_s_gradient_at_every_tap(model):
    networks = networks_of(model, recompute=True)
    network = networks.network("net")
    shapes = network.tap_shapes(4)
    layers = {tap: network.tap_layer(tap) for tap in range(len(shapes))} | {"output": network.output_layer}
    with (probes := Probes(networks, "net", layers)).watching():
        y, *taps = networks.call("net", **inputs(), taps=range(len(shapes)))
    assert [tap.shape[1:] for tap in taps] == shapes
    losses = dict(zip(layers, [x.sin().mean() for x in (*taps, y)], strict=True))
    for label, name in layers.items():
        (gradient,) = torch.autograd.grad(losses[label], network.get_submodule(name).weight, retain_graph=True)
        torch.testing.assert_close(probes.norm(losses[label], label), gradient.norm(), atol=1e-6, rtol=1e-3)


@torch.no_grad()
def test_a_grid_of_another_shape_is_not_read_as_a_square():
    network = SIZE.build().eval()
    assert network(**inputs(height=2, width=8))[0].shape == (4, 4, 2, 8)
    layer = network.diff_model.down_blocks[0].attentions[0].transformer_blocks[0].attn2
    layer.rel_pos_emb.copy_(torch.arange(4.0).repeat_interleave(4).view(16, 1, 1, 1))  # the row's number
    y = layer(torch.ones(1, 4, 2, 8), torch.randn(1, 2, 4))
    torch.testing.assert_close(y, y[..., :1].expand_as(y))
    assert not torch.allclose(y[..., 0, :], y[..., 1, :])


def test_moebius_s_muon_leaves_the_ends_and_the_tokens_to_adamw():
    parameters = dict(SIZE.build().named_parameters())
    _, muon = o.Optim(kind="muon_moebius").groups(parameters)
    left = {name for name, p in parameters.items() if p.ndim >= 2 and all(p is not q for q in muon["params"])}
    ends = {f"diff_model.conv_{end}.conv_{kind}.weight" for end in ("in", "out") for kind in ("dw", "pw")}
    assert left == {"embedding_layer.weight", *ends}
