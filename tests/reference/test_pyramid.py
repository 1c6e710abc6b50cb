import pytest
import torch

from lightning_video.core.batches import Chunk, LatentBatch
from lightning_video.diffusion.pyramid import local_level
from lightning_video.diffusion.rollout import rollout
from lightning_video.options import Codec, DynamicShift, Helios, Optim, Pyramid, PyramidSampler, Role, TextEncoder
from lightning_video.regimes import PyramidRegime
from tests.reference.loading import (
    Replay,
    as_text,
    check_gradient_norms,
    close,
    denoiser_of,
    history_of,
    tensor,
    text_of,
)


@pytest.mark.cases("pyramid", "schedules")
def test_schedules(case):
    config, index = case["config"], torch.tensor(case["index"]).double()
    pyramid = Pyramid(
        stages=config["stages"], ranges=config["stage_range"], gamma=config["gamma"], shift=config["shift"]
    )
    for k, expected in enumerate(case["stages"]):
        stage = pyramid.stage(k)
        close(stage[:3], [expected[f"{name}_sigma"] for name in ("boundary", "start", "end")])
        close(1000 * stage.time(index), expected["timesteps"], atol=1e-3)
        close(local_level(index), expected["sigmas"])


@pytest.mark.cases("pyramid", "draws", "items")
def test_items(values, case):
    group = values["draws"]
    item = Pyramid().item(tensor(group["latents"]), tensor(group["noise"]), case["stage"], torch.tensor(case["u"]))
    close(item.level, case["sigmas"])
    close(1000 * item.time, case["timesteps"], atol=1e-3)
    close(item.noisy, case["noisy"])
    close(item.velocity, case["target"])


@pytest.mark.cases("pyramid", "model", "cases")
def test_a_step_of_the_regime(values, case):
    group, items = values["model"], values["draws"]["items"]
    clean, text = tensor(group["latents"]), text_of(group)
    denoiser, outputs = denoiser_of(group, clean.shape[2], case["overrides"]), []
    denoiser.network.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    role = Role(model=Helios(), optim=Optim())
    regime = PyramidRegime(transformer=role, codec=Codec(), text=TextEncoder(), items=values["draws"]["sample_ratios"])
    regime.denoiser = lambda role: denoiser
    chunk = Chunk(clean, history_of(tensor(group["anchor"]), tensor(group["history"])))
    keep_captions = torch.ones(len(clean), 1, 1)
    draws = Replay(normal=[group["noise"]], uniform=[keep_captions, *(torch.tensor(item["u"]) for item in items)])

    parts = list(
        regime.losses(LatentBatch([chunk], text, as_text(0 * text.rows), [], None, None), "transformer", draws)
    )

    assert [name for part in parts for name in part] == [f"stage_{item['stage']}" for item in items]
    for output, expected in zip(outputs, case["out"], strict=True):
        close(output, expected, atol=5e-4)
    losses = torch.stack([loss for part in parts for loss in part.values()])
    close(losses * len(items), case["item_losses"], atol=5e-4)
    close(losses.sum(), case["packed_loss"], atol=5e-4)
    losses.sum().backward()
    check_gradient_norms(denoiser.network, case["packed_grad_norms"])


@pytest.mark.cases("pyramid", "sampling", "cases")
@torch.no_grad()
def test_sampling(values, case):
    group = values["sampling"]
    noise, text = tensor(group["noise"]), text_of(group)
    denoiser, times = denoiser_of(group, noise.shape[2]), []
    denoiser.network.register_forward_pre_hook(
        lambda _, args, named: times.extend([named["timestep"].item()] * len(named["encoder_hidden_states"])),
        with_kwargs=True,
    )
    shift = case["dynamic_shift"] and DynamicShift(kind=case["dynamic_shift"])
    sampler = PyramidSampler(
        steps=group["steps"],
        solver=case["solver"],
        guidance=case["guidance"],
        shift=shift,
        count="stage" if shift else "stock",
    )
    draws = Replay(normal=[noise], blocks=group["block_noise"])

    chunk = next(
        rollout(
            denoiser.bind, sampler, denoiser.window, denoiser.window.empty(noise), text, as_text(0 * text.rows), draws
        )
    )

    assert len(times) == sampler.calls
    assert times[:: sampler.calls // sum(sampler.steps)] == case["model_timesteps"]
    close(chunk, case["out"], atol=5e-4)
