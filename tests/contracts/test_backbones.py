"""What every backbone must do: its velocity, its sampling and its exports equal those of the stock pipeline."""

import dataclasses
import json
from typing import NamedTuple

import diffusers
import pytest
import torch
from PIL import Image

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.base import BACKBONES, backbone_of
from lightning_video.backbones.lean.blocks import is_lean
from lightning_video.media.video_out import to_frames
from tests import layouts
from tests.lean import assert_close
from tests.reference.loading import Replay

PROMPT, CHUNK = "a ball", 2
LTX2 = "LTX2VideoTransformer3DModel"
_VIDEO = ("hidden_states", "encoder_hidden_states", "timestep", "sigma")


class Model(NamedTuple):
    """A small random model in a published layout."""

    layout: object
    network_class: str = "WanTransformer3DModel"
    pictures: tuple[str, ...] = ()  # the arguments of the stock pipeline's call that it is given
    pipeline: str | None = None  # the stock class for those, if the model's folder names another
    sampler: o.FlowSampler | None = o.FlowSampler(steps=3)  # None is the model's own, in three steps


MODELS = {
    "helios": Model(layouts.helios, "HeliosTransformer3DModel"),
    "wan21_t2v": Model(layouts.wan21_t2v),
    "wan21_i2v": Model(layouts.wan21_i2v, pictures=("image",)),
    "wan21_flf2v": Model(layouts.wan21_flf2v, pictures=("image", "last_image")),
    "wan22_ti2v": Model(layouts.wan22_ti2v, pictures=("image",), pipeline="WanImageToVideoPipeline"),
    "wan22_t2v": Model(layouts.wan22_t2v, sampler=o.FlowSampler(steps=4, guidance=4, guidance_low=3)),
    "wan22_i2v": Model(layouts.wan22_i2v, pictures=("image",), sampler=o.FlowSampler(steps=4)),
    "ltx2": Model(layouts.ltx2, LTX2, sampler=None),
    "ltx2_picture": Model(layouts.ltx2, LTX2, ("image",), "LTX2ImageToVideoPipeline", None),
    "ltx23_picture": Model(layouts.ltx23, LTX2, ("image",), "LTX2ImageToVideoPipeline", None),
    "ltx25": Model(layouts.ltx25, LTX2, sampler=None),
}
SLOW = {"ltx23_picture", "ltx25"}


class Call(NamedTuple):
    inputs: dict
    velocity: torch.Tensor


def _of_video(inputs, tokens):
    """LTX-2's pipelines put the negative prompt first in one batch. Their sound, masks and positions are left out."""
    inputs = {name: inputs[name] for name in (*_VIDEO, "num_frames", "height", "width", "fps")}
    inputs = {name: value[1:] if name in _VIDEO else value for name, value in inputs.items()}
    return Call(inputs, _as_latents(tokens[1:], inputs))


def _as_latents(tokens, inputs):
    if tokens.ndim == 5:
        return tokens
    return tokens.transpose(1, 2).unflatten(2, [inputs[name] for name in ("num_frames", "height", "width")])


class Trained:
    """A LoRA on a model, and what the stock pipeline does with its export."""

    def __init__(self, model, folder):
        self.model, self.folder, self.base = model, folder, model.layout(folder / "base")
        self.regime = self.new_regime(optim=o.Optim(lr=0.05))
        self.data = data.DemoWorld(clips=1, chunks=1, validation_clips=1, batch_size=2)
        self.data.training = [clip._replace(varied=True) for clip in self.data.training]
        lv.fit(self.regime, self.data, steps=2, output_dir=folder / "run", accelerator="cpu", limit_val_batches=0)
        count = self.regime.codec.pixel_frames(CHUNK)
        frames = to_frames(self.data.training[0].render(count)[None])[0]
        for name, frame in zip(model.pictures, frames[:: count - 1], strict=False):
            Image.fromarray(frame.numpy()).save(folder / f"{name}.png")
        self.export = self.regime.export(folder / "export")
        self.settings = json.loads((self.export / "sampling.json").read_text()) | {"num_frames": count}
        self.settings |= {"image_crf": 0} if model.pictures and model.network_class == LTX2 else {}
        self.calls, self.latents = self.sampled(self.pipeline(self.export))

    def new_regime(self, **role):
        length = 512 if "wan21_i2v" in self.model.layout.__name__ or "last_image" in self.model.pictures else 16
        return regimes.HistoryRegime.from_pretrained(
            self.base,
            lora=o.Lora(rank=2, alpha=5),
            text=o.TextEncoder(weights=self.base, length=length, negative="blurred"),
            window=o.HistoryWindow(chunk=CHUNK, long=4),
            sampler=self.model.sampler or dataclasses.replace(self.own_sampler(), steps=3),
            history=self.model.network_class.startswith("Helios"),
            **role,
        )

    def own_sampler(self):
        return regimes.HistoryRegime.from_pretrained(self.base).sampler

    def pipeline(self, folder):
        """With the lines that its card adds."""
        pipeline = getattr(diffusers, self.model.pipeline or "DiffusionPipeline").from_pretrained(folder)
        exec(self.regime.result._stock_sampler().setup, {"pipeline": pipeline})
        return pipeline

    @torch.no_grad()
    def sampled(self, pipeline):
        """Each transformer's first call, and the latents that the pipeline ends on."""
        calls, decoded, decode = {}, [], pipeline.vae.decode

        def note(network, _, inputs, output):
            calls.setdefault(network, _of_video(inputs, output[0]) if "fps" in inputs else Call(inputs, output[0]))

        for name in ("transformer", "transformer_2"):
            if network := getattr(pipeline, name, None):
                network.register_forward_hook(note, with_kwargs=True)
        pipeline.vae.decode = lambda latents, *more, **rest: decoded.append(latents) or decode(latents, *more, **rest)
        pictures = {name: Image.open(self.folder / f"{name}.png") for name in self.model.pictures}
        pipeline(prompt=PROMPT, **self.settings, **pictures, generator=torch.Generator().manual_seed(0))
        held = {**pipeline.vae.config, **dict(pipeline.vae.named_buffers())}
        mean, std = (torch.as_tensor(held[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
        return list(calls.values()), (decoded[0] - mean) / std

    def lead(self):
        """What training has for the clip whose ends are the pictures: no history, or the cached picture."""
        samples = self.data.datasets(self.regime)[0]
        lead = torch.utils.data.default_collate([samples[0]]).chunks[0].history
        return lead if self.model.pictures else lead._replace(present=torch.zeros_like(lead.present))

    @property
    def generated(self):
        """The frames whose velocity counts."""
        is_given = self.model.pictures and backbone_of(self.regime.main_config()).picture_is_first_frame
        return slice(int(bool(is_given)), None)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS]
)
def trained(request, tmp_path_factory):
    """Clips have 8 bits, as the pictures that the stock pipeline is given do."""
    kind = type(data.DemoWorld().training[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "render", lambda *a, render=kind.render: ((render(*a) + 1) * 127.5).round() / 127.5 - 1)
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("backbone")))
        yield Trained(MODELS[request.param], folder)


