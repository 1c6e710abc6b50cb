"""The image method against values computed by Moebius's own code."""

import math
import random
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_video import options as o
from lightning_video.backbones.architecture import build_on_meta
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.methods.removal import distillation
from lightning_video.methods.removal.image import diffusion
from lightning_video.methods.removal.image.lambda_layers import CrossLambda, SelfLambda
from lightning_video.regimes import ImageRemovalRegime
from tests.reference import loading

RECIPE = {"features": 0.01, "task": 0.5, "output": 0.01, "perceptual": 0.5}
TERMS = {"features": "feat", "task": "task", "output": "out", "perceptual": "perc"}
T = torch.tensor


def close(actual, expected):
    loading.close(actual, expected, atol=1e-4, rtol=1e-4)


def u(salt, name, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32((salt + name).encode())).uniform(-1, 1, shape))


def by_rule(network, salt, dtype=torch.float32):
    state = {}
    for name, like in network.state_dict().items():
        value = u(salt, name, tuple(like.shape))
        if like.ndim >= 2:
            value /= math.sqrt(like[0].numel())
        elif name.endswith(("running_var", "weight")):
            value = 1 + (0.5 if name.endswith("running_var") else 0.2) * value
        else:
            value *= 0.1
        state[name] = like if name.endswith("num_batches_tracked") else value.float().to(dtype)
    return state


def size_of(group):
    if (config := group.get("config")) is None:
        return o.Moebius()
    return o.Moebius(
        block_out_channels=config["channels"],
        num_attention_heads=config["heads"],
        norm_num_groups=config["groups"],
        cross_attention_dim=config["context_dim"],
        embedding_dim=config["embedding_dim"],
        num_embeddings=config["num_embeddings"],
        sample_size=config["latent_size"],
    )


def unet_of(group, dtype=torch.float32):
    network = build_on_meta(size_of(group))
    network.load_state_dict(by_rule(network, group["salt"], dtype), assign=True)
    return network.eval()


def foreground_of(group):
    ids = T(group["ids"])
    foreground = ids[:, 0] > 0
    assert torch.equal(ids, torch.arange(ids.shape[1]) + ids.shape[1] * foreground[:, None])
    return foreground


def latents_of(group):
    """Clean latents, noise, and the condition."""
    count, _, *grid = group["input_shape"]
    clean, noise, masked = (u(group["salt"], name, (count, 4, *grid)).float() for name in ("z", "noise", "z_masked"))
    return clean, noise, torch.cat([u(group["salt"], "mask", (count, 1, *grid)) > 0, masked], 1)


@pytest.mark.parametrize("name", ["lambda_self", "lambda_cross"])
def test_lambda_layers(values, name):
    group = values[name]
    config, inputs = group["config"], [T(group["x"]).movedim(-1, 1)]
    sizes = config["dim"], config["heads"], config["dim_k"]
    if name == "lambda_self":
        layer = SelfLambda(*sizes, config["r"])
    else:
        layer = CrossLambda(*sizes, config["dim_context"], config["grid"], config["tokens"])
        inputs.append(T(group["context"]))
    layer.load_state_dict({key: T(value) for key, value in group["weights"].items()})
    close(layer.eval()(*inputs).movedim(1, -1), group["y_eval"])
    close(layer.train()(*inputs).movedim(1, -1), group["y_train"])


@pytest.mark.parametrize("name", ["unet_tiny", "unet_full"])
@torch.no_grad()
def test_unet_and_its_taps(values, name):
    group = values[name]
    network, sample = unet_of(group), u(group["salt"], "input", group["input_shape"]).float()
    y, *taps = network(sample, T(group["timesteps"]), foreground_of(group), range(len(group["features_eval"])))
    close(y, group["y_eval"]) if "y_eval" in group else close(y[..., ::8, ::8], group["y_eval_every_8th"])
    for tap, shape, expected in zip(taps, network.tap_shapes(sample.shape[-1]), group["features_eval"], strict=True):
        assert list(tap.shape) == [len(sample), *shape] == expected["shape"]
        close([tap.double().mean(), tap.double().square().mean().sqrt()], [expected["mean"], expected["rms"]])


