"""What holds on a device with CUDA's rules. test_second_device.py runs these, or `pytest tests/device/checks.py`."""

import json
import runpy
import shutil
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from lightning import Callback
from torch.nn.modules.module import register_module_forward_hook

import lightning_video as lv
from lightning_video import config, data, regimes
from lightning_video import options as o
from lightning_video.core.run_dir import RunDir
from lightning_video.engine import strategy_hooks
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.media.video_out import write_video
from lightning_video.methods.opening import regime_from_run
from tests import layouts, second_device, variants
from tests.made_footage import captioned
from tests.profiles import FOOTAGE
from tests.profiles.perceiver import SMALL as SMALL_PERCEIVER
from tests.profiles.removal_image import SMALL as SMALL_UNET
from tests.profiles.tokens import MODEL as SMALL_TOKENS
from tests.second_device import DEVICE
from tests.tiny import EXPERIMENTS, PROFILES, assert_same_weights, command, overrides, state, summary, train

second_device.take_the_place_of_the_gpu()

BF16 = "trainer.precision=bf16-mixed"
SMALL_WAN = ["data.size=[32,48]", "regime.window.chunk=2", "steps=2"]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return layouts.wan21_t2v(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """A run of one block that samples in one step, since every operation on this device is slow."""
    small = ["weights=null", "model.num_layers=1", "regime.sampler.steps=1", "+trainer.limit_val_batches=0", "steps=0"]
    return train("history", tmp_path_factory.mktemp("quick"), *small)


@contextmanager
def computed():
    """The device and types of what each class of module gives, meanwhile."""
    seen = Counter()

    def note(module, inputs, output):
        if isinstance(output, torch.Tensor):
            seen[type(module).__name__, output.device.type, output.dtype] += 1

    with register_module_forward_hook(note):
        yield seen


def ran_in(seen, kind):
    return {(device, dtype) for name, device, dtype in seen if name == kind}


ON_DEVICE_IN_BF16 = {(DEVICE.type, torch.bfloat16)}


def used(run, request):
    """Resume it, generate from it and export it."""
    command("run", f"resume={run}", "steps=3")
    assert summary(run)["step"] == 3
    assert any(name.startswith("val/") for name in summary(run))
    regime = lv.load(run)
    with computed() as seen:
        assert len(regime.generate(**request).frames)
    assert regime.device == DEVICE
    assert any(key[1:] in ON_DEVICE_IN_BF16 and key[0].endswith(("Linear", "Conv2d", "Conv3d")) for key in seen)
    return regime.export()


@pytest.mark.parametrize("footage", ["own", pytest.param("helios", marks=pytest.mark.slow)])
def test_wan_and_its_student_train_generate_and_export_on_default_settings(wan, footage, tmp_path, request, capsys):
    clips = FOOTAGE / "captions" if footage == "own" else request.getfixturevalue("helios_samples") / "footage"
    (tmp_path / "prompts.txt").write_text("a cat\n")
    tuned, student = tmp_path / "tuned", tmp_path / "student"
    previews = ["samples.prompts=[a cat --f 1 --s 1]", f"samples.loras={layouts.accelerator_lora(tmp_path)}"]
    for run, line in (
        (tuned, ["+experiment=wan", f"weights={wan}", f"data.path={clips}", "regime.sampler.steps=2", *previews]),
        (student, ["+experiment=wan_dmd", f"weights={tuned}", f"data.path={tmp_path}/prompts.txt"]),
    ):
        capsys.readouterr()
        with computed() as seen:
            few = ["regime.teacher_sampler.steps=1"] * (run == student)
            command("run", *line, *few, *SMALL_WAN, f"output_dir={run}")
            command("generate", f"run={run}", "prompt=a cat", f"output={run}/cat.mp4")
        assert ran_in(seen, "GELU") == ran_in(seen, "UMT5DenseGatedActDense") == ON_DEVICE_IN_BF16
        assert ran_in(seen, "WanCausalConv3d") == {(DEVICE.type, torch.float32)}
        assert data.read_video(run / "cat.mp4").frames.shape == (5, 32, 48, 3)
        for format in ("diffusers", "lora", "comfyui"):
            command("export", f"run={run}", f"format={format}", f"output_dir={run / format}")
            assert json.loads((run / format / "export.json").read_text())["step"] == 2
    assert "was trained with" not in capsys.readouterr().out
    assert len(list(tuned.glob("samples/prompts/*/*.png"))) == 2
    grid = [f"loras={tuned}/loras/wan_step2.safetensors", "lora_strength=[0,1]", "size=32", "frames=1", "steps=1"]
    with computed() as seen:
        command("generate", f"run={wan}", "prompt=a cat", *grid, f"output={tmp_path}/grid.png")
    assert ran_in(seen, "GELU") == ON_DEVICE_IN_BF16


@pytest.mark.slow
@pytest.mark.parametrize("name", variants.LAYOUTS)
def test_each_published_layout_and_its_student_train_and_generate(name, tmp_path):
    tuned = variants.tuned(name, tmp_path, "trainer.accelerator=auto", BF16)
    for run in (tuned, variants.distilled(name, tuned, "trainer.accelerator=auto", BF16)):
        with computed() as seen:
            assert lv.load(run).generate("a cat", **variants.pictures(name, tmp_path)).frames.shape[1:] == (32, 64, 3)
        assert ran_in(seen, "GELU") == ON_DEVICE_IN_BF16


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if PROFILES[name].tiny is not None])
def test_each_small_experiment_works_from_its_starter_and_from_a_folder(experiment, tmp_path):
    profile = PROFILES[experiment]
    exported = used(train(experiment, tmp_path / "first", BF16), profile.request)
    again = [f"weights={exported}", *["lora={rank:2}"] * (profile.lora is not None)]
    if experiment == "dmd":
        command("export", "run=starter:history", f"output_dir={tmp_path / 'teacher'}")
        again.append(f"teacher={tmp_path / 'teacher'}")
    line = [each for each in overrides(experiment, BF16, *again) if not each.startswith("model.")]
    command("run", *line, f"output_dir={tmp_path / 'second'}")
    used(tmp_path / "second", profile.request)


