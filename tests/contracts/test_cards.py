"""Each export, used as its card says, samples as `generate` does, and keeps what its base had."""

import json
import shutil
import weakref
from unittest import mock

import pytest
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

import lightning_video as lv
from lightning_video import options as o
from lightning_video import regimes
from lightning_video.backbones.export import card_code
from lightning_video.backbones.export import transformer as transformer_export
from lightning_video.backbones.export.sampling_record import sampling_notes, sampling_record
from lightning_video.backbones.stored import open_weights
from lightning_video.backbones.wan.backbone import WanBackbone
from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError
from lightning_video.diffusion.samplers import WanSampler
from tests import layouts
from tests.cards import assert_card_generates, assert_generates
from tests.contracts.stock_sampling import program, run_card
from tests.tiny import command, train

SHA, SHAPE = "5" * 40, (16, 9, 60, 104)
SMALL = ["regime.window.chunk=2", "text.length=24", "trainer.precision=32-true", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return layouts.wan21_t2v(tmp_path_factory.mktemp("base") / "wan")


def read(path):
    return json.loads(path.read_bytes())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def adapted(weights, encoders=None, sampler=None, history=False, text=(), targets=None, full=()):
    """A regime in memory, with a random adapter in place of a trained one."""
    role = o.Role(weights=weights, lora=o.Lora(rank=2, alpha=3, targets=targets, full=full), optim=o.Optim())
    encoders = encoders or weights
    shared = {
        "codec": o.Codec(weights=encoders),
        "text": o.TextEncoder(weights=encoders, length=24, **dict(text)),
        "window": o.HistoryWindow(chunk=2, long=4),
        "history": history,
    }
    if isinstance(sampler, o.StepListSampler | o.FewStepSampler):
        teacher = o.Role(weights=weights)
        regime = regimes.DMDRegime(student=role, critic=role, teacher=teacher, sampler=sampler, **shared)
    else:
        regime = regimes.HistoryRegime(transformer=role, sampler=sampler or o.FlowSampler(steps=3), **shared)
    regime.clip_format = ClipFormat(64, 64, 16) if isinstance(sampler, o.FewStepSampler) else ClipFormat(16, 32, 16)
    regime.configure_model()
    torch.manual_seed(0)
    for parameter in regime.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return regime


@pytest.fixture(scope="module")
def student(wan, tmp_path_factory):
    """A run of `wan_dmd` from a run of `wan`."""
    root = tmp_path_factory.mktemp("runs")
    plain = [
        f"regime.{key}" for key in ("history=false", "dropout=null", "corruption=null", "saturation=null", "bare=0")
    ]
    first = [f"weights={wan}", "lora={rank:2}", "regime.transformer.optim.lr=0.05", "regime.sampler.steps=1"]
    train("history", root / "first", *first, *plain, *SMALL, "steps=1", "data.clips=2", "data.validation_clips=1")
    (root / "prompts.txt").write_text("a red ball\n")
    line = ["+experiment=wan_dmd", f"weights={root / 'first'}", f"data.path={root}/prompts.txt", "data.size=[16,32]"]
    line += ["regime.teacher_sampler.steps=1", "regime.student.optim.lr=0.05", "lora.rank=3", "steps=2", *SMALL]
    line += [f"regime.{role}.frozen_dtype=float32" for role in ("student", "critic", "teacher")]
    command("run", *line, "regime.ratio=1", f"output_dir={root}/student")
    return root / "student"


@pytest.mark.parametrize("format", ["diffusers", "lora", "comfyui"])
def test_a_student_on_an_earlier_lora_samples_in_four_calls(student, wan, format, tmp_path):
    with mock.patch("lightning_video.methods.base.Networks", side_effect=AssertionError("it needs no network")):
        command("export", f"run={student}", f"format={format}", f"output_dir={tmp_path}")
    assert_card_generates(lv.load(student).cpu(), tmp_path, *[wan] * (format != "diffusers"))
    settings, card = read(tmp_path / "sampling.json"), (tmp_path / "README.md").read_text()
    record = settings["attention_kwargs"]["sampler"]
    assert (settings["num_inference_steps"], settings["guidance_scale"], record["shift"]) == (4, 1, 5)
    comfyui = {"steps": 4, "cfg": 1, "sampler_name": "lcm", "scheduler": "simple", "shift": 5}
    assert record["comfyui"] == comfyui | {"sigmas": [1, 0.9375, 0.833333, 0.625, 0]}
    assert "| Steps | 4 |\n| Guidance | 1 |\n| Shift | 5 |" in card
    assert "ComfyUI itself was not run" in card
    assert str(wan.parent) not in card


@pytest.mark.parametrize(
    ("timesteps", "shift"),
    [
        ((1000, 750, 500, 250), 5),
        ((1000, 750, 500, 250), None),
        ((1000, 875, 750, 625, 500, 375, 250, 125), 8),
        ((1000, 900, 800, 700, 600), 3),
        ((1000, 757, 522), 8),
        ((1000, 200, 100), 1),
        ((1000, 400), 5),
        ((1000,), 5),
        ((1000, 500, 250, 125), 1),
    ],
)
def test_a_saved_scheduler_has_the_levels_of_a_step_list(timesteps, shift, tmp_path):
    stock = WanBackbone({}).stock_sampler(o.StepListSampler(timesteps=timesteps, shift=shift), SHAPE)
    stock.scheduler.save_pretrained(tmp_path)
    scheduler, shift = FlowMatchEulerDiscreteScheduler.from_pretrained(tmp_path), shift or 1
    scheduler.set_timesteps(stock.arguments["num_inference_steps"])
    expected = [shift * t / (1 + (shift - 1) * t / 1000) for t in timesteps]
    assert stock.levels is None
    assert scheduler.timesteps.tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "sampler",
    [o.StepListSampler(timesteps=(1000, 900, 500, 450)), o.StepListSampler(shift=0.37)],
    ids=["uneven", "shift_below_1"],
)
def test_a_list_that_no_config_gives_is_set_by_the_card_of_a_lora(wan, sampler, tmp_path):
    regime = adapted(wan, sampler=sampler)
    with pytest.raises(UserError, match=r"no stock scheduler's config.*format=lora"):
        regime.export(tmp_path / "whole")
    assert_card_generates(regime, regime.export(tmp_path / "lora", "lora"), wan)