def test_unet_with_batch_statistics(values):
    group = values["unet_tiny"]
    network, sample = unet_of(group, torch.float64).train(), u(group["salt"], "input", group["input_shape"]).float()
    close(network(sample.double(), T(group["timesteps"]), foreground_of(group))[0], group["y_train"])


def test_the_published_size_has_exactly_moebius_s_entries(request):
    expected, network = loading.load(request.config, "removal_weights"), build_on_meta(o.Moebius())
    assert {name: list(value.shape) for name, value in network.state_dict().items()} == expected["shapes"]
    assert len(network.state_dict()) == expected["entries"]
    assert sum(parameter.numel() for parameter in network.parameters()) == expected["parameters"]
    assert network.tap_layer(2) == "diff_model.down_blocks.2.attentions.1.proj_out"


def test_losses(values):
    group = values["losses"]
    clean, noise, timestep, student = (T(group[name]) for name in ("z", "noise", "timesteps", "student"))
    close(noisy := diffusion.add_noise(clean, noise, timestep), group["z_t"])
    close(diffusion.to_clean(noisy, student, timestep), group["z_hat"])
    close(F.mse_loss(student, o.NoiseSchedule().target(clean, noise, timestep)), group["task"])
    close(F.mse_loss(student, T(group["teacher"])), group["out"])
    features = [[T(each) for each in group[f"{role}_features"]] for role in ("student", "teacher")]
    taps = list(range(len(features[0])))
    for name, heat in (("feat_mse", None), ("feat_kl", group["temperature"])):
        loss = o.FeatureTaps(student=taps, teacher=taps, weights=group["feature_weights"], kl_temperature=heat)
        close(loss(*features), group[name])


def check_weights(terms, weights, expected):
    close([terms[name].detach() for name in TERMS], [expected["losses"][name] for name in TERMS.values()])
    factors = {name: weights[name] / RECIPE[name] for name in TERMS}
    found = [factors["task"], factors["output"] / factors["task"], factors["perceptual"] / factors["task"]]
    close(found, [expected[name] for name in "abc"])
    close(sum(weights[name] * terms[name] for name in TERMS), expected["total"])


def test_adaptive_weights_on_a_toy(values):
    group, given = values["adaptive_toy"], values["losses"]
    layers = {"tap": T(group["W_F"], requires_grad=True), "output": T(group["W_O"], requires_grad=True)}
    feature = F.conv2d(T(given["z_t"]), layers["tap"][..., None, None])
    predicted = F.conv2d(feature.tanh(), layers["output"][..., None, None])
    terms = {
        "task": F.mse_loss(predicted, T(given["noise"])),
        "features": o.FeatureTaps()([feature], [T(given["teacher_features"][0])]),
        "output": F.mse_loss(predicted, T(given["teacher"])),
        "perceptual": o.Perceptual()(
            diffusion.to_clean(T(given["z_t"]), predicted, T(given["timesteps"])), T(given["z"])
        ),
    }
    probes = []

    def norm(term, layer):
        probes.append(torch.autograd.grad(terms[term], layers[layer], retain_graph=True)[0].norm())
        close(probes[-1], group["norms_F" if layer == "tap" else "norms_O"][TERMS[term]])
        return probes[-1]

    weights = {name: RECIPE[name] * factor for name, factor in distillation.adaptive_factors(list(terms), norm).items()}
    check_weights(terms, weights, group)
    sum(distillation.weighted(terms, weights).values()).backward()
    close(layers["tap"].grad, group["grad_W_F"])
    close(layers["output"].grad, group["grad_W_O"])
    assert len(probes) == 5