def _distinct_pictures(folder):
    """Copies of one picture would leave nothing to hold out."""
    write_video(folder / "pictures", torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8), 16)
    return folder / "pictures"


def _made_small(experiment, wan, folder):
    """Overrides, and the small experiment that takes the same request."""
    clips = [f"data.path={FOOTAGE / 'captions'}", "data.validation=0.3"]
    if experiment.startswith("ldr"):
        small = ["model=ldr_tiny", *PROFILES["ldr"].tiny, "regime/distance=pixel"]
        return [*small, "regime.accumulate=1", "data.workers=0"], "ldr"
    if experiment == "perceiver_base":
        return [
            *PROFILES[experiment].dry_run,
            *(f"++{each}" for each in SMALL_PERCEIVER),
            "++data.workers=0",
            "model.tokenizer=null",
            "model.vocabulary=null",
        ], "perceiver"
    if experiment == "tokens_9b":
        small = ["model=tokens_tiny", *SMALL_TOKENS, "data.size=64", "regime.random_backbone=true", "regime.frames=3"]
        return [*clips, *small, "regime.durations=[0.25]", "data.workers=0"], "tokens"
    if experiment == "removal_image_226m":
        small = ["model=moebius_tiny", *SMALL_UNET, "codec.weights=starter:autoencoder", "data.size=64"]
        return [
            *small,
            f"data.path={_distinct_pictures(folder)}",
            "regime.sampler.steps=2",
            "data.workers=0",
        ], "removal_image"
    small = [f"weights={wan}", "data.size=[64,64]", "regime.window.chunk=2"]
    if (method := experiment.removesuffix("_1_3b")) in ("dcm", "scm", "rcm", "anyflow"):
        early = {"rcm": ["regime.scm.warmup=0"], "anyflow": ["regime.dmd_start=1", "regime.accumulate=2"]}
        small += ["text.length=16", "regime.teacher_sampler.steps=1", *early.get(method, ())]
        return [*small, f"data.path={FOOTAGE / 'captions' / 'crlf.txt'}"], method
    small += ["lora.rank=2"]
    if experiment == "removal_wan":
        few = ["regime.overlap=1", "regime.sampler.steps=2", "regime.accumulate=1", "data.workers=0"]
        return [*small, f"data.path={variants.clips(folder)}", "data.validation=0.3", *few], "removal"
    small += ["text.length=16"]
    if experiment.startswith("dmd"):
        small += [f"teacher={wan}", "regime.teacher_sampler.steps=1", "regime.critic.lora.rank=2"]
        small += ["regime.gan.blocks=[0]", "regime.gan.start=1", "regime.gan.width=64"] * ("gan" in experiment)
    elif experiment.startswith("ode"):
        small += [f"teacher={wan}", "regime.ode.pairs.steps=2", "regime.ode.pairs.chunks=1", "regime.ode.chunks=1"]
        clips = [f"data.path={FOOTAGE / 'captions' / 'crlf.txt'}"]
    else:
        small += ["regime.sampler.steps=" + ("[1,1,1]" if experiment.startswith("pyramid") else "2")]
    return [*small, *clips], "history"


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment", [n for n in EXPERIMENTS if PROFILES[n].tiny is None and not n.startswith(("wan", "ltx"))]
)
def test_each_published_experiment_works_in_bf16_as_it_is_but_for_its_size(experiment, wan, tmp_path):
    small, like = _made_small(experiment, wan, tmp_path)
    command("run", f"+experiment={experiment}", *small, "steps=2", f"output_dir={tmp_path / 'run'}")
    used(tmp_path / "run", PROFILES[like].request)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_small_size(monkeypatch, capsys, request):
    monkeypatch.syspath_prepend(folder := request.config.rootpath / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--small"])
    runpy.run_path(str(folder / "gpu.py"), run_name="__main__")
    report = capsys.readouterr().out
    assert f"but {DEVICE.type}: a LoRA step" in report
    assert report.count("MB predicted") == 2


def adapted(weights, **settings):
    return regimes.HistoryRegime.from_pretrained(weights, lora=o.Lora(rank=2), **settings)


class Start(Callback):
    def on_fit_start(self, trainer, regime):
        self.blocks = regime.networks.network("transformer").blocks
        self.values = {name: value.cpu() for name, value in regime.networks.trained_parameters("transformer").items()}


def started(regime, folder, seed=0):
    clips = data.DemoWorld(clips=2, chunks=2, validation_clips=1, batch_size=1)
    lv.fit(regime, clips, steps=1, seed=seed, output_dir=folder, callbacks=[start := Start()], limit_val_batches=0)
    return start


def test_the_seed_gives_a_lora_the_start_that_it_has_on_a_cpu(quick, tmp_path):
    regime = adapted(quick)
    on_cpu = Networks(regime.roles, "transformer", StrategyHooks(), 7, {}).trained_parameters("transformer")
    torch.testing.assert_close(started(regime, tmp_path, seed=7).values, on_cpu, atol=0, rtol=0)


def test_offloaded_blocks_never_reach_the_device_but_for_their_call(quick, tmp_path):
    blocks = started(adapted(quick, recompute=True, offload=True), tmp_path / "offloaded").blocks
    assert {block.attn1.to_q.base_layer.weight.device.type for block in blocks} == {"cpu"}
    started(adapted(quick, recompute=True), tmp_path / "plain")
    assert_same_weights(tmp_path / "offloaded", tmp_path / "plain")


def test_a_masked_clip_trains_on_offloaded_int4_weights(wan, tmp_path):
    captioned(tmp_path / "clips" / "a.mp4", 5)
    shutil.copy(tmp_path / "clips" / "a.mp4", tmp_path / "clips" / "a_mask.mp4")
    own = ["regime.transformer.frozen_dtype=int4", "regime.transformer.offload=true", "regime.sampler.steps=1"]
    own += [f"weights={wan}", f"data.path={tmp_path}/clips", "regime.schedule.noise_range=[0.2,0.9]"]
    with computed() as seen:
        command("run", "+experiment=wan", *SMALL_WAN, *own, f"output_dir={tmp_path}/run")
    assert ran_in(seen, "WanTransformerBlock") == ON_DEVICE_IN_BF16
    assert summary(tmp_path / "run")["val/training_set_loss"] > 0


def test_weights_go_to_the_device_as_they_are_read(quick, tmp_path, monkeypatch):
    places, fill = set(), strategy_hooks.fill

    def watched(network, read):
        fill(network, lambda *key: places.add((value := read(*key)).device) or value)

    monkeypatch.setattr(strategy_hooks, "fill", watched)
    started(adapted(quick), tmp_path)
    lv.load(tmp_path)
    assert places == {DEVICE}


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [("tokens", []), ("history", ["+regime.transformer.attention={restrict:true,lora_rank:2}"])],
)
def test_new_tensors_start_as_on_a_cpu(experiment, settings, tmp_path):
    """Both draw them from generators of their own."""
    run = train(experiment, tmp_path, *settings, "steps=0", "+trainer.limit_val_batches=0")
    regime, _ = regime_from_run(run, False, None)
    regime.check_once(config.build(RunDir(run).read_config()["data"], "data", trust=False))
    regime.configure_model()
    torch.testing.assert_close(state(run), {f"networks.{k}": v for k, v in regime.networks.saved().items()})