def test_every_backbone_has_a_model_here():
    """AnyFlow is only ever distilled, so test_consistency_runs compares it with its stock pipeline."""
    assert {model.network_class for model in MODELS.values()} == BACKBONES.keys() - {"AnyFlowTransformer3DModel"}


def test_it_trains_as_its_own_stock_class(trained):
    found = {type(layer).__name__ for layer in trained.regime.networks.network("transformer").modules()}
    assert found & set(BACKBONES) == {trained.model.network_class}


@pytest.mark.parametrize("lean", [True, False])
def test_training_feeds_it_what_stock_does_and_gets_stock_s_velocity(trained, lean):
    has_lean_pass = backbone_of(trained.regime.main_config()).has_lean_pass
    if not (lean or has_lean_pass):
        pytest.skip("it always runs diffusers' own pass")
    regime, twin, lead, fed = trained.regime, trained.new_regime(lean=lean), trained.lead(), []
    twin.clip_format = regime.clip_format
    twin.configure_model()
    twin.networks.load(regime.networks.saved())
    network = twin.networks.network("transformer")
    network.register_forward_pre_hook(lambda _, __, inputs: fed.append(inputs), with_kwargs=True)
    assert is_lean(network) == (lean and has_lean_pass)
    assert len(trained.calls) == max(len(regime.trained_experts()), 1)

    def results(model, inputs):
        noisy = _as_latents(inputs["hidden_states"], inputs)[:, : regime.shape[0]].clone()
        noisy[:, :, : trained.generated.start] = 7  # a picture must take its place
        given = noisy, inputs["timestep"].amax(-1).view(1).double() / 1000, regime.result.embedded(PROMPT), lead
        velocity = model.denoiser("transformer")(*given)[:, :, trained.generated]
        parameters = model.networks.trained_parameters("transformer")
        gradients = torch.autograd.grad(velocity.square().sum(), list(parameters.values()), materialize_grads=True)
        return velocity.detach(), dict(zip(parameters, gradients, strict=True))

    for inputs, velocity in trained.calls:
        found, gradients = results(twin, inputs)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                value = value.expand_as(fed[-1][name]) if name == "timestep" else value  # one for each token, or all
                torch.testing.assert_close(fed[-1][name].float(), value.float(), atol=1e-5, rtol=1e-5, msg=name)
            elif isinstance(value, int | float):
                assert fed[-1][name] == value, name
        assert_close(found, velocity[:, :, trained.generated])
        assert_close(gradients, results(regime, inputs)[1], tolerance=1e-4)


@torch.no_grad()
def test_sampling_ends_on_stock_s_latents(trained):
    noise = torch.randn(trained.latents.shape, generator=torch.Generator().manual_seed(0))
    pictures = [trained.folder / f"{name}.png" for name in trained.model.pictures]
    given = dict(zip(("input", "last"), pictures, strict=False))
    assert_close(next(trained.regime.result.latents([PROMPT], Replay(normal=[noise]), **given)), trained.latents)


def test_the_base_with_the_lora_files_equals_the_merged_export(trained, tmp_path):
    folder, pipeline = trained.regime.export(tmp_path, "lora"), trained.pipeline(trained.base)
    pipeline.scheduler = type(pipeline.scheduler).from_pretrained(folder / "scheduler")
    assert (trained.sampled(pipeline)[1] - trained.latents).abs().max() > 0.1
    for file in sorted(folder.glob("*.safetensors")):
        second = {"load_into_transformer_2": True} if "low" in file.name else {}
        pipeline.load_lora_weights(folder, weight_name=file.name, **second)
    calls, latents = trained.sampled(pipeline)
    assert_close(calls[0].velocity, trained.calls[0].velocity)
    assert_close(latents, trained.latents)


def test_an_input_that_it_does_not_read_is_refused(trained):
    inputs = {name: value for name, value in trained.calls[0].inputs.items() if isinstance(value, torch.Tensor)}
    expert = {"expert": "high"} if trained.regime.trained_experts() else {}
    with pytest.raises(TypeError, match="depth_map"):
        trained.regime.networks.call("transformer", **inputs, **expert, depth_map=inputs["hidden_states"])