@pytest.mark.parametrize(
    ("sampler", "format", "lora"),
    [
        (o.FlowSampler(steps=2), "lora", {"targets": ("to_v", "patch_mid")}),
        (o.FlowSampler(steps=2), "lora", {"full": ("patch_short", "patch_mid", "patch_long")}),
        (o.FewStepSampler(steps=(1, 1, 2)), "lora", {}),
        (o.StepListSampler(timesteps=(1000, 900, 500, 450)), "diffusers", {}),
    ],
    ids=["adapted_layers", "trained_layers", "few_step", "step_list"],
)
def test_history_on_a_wan_base(wan, sampler, format, lora, tmp_path):
    regime = adapted(wan, sampler=sampler, history=True, **lora)
    assert_card_generates(regime, regime.export(tmp_path, format), *[wan] * (format == "lora"))


@pytest.mark.slow
def test_a_plain_lora_on_a_helios_base(wan, tmp_path):
    helios = adapted(wan, history=True).export(tmp_path / "helios")
    regime = adapted(helios)
    assert_card_generates(regime, regime.export(tmp_path / "lora", "lora"), helios)


@pytest.mark.slow
def test_a_lora_on_a_starter_has_a_card_that_exports_the_base(tmp_path):
    few = ["regime.sampler.steps=[1,1,1]", "regime.sampler.guidance=1", "data.clips=2", "data.validation_clips=1"]
    run = train("pyramid", tmp_path / "run", "weights=starter:pyramid", "lora={rank:2}", "steps=0", *few)
    regime = lv.load(run).cpu()
    assert_generates(regime, run_card(regime.export(tmp_path / "lora", "lora")), 2)  # that export's check makes two


def test_a_sampler_that_stock_lacks_gets_its_settings_and_no_program(wan, tmp_path):
    sampler = o.FewStepSampler(shift=o.DynamicShift(), count="stage")
    card = (adapted(wan, sampler=sampler, history=True).export(tmp_path, "lora") / "README.md").read_text()
    assert "No stock pipeline samples so" in card
    assert "```" not in card
    assert read(tmp_path / "sampling.json")["pyramid_num_inference_steps_list"] == [2, 2, 2]