def test_the_command_copies_no_network_to_the_host_at_its_end(quick, tmp_path, monkeypatch):
    moved, cpu = [], regimes.Regime.cpu
    monkeypatch.setattr(regimes.Regime, "cpu", lambda self: moved.extend(self.parameters()) or cpu(self))
    train("history", tmp_path, f"weights={quick}", "steps=1", "+trainer.limit_val_batches=0")
    assert not moved
    assert summary(tmp_path)["step"] == 1


@contextmanager
def beside_the_text_encoder():
    """Where the text encoder ran, each time with where the transformers' weights were then."""
    seen, networks, build = [], [], Networks.__init__

    def note(module, inputs, output):
        if type(module).__name__ == "UMT5EncoderModel":
            others = {parameter.device.type for each in networks for parameter in each.parameters()}
            seen.append((module, output.last_hidden_state.device.type, output.last_hidden_state.dtype, others))

    with pytest.MonkeyPatch.context() as patch, register_module_forward_hook(note):
        patch.setattr(Networks, "__init__", lambda self, *args: networks.append(self) or build(self, *args))
        yield seen


def test_the_text_encoder_never_shares_the_device_and_is_freed(quick, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball\na blue ball\n")
    with beside_the_text_encoder() as seen:
        command("generate", f"run={quick}", f"prompts={tmp_path}/prompts.txt", "frames=1", f"output={tmp_path}/new")
    assert [each[1:] for each in seen] == [(DEVICE.type, torch.bfloat16, set())] * 3
    with beside_the_text_encoder() as seen:
        regime = lv.load(quick)
        first, again = (regime.generate("a ball", frames=1).frames for _ in range(2))
    assert [each[1:] for each in seen] == [(DEVICE.type, torch.bfloat16, {"cpu"})] * 2
    assert all(parameter.is_meta for parameter in seen[0][0].parameters())
    assert {parameter.device for parameter in regime.parameters()} == {DEVICE}
    assert torch.equal(first, again)


@pytest.mark.parametrize(
    ("settings", "text", "transformer"),
    [
        (["device=cpu"], ("cpu", torch.float32), "cpu"),
        (["text.device=cpu"], ("cpu", torch.float32), DEVICE.type),
        (["text.dtype=float32"], (DEVICE.type, torch.float32), DEVICE.type),
    ],
)
def test_generate_takes_a_device_and_the_text_encoder_s(settings, text, transformer, quick, tmp_path):
    with computed() as seen:
        command("generate", f"run={quick}", "prompt=a", "frames=1", *settings, f"output={tmp_path}/a.mp4")
    assert ran_in(seen, "UMT5LayerNorm") == {text}
    assert ran_in(seen, "GELU") == {(transformer, torch.float32)}
