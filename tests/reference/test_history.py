from functools import partial

import pytest
import torch
import yaml

from lightning_video.backbones.helios.from_wan import helios_tensors
from lightning_video.cli.command import CONF
from lightning_video.datasets.buckets import length_bucket, nearest
from lightning_video.diffusion.corruption import blur
from lightning_video.diffusion.flow import add_noise, shifted, token_count
from lightning_video.methods.flow.recycling import Recycling, errors_of
from lightning_video.metrics import helios_bench
from lightning_video.options import (
    Codec,
    Corruption,
    DynamicShift,
    FlowSchedule,
    Helios,
    HistoryDropout,
    Optim,
    Role,
    Saturation,
    TextEncoder,
)
from lightning_video.regimes import HistoryRegime
from tests.reference.loading import (
    Replay,
    check_gradient_norms,
    close,
    denoiser_of,
    fill,
    history_of,
    load,
    tensor,
    text_of,
    window_of,
)


def numbered(values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1, 1)


def check_tiers(window, history, expected):
    for name, frames in window.tiers(history.frames)._asdict().items():
        assert frames.flatten().tolist() == expected[name]
    assert torch.equal(history.present.flatten(), history.frames.flatten() != 0)


def test_fill_formula(values):
    example = values["about"]["fill_example"]
    close(fill([len(example["values"])], example["key"], example["scale"]), example["values"])


@pytest.mark.cases("history", "windows")
def test_windows(case):
    window = window_of(case["history_sizes"], case["window"])
    tiers, target = window.positions()
    assert target.tolist() == case["indices"]["indices_hidden_states"]
    for name, indices in tiers._asdict().items():
        assert indices.tolist() == case["indices"][f"indices_latents_history_{name}"]
    clip = numbered(range(1, 1 + case["chunks"] * case["window"]))
    for expected in case["cases"]:
        latents, history = window.cut(clip, expected["chunk"])
        assert latents.flatten().tolist() == expected["target"]
        check_tiers(window, history, expected)


@pytest.mark.cases("history", "drop", "cases")
def test_drop(values, case):
    group = values["drop"]
    window = window_of(group["history_sizes"], group["window"])
    history = history_of(numbered([group["anchor"]]), numbered(group["history"]))
    dropout = HistoryDropout(**{mode: float(mode == case["mode"]) for mode in ("t2v", "i2v", "v2v")})
    check_tiers(window, dropout(history, window, Replay(uniform=[[0.5]] * 3, integers=[[case["k"] or 0]])), case)


def test_segments_and_noise_by_tier(values):
    """`max_sigma` and `touched_after_i2v_drop` record the original's faults, from which we differ on purpose."""
    group = values["history_noise"]
    window, ratios = window_of(group["history_sizes"], group["window"]), group["ratios"]
    assert window.segments().tolist() == group["segment"]
    history = history_of(numbered([0]), numbered([0] * window.length))
    draws = Replay(uniform=[[[1.0] * (1 + window.length)], [[0.0]]], normal=[torch.ones_like(history.frames)])
    tiers = window.tiers(Corruption(**ratios)(history, window, draws).frames)
    for name, frames in tiers._asdict().items():
        close(frames, [ratios[name]] * frames.numel())


def test_noise_mix(values):
    group = values["noise_mix"]
    x, ratio = tensor(group["x"]), group["ratio"]
    # The smallest window has four frames, so the recorded ones are padded.
    window = window_of([x.shape[2], 1, 1], 1)
    extra = 1 + window.length - x.shape[2]
    x, noise = (torch.nn.functional.pad(t, (0, 0, 0, 0, 0, extra)) for t in (x, tensor(group["noise"])))
    draws = Replay(uniform=[[row + [0] * extra for row in group["uniform"]], [[0.0]] * len(x)], normal=[noise])
    result = Corruption(short=ratio, mid=ratio, long=ratio)(history_of(x[:, :, :1], x[:, :, 1:]), window, draws)
    close(result.frames[:, :, :-extra], group["out"])


@pytest.mark.cases("history", "downsample", "cases")
def test_downsample(values, case):
    close(blur(tensor(values["downsample"]["x"]), case["ratio"]), case["out"])


def test_saturation(values):
    group = values["saturation"]
    factors, saturation = [0.5, *group["factors_oldest_first"]], Saturation(probability=1, low=0, high=3)
    u = [f / 0.999 if f < 1 else (f - 1.001) / (3 - 1.001) for f in factors]
    draws = Replay(uniform=[[u], [[float(f > 1) for f in factors]], [[0.0] * len(factors)]])
    history = history_of(tensor(group["anchor"]), tensor(group["history"]))
    result = saturation(history, window_of(group["history_sizes"], group["window"]), draws)
    close(result.frames, group["out_anchor_then_history"])


@pytest.mark.cases("history", "shift")
def test_shift(case):
    factor = DynamicShift(kind=case["type"]).factor(token_count(case["latent_thw"]))
    close(factor, case["factor"])
    close(shifted(torch.tensor(case["sigmas"]), factor), case["out"])