@pytest.fixture
def hub(wan, tmp_path, monkeypatch):
    """A cached repository whose `main` has moved on to nothing. Its files are links, as the Hub client makes them."""
    repository = tmp_path / "hub" / "models--some--wan"
    blobs = shutil.copytree(wan, repository / "blobs")
    layouts.transformer(seed=7).save_pretrained(blobs / "other")
    for file in filter(lambda path: path.is_file(), blobs.rglob("*")):
        (link := repository / "snapshots" / SHA / file.relative_to(blobs)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("6" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))


@pytest.mark.parametrize("subfolder", ["", "/other"])
def test_a_card_loads_the_revision_and_subfolder_of_a_hub_base(hub, subfolder, tmp_path):
    regime = adapted(f"some/wan{subfolder}@{SHA}", f"some/wan@{SHA}")
    folder = regime.export(tmp_path / "lora", "lora")
    assert_card_generates(regime, folder)
    validate_repo_id(base := ModelCard.load(folder / "README.md").data.base_model)
    assert base == "some/wan"


def test_the_text_files_are_copies_of_the_base_s_and_are_never_loaded(hub, wan, tmp_path):
    regime = adapted(f"some/wan@{SHA}")
    regime.codec.vae.half()
    with mock.patch("transformers.UMT5EncoderModel.from_pretrained", side_effect=AssertionError):
        folder = regime.export(tmp_path / "out")
    for part in ("tokenizer", "text_encoder", "vae"):
        own, base = ({file.name: file.read_bytes() for file in (each / part).iterdir()} for each in (folder, wan))
        assert all(own[name] == base[name] for name in base if (part, name) != ("vae", "config.json"))
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert read(folder / "model_index.json") == read(wan / "model_index.json")


def test_users_text_stays_text(wan, tmp_path):
    base = tmp_path / 'a "b" `c` | {{ d }}'
    shutil.copytree(wan, base)
    text = {"prefix": '"""\n```\n{{ x }} \\N é 😀 ', "negative": "色调\n```python\nraise SystemExit\n```"}
    regime = adapted(base, text=text)
    regime.clip_format = ClipFormat(16, 32, 30000 / 1001)
    folder = regime.export(tmp_path / "lora", "lora")
    (folder / base.name).symlink_to(base)
    assert_card_generates(regime, folder)
    lines = (folder / "README.md").read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if line.startswith("```")] == ["```python", "```"]
    assert '| Base model | `` a "b" `c` \\| {{ d }} ``, whose licence applies |' in lines
    assert 'Fraction("30000/1001")' in program(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "limit", "offload"), [("diffusers", 1e9, "model"), ("lora", 1, "sequential")])
def test_on_a_gpu_the_card_takes_bf16_and_offloads(wan, format, limit, offload, tmp_path, monkeypatch):
    monkeypatch.setattr(card_code, "WHOLE_PARAMETERS", limit)
    folder = adapted(wan, sampler=o.FlowSampler(steps=2), history=True).export(tmp_path, format)
    (folder / wan.name).symlink_to(wan)
    exact, card = run_card(folder), folder / "README.md"
    card.write_text(card.read_text().replace("torch.cuda.is_available()", "True"))
    with mock.patch.object(DiffusionPipeline, f"enable_{offload}_cpu_offload", autospec=True) as offloading:
        rounded = run_card(folder)
    (pipeline,) = offloading.call_args.args
    dtypes = [pipeline.transformer.proj_out.weight.dtype, pipeline.text_encoder.dtype, pipeline.vae.dtype]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert (rounded["latents"][0] - exact["latents"][0]).norm() < 0.05 * exact["latents"][0].norm()