def test_the_regime_distils_from_bare_state_dicts(values, tmp_path):
    group, size = values["unet_tiny"], size_of(values["unet_tiny"])
    for role, salt in (("student", ""), ("teacher", "teacher.")):
        torch.save(by_rule(build_on_meta(size), group["salt"] + salt), tmp_path / f"{role}.bin")
    regime = ImageRemovalRegime(
        student=o.Role(model=size, weights=tmp_path / "student.bin", optim=o.Optim()),
        teacher=o.Role(model=size, weights=tmp_path / "teacher.bin"),
        task_weight=RECIPE["task"],
        perceptual=o.Perceptual(),
    )
    regime.configure_model()
    clean, noise, condition = latents_of(group)
    with mock.patch("lightning_video.methods.removal.distillation.weighted", wraps=distillation.weighted) as weighted:
        losses = regime.eval().denoising_losses(clean, condition, foreground_of(group), T(group["timesteps"]), noise)
    check_weights(losses, weighted.call_args.args[1], values["distill_tiny"])
    sum(losses.values()).backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in regime.networks.trainable("student")])
    close(norm, values["distill_tiny"]["grad_norm"])


@pytest.mark.cases("removal", "sampling_tiny")
@torch.no_grad()
def test_sampling(values, case):
    network = unet_of(values["unet_tiny"])
    clean, noise, condition = (x[:1] for x in latents_of(values["unet_tiny"]))

    def predict(noisy, timestep, foreground):
        return network(torch.cat([noisy, condition], 1), timestep, T([foreground]))[0]

    sampler = o.Ddim(**{name: case[name] for name in ("steps", "strength", "guidance")})
    close(sampler(predict, noise, lambda: clean), case["z_final"])


@pytest.mark.cases("removal", "schedule", "ddim")
def test_ddim_timesteps(case):
    if case["timesteps"]:
        assert o.Ddim(steps=case["steps"], strength=case["strength"]).timesteps == case["timesteps"]
    else:
        with pytest.raises(ValueError, match="leaves none") as refused:
            o.Ddim(steps=case["steps"], strength=case["strength"])
        assert isinstance(refused.value.errors()[0]["ctx"]["error"], UserError)


def test_schedule(values):
    group, expected = values["schedule"], values["schedule"]["lognorm"]
    close(diffusion.alphas_cumprod()[group["t"]], group["alpha_bar"])
    normal = Draws(("timesteps",), [0]).normal(expected["draws"])[0]
    drawn = o.NoiseSchedule(logit_normal=True).timesteps(loading.Replay(normal=[normal])).double()
    loading.close(
        [drawn.mean(), *drawn.quantile(T(expected["q"]).double())], [expected["mean"], *expected["quantiles"]], 3
    )
    for level in (900, 950):
        loading.close((drawn >= level).double().mean(), expected[f"share_ge_{level}"], 1e-3)


def test_muon(values):
    group = values["muon"]
    parameters = {name: nn.Parameter(T(value)) for name, value in group["start"].items()}
    optim = o.Optim(kind="muon_moebius", lr=group["lr"], betas=(0.9, 0.95), weight_decay=0.1)
    optimizer = optim.build(optim.groups(parameters))
    for gradients in group["grads"]:
        for name, parameter in parameters.items():
            parameter.grad = T(gradients[name])
        optimizer.step()
    for name, parameter in parameters.items():
        loading.close(parameter, group["end"][name], 1e-4 if parameter.ndim == 1 else 5e-3)


def test_mask_coverage(values, subtests):
    group = values["mask_coverage"]
    for name, expected in group["presets"].items():
        with subtests.test(name):
            masks, rng = o.RandomMasks(preset=name), random.Random(0)
            size = expected["height"], expected["width"]
            areas = np.array([np.count_nonzero(masks.draw(*size, rng)) for _ in range(1000)]) / math.prod(size)
            loading.close(areas.mean(), expected["mean"], 0.025)
            loading.close(np.quantile(areas, group["q"]), expected["quantiles"], 0.04)