@pytest.mark.cases("history", "flow", "cases")
def test_flow(values, case):
    group = values["flow"]
    clean, shift = tensor(group["latents"]), case["dynamic_shift"] and DynamicShift(kind=case["dynamic_shift"])
    sigma = FlowSchedule(shift=shift).sigma(torch.tensor(group["u"]), clean.shape)
    close(sigma, case["sigmas"])
    close(1000 * sigma, case["timesteps"], atol=1e-3)
    path = add_noise(clean, tensor(group["noise"]), sigma)
    close(path.noisy, case["noisy"])
    close(path.velocity, case["target"])


def test_loss_weighting(values):
    group = values["flow"]
    clean = tensor(group["latents"])
    for name, expected in group["loss_without_shift_relative_1e-5"].items():
        schedule = FlowSchedule(weighting="uniform" if name == "none" else name)
        sigma = schedule.sigma(torch.tensor(group["u"]), clean.shape)
        loss = schedule.loss(tensor(group["prediction"]), tensor(group["noise"]) - clean, sigma).mean()
        close(loss, expected, atol=0, rtol=1e-5)


def run_model(group, overrides, hook=None):
    """The loss of the real regime around the reference network."""
    clean = tensor(group["latents"])
    denoiser, outputs = denoiser_of(group, clean.shape[2], overrides), []
    denoiser.network.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    if hook is not None:
        denoiser.network.blocks[0].register_forward_pre_hook(hook)
    regime = HistoryRegime(transformer=Role(model=Helios(), optim=Optim()), codec=Codec(), text=TextEncoder())
    regime.denoiser = lambda role: denoiser
    history = history_of(tensor(group["anchor"]), tensor(group["history"]))
    loss = regime.flow_loss(
        clean,
        tensor(group["noise"]),
        regime.schedule.sigma(torch.tensor(group["u"]), clean.shape),
        text_of(group),
        history,
    ).mean()
    return denoiser.network, outputs[0], loss


@pytest.mark.cases("history", "model", "cases")
def test_model(values, case):
    network, output, loss = run_model(values["model"], case["overrides"])
    close(output, case["out"], atol=5e-4)
    close(loss, case["loss"], atol=5e-4)
    loss.backward()
    check_gradient_norms(network, case["grad_norms"])


def test_rope(values):
    tables = []
    run_model(values["model"], {}, lambda module, inputs: tables.append(inputs[3][0]))
    assert len(tables[0]) == values["rope"]["tokens"]
    close(tables[0][values["rope"]["rows"]], values["rope"]["cos_then_sin"])


def test_history_convolutions_start_from_wan_s(pytestconfig):
    case = load(pytestconfig, "history")["patch_init"]
    tensors = helios_tensors({f"patch_embedding.{name}": partial(tensor, case[name]) for name in ("weight", "bias")})
    for name, expected in case["out"].items():
        assert list(tensors[name]().shape) == expected["shape"]
        close(tensors[name](), expected)


def test_buckets(values):
    preset = yaml.safe_load((CONF / "data" / "helios_footage.yaml").read_text())
    at_stride_2 = [25, 37, 49, 61, 65, 73, 81, 85, 97, 109, 113, 121, 129, 133, 145, 156, 161, 177, 193]
    for case in values["buckets"]["resolution"]:
        assert nearest(preset["size"], *case["in"]) == case["out"]
    for case in values["buckets"]["length"]:
        lengths = preset["lengths"] if case["stride"] == 1 else at_stride_2
        assert length_bucket(case["frames"], lengths) == case["out"]  # its frames are counted after the stride


def test_recycling(values):
    group, flow = values["recycling"], values["flow"]
    clean = tensor(flow["latents"])
    sigma = FlowSchedule().sigma(torch.tensor(flow["u"]), clean.shape)
    noise_error, latent_error = errors_of(tensor(flow["prediction"]), tensor(flow["noise"]) - clean, sigma)
    assert Recycling(bins=group["num_grids"]).bin_of(sigma, 1).tolist() == group["grid"]
    close(noise_error, group["noise_error"])
    close(latent_error, group["latent_error"])
    for rule, kept in group["replacement"]["kept"].items():
        entries, recycling = (
            [],
            Recycling(size=group["replacement"]["size"], replace="fifo" if rule == "fifo" else "nearest"),
        )
        for value in group["replacement"]["insert_constant_tensors"]:
            recycling.insert(entries, torch.full((2,), float(value)), None)
        assert sorted(entry[0] for entry in entries) == sorted(kept)


@pytest.mark.parametrize("length", ["short", "long"])
def test_helios_bench(values, length):
    expected = values["bench"][length]
    found = helios_bench(values["bench"]["scores"], long=length == "long")
    assert found == pytest.approx({**expected["ratings"], "total": expected["total"]}, abs=1e-3)