def test_the_base_s_scheduler_and_flags_are_kept(wan, tmp_path, caplog):
    base = shutil.copytree(wan, tmp_path / "wan")
    config = "scheduler/scheduler_config.json"
    edit(base / config, solver_order=3, disable_corrector=[0], beta_end=0.03, timestep_spacing="trailing")
    edit(base / "model_index.json", expand_timesteps=True)
    settings = regimes.HistoryRegime.from_pretrained(base, history=False).sampler.solver_settings
    assert settings == {"solver_order": 3, "disable_corrector": [0]}
    regime = adapted(base, sampler=o.FlowSampler(steps=6, shift=7.0, solver_settings=settings))
    assert_card_generates(regime, regime.export(tmp_path / "kept"))
    assert read(tmp_path / "kept" / config) == read(base / config) | {"flow_shift": 7}
    assert read(tmp_path / "kept" / "model_index.json")["expand_timesteps"]
    assert "expand_timesteps=True" in program(regime.export(tmp_path / "lora", "lora"))
    assert "base's scheduler" not in caplog.text

    regime = adapted(base, sampler=o.FlowSampler(steps=6))
    assert_card_generates(regime, regime.export(tmp_path / "own"))
    assert "The base's scheduler has solver_order=3. The export has 2" in caplog.text


@pytest.mark.parametrize(
    ("sampler", "name", "scheduler"),
    [
        (WanSampler(steps=30), "uni_pc_bh2", "simple"),
        (WanSampler(steps=30, solver="euler"), "euler", "normal"),
        (o.StepListSampler(timesteps=(1000, 757, 522)), "lcm", None),
    ],
)
def test_the_settings_for_comfyui(sampler, name, scheduler):
    settings = sampling_record(sampler, SHAPE, history=False)["comfyui"]
    assert (settings["sampler_name"], settings["scheduler"]) == (name, scheduler)
    assert len(settings["sigmas"]) == settings["steps"] + 1


@pytest.mark.parametrize(("shift", "boundary", "step"), [(12, 0.875, 26), (3, 0.875, 13), (5, 0.9, 15), (3, 0.9, 11)])
def test_comfyui_is_told_the_step_at_which_stock_changes_experts(shift, boundary, step):
    sampler = WanSampler(steps=40, shift=shift, guidance=4, guidance_low=3)
    record = sampling_record(sampler, SHAPE, history=False) | {"boundary": boundary}
    card = " ".join(sampling_notes(record, o.TextEncoder(), "comfyui", ["lora_comfyui_low.safetensors"]))
    assert f"`end_at_step` {step} " in card and f"`start_at_step` {step}, `add_noise` off and `cfg` 3." in card
    assert "load it on the expert of its name" in card


@pytest.mark.parametrize("format", ["lora", "comfyui"])
def test_a_lora_export_holds_one_layer_of_the_base_at_a_time(wan, format, tmp_path, monkeypatch):
    """Every tensor that is read of the base counts until its memory is freed."""
    regime, held, peaks = adapted(wan), {}, []

    def counted(read):
        def counting():
            tensor = read().clone()
            held[key := object()] = tensor.numel()
            weakref.finalize(tensor.untyped_storage(), held.pop, key)
            peaks.append(sum(held.values()))
            return tensor

        return counting

    base = open_weights(str(wan), "transformer")
    counting = base._replace(tensors={name: counted(read) for name, read in base.tensors.items()})
    monkeypatch.setattr("lightning_video.backbones.stored.open_weights", lambda *_: counting)
    regime.export(tmp_path, format)
    sizes = [parameter.numel() for parameter in layouts.transformer().parameters()]
    assert max(sizes) <= max(peaks) < 1.2 * max(sizes) < 0.25 * sum(sizes)
    assert len(peaks) >= 2 * len(sizes)


@pytest.mark.parametrize("layer", ["blocks.0.attn1.to_v", "blocks.1.ffn.net.2", "patch_long"])
def test_a_file_that_is_wrong_in_one_layer_fails_the_check(wan, layer, tmp_path, monkeypatch):
    def spoilt(file, tensors, *rest):
        save(file, {**tensors, name: -tensors[name]}, *rest)

    save, name = transformer_export.save_adapter, f"{layer}.lora_B.weight"
    monkeypatch.setattr(transformer_export, "save_adapter", spoilt)
    with pytest.raises(UserError, match="stock diffusers reads this export with an error"):
        adapted(wan, history=True, targets=("all-linear", "patch_long")).export(tmp_path / "lora", "lora")
    assert not list(tmp_path.iterdir())
