"""What every backbone must do: its velocity, its sampling and its exports equal those of the stock pipeline."""

import json

import pytest
import torch
from diffusers import DiffusionPipeline

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.base import BACKBONES
from lightning_video.backbones.lean.blocks import is_lean
from tests import layouts
from tests.lean import assert_close
from tests.reference.loading import Replay

# A small random model in the published layout of each backbone, and whether it trains with history.
MODELS = {"HeliosTransformer3DModel": (layouts.helios, True), "WanTransformer3DModel": (layouts.wan21_t2v, False)}
PROMPT = "a ball"


def regime_for(base, history, **role):
    settings = {"sampler": o.FlowSampler(steps=3), "window": o.HistoryWindow(chunk=2, long=4), "history": history}
    text = o.TextEncoder(weights=base, length=16, negative="blurred")
    return regimes.HistoryRegime.from_pretrained(base, lora=o.Lora(rank=2, alpha=5), text=text, **settings, **role)


@pytest.fixture(scope="module", params=BACKBONES)
def trained(request, tmp_path_factory):
    """The class's name, the base model, and a run that has trained a LoRA on it."""
    (layout, history), folder = MODELS[request.param], tmp_path_factory.mktemp("backbone")
    regime = regime_for(base := layout(folder / "base"), history, optim=o.Optim(lr=0.05))
    clips = data.DemoWorld(clips=2, chunks=2, validation_clips=1, batch_size=2)
    lv.fit(regime, clips, steps=2, output_dir=folder / "run", accelerator="cpu", limit_val_batches=0)
    return request.param, base, regime


@torch.no_grad()
def sampled(pipeline, settings):
    """The inputs and the output of the transformer's first call, and the latents that the pipeline ends on."""
    calls, decoded, decode = [], [], pipeline.vae.decode
    pipeline.transformer.register_forward_hook(lambda _, __, *call: calls.append(call), with_kwargs=True)
    pipeline.vae.decode = lambda latents, **rest: decoded.append(latents) or decode(latents, **rest)
    pipeline(PROMPT, **settings | {"num_frames": 5}, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(pipeline.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    return calls[0][0], calls[0][1][0], (decoded[0] - mean) / std


@pytest.fixture(scope="module")
def stock(trained, tmp_path_factory):
    regime = trained[2]
    folder = regime.export(tmp_path_factory.mktemp("export"))
    settings = json.loads((folder / "sampling.json").read_text())
    inputs, *results = sampled(DiffusionPipeline.from_pretrained(folder), settings)
    return settings, inputs["hidden_states"], inputs, *results


def test_it_trains_as_its_own_stock_class(trained):
    name, base, regime = trained
    assert type(regime.networks.network("transformer")).__name__ == name
    assert type(DiffusionPipeline.from_pretrained(base).transformer).__name__ == name


@pytest.mark.parametrize("lean", [True, False])
def test_velocity_and_gradients_equal_stock_s(trained, stock, lean):
    (_, base, regime), (_, noise, inputs, velocity, _) = trained, stock
    twin = regime_for(base, regime.history, lean=lean)
    twin.configure_model()
    twin.networks.load(regime.networks.saved())
    assert is_lean(twin.networks.network("transformer")) == lean

    def results(model):
        given = noise, inputs["timestep"] / 1000, regime.result.embedded(PROMPT), regime.window.empty(noise)
        found, parameters = model.denoiser("transformer")(*given), model.networks.trained_parameters("transformer")
        return found.detach(), dict(
            zip(parameters, torch.autograd.grad(found.square().sum(), parameters.values()), strict=True)
        )

    assert_close(results(twin)[0], velocity)
    assert_close(results(twin)[1], results(regime)[1], tolerance=1e-4)


@torch.no_grad()
def test_sampling_ends_on_stock_s_latents(trained, stock):
    _, noise, *_, latents = stock
    assert_close(next(trained[2].result.latents([PROMPT], Replay(normal=[noise]))), latents)


def test_the_base_with_the_lora_file_equals_the_merged_export(trained, stock, tmp_path):
    (_, base, regime), (settings, _, _, velocity, _) = trained, stock
    plain, adapted = (DiffusionPipeline.from_pretrained(base) for _ in range(2))
    adapted.load_lora_weights(regime.export(tmp_path, "lora"), weight_name="pytorch_lora_weights.safetensors")
    adapted.scheduler = plain.scheduler = type(plain.scheduler).from_pretrained(tmp_path / "scheduler")
    assert_close(sampled(adapted, settings)[1], velocity)
    assert (sampled(plain, settings)[1] - velocity).abs().max() > 0.1


def test_an_input_that_it_does_not_read_is_refused(trained, stock):
    (_, _, regime), inputs = trained, stock[2]
    given = {name: inputs[name] for name in ("hidden_states", "timestep", "encoder_hidden_states")}
    with pytest.raises(TypeError, match="depth_map"):
        regime.networks.call("transformer", **given, depth_map=given["hidden_states"])
