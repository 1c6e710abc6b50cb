"""A model in a published layout, on disk or on the Hub, is read as its own pipeline would read it."""

import json
import re
import shutil

import hydra
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, HeliosScheduler, WanTransformer3DModel
from transformers import UMT5EncoderModel

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES, without_history
from lightning_video.backbones.image_encoder import FrozenImageEncoder
from lightning_video.backbones.published import NEGATIVE_PROMPT
from lightning_video.backbones.stored import open_start, open_weights, read_config
from lightning_video.cli.command import CONF, plain
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.training.memory.downloads import download_of
from tests import layouts
from tests.hub import serving
from tests.tiny import EXPERIMENTS, FOOTAGE, PROFILES, command, summary

CLIPS = f"data.path={FOOTAGE / 'captions'}"
SMALL = ["data.size=[32,48]", "regime.window.chunk=2", "data.validation=0", "trainer.accelerator=cpu", "samples=null"]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return layouts.wan21_t2v(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def copy(wan, tmp_path):
    return shutil.copytree(wan, tmp_path / "copy")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def composed(*overrides):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return plain(hydra.compose("config", [*overrides]))


def tuned(weights, run, *extra):
    command("run", "+experiment=wan", f"weights={weights}", CLIPS, *SMALL, "steps=1", *extra, f"output_dir={run}")
    return run


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if PROFILES[name].tiny is None])
def test_each_published_size_is_in_bf16(experiment):
    assert composed(f"+experiment={experiment}", *PROFILES[experiment].dry_run)["trainer"]["precision"] == "bf16-mixed"


@pytest.mark.parametrize("experiment", ["wan", "wan_dmd"])
def test_wan_s_lora_is_on_the_ten_linear_layers_of_each_block(experiment):
    lora = o.Lora(**composed(f"+experiment={experiment}", CLIPS)["lora"])
    adapted = {layouts.original_name(name) for name in lora.layers(layouts.transformer())}
    assert adapted == {name for name, _, _ in layouts.factors()}


def test_samples_steer_from_wan_s_negative_prompt_and_dropped_captions_are_empty(wan, tmp_path, monkeypatch):
    texts, run = {True: [], False: []}, Denoiser._run

    def watched(self, noisy, sigma, given, *rest):
        texts[torch.is_grad_enabled()].append(given.text.rows)
        return run(self, noisy, sigma, given, *rest)

    monkeypatch.setattr(Denoiser, "_run", watched)
    settings = "regime.caption_dropout=1", "data.validation=0.3", "regime.sampler.steps=1"
    regime = lv.load(tuned(wan, tmp_path, *settings)).cpu()
    torch.testing.assert_close(texts[True][0], regime.result.embedded("").rows)
    torch.testing.assert_close(texts[False][-1][:1], regime.result.embedded(NEGATIVE_PROMPT).rows)
    in_python = regimes.HistoryRegime.from_pretrained(wan, history=False).text
    assert (in_python.negative, in_python.dropped) == (NEGATIVE_PROMPT, "")


@pytest.mark.parametrize(
    ("scheduler", "shift", "solver"),
    [
        (layouts.shared(7.0)["scheduler"], 7.0, "unipc"),
        (FlowMatchEulerDiscreteScheduler(shift=2.0), 2.0, "euler"),
    ],
)
def test_the_base_s_scheduler_sets_the_shift_and_solver(copy, scheduler, shift, solver, tmp_path):
    scheduler.save_pretrained(copy / "scheduler")
    regime = lv.load(run := tuned(copy, tmp_path / "run", "steps=0"))
    assert (regime.sampler.shift, regime.sampler.solver, regime.schedule.shift) == (shift, solver, shift)
    teacher = composed("+experiment=wan_dmd", f"weights={run}", CLIPS)["regime"]["teacher_sampler"]
    assert (teacher["shift"], teacher["solver"]) == (shift, solver)
    in_python = regimes.HistoryRegime.from_pretrained(copy, history=False)
    assert (in_python.sampler.shift, in_python.sampler.solver, in_python.schedule.shift) == (shift, solver, shift)


def test_a_helios_scheduler_gives_its_dynamic_shift(copy):
    scheduler = HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    scheduler.register_to_config(max_shift=1.3)
    scheduler.save_pretrained(copy / "scheduler")
    wanted = {"kind": "exponential", "max_shift": 1.3}
    assert composed("+experiment=history", f"weights={copy}")["regime"]["sampler"]["shift"] == wanted
    assert regimes.HistoryRegime.from_pretrained(copy).sampler.shift == o.DynamicShift(**wanted)


@pytest.mark.parametrize("part", ["", "transformer"])
def test_the_5b_is_refused_with_history(part, tmp_path, refusal):
    folder = layouts.wan22_ti2v(tmp_path / "5b")
    assert "TI2V-5B" in refusal("run", "+experiment=history", f"weights={folder / part}", "dry_run=true")


def test_a_lone_expert_is_refused_however_it_is_named(tmp_path, refusal):
    folder = layouts.wan22_t2v(tmp_path / "experts")
    for weights in (folder / "transformer", folder / "transformer_2"):
        assert "two experts" in refusal("run", "+experiment=wan", f"weights={weights}", CLIPS, "dry_run=true")
    shutil.rmtree(folder / "transformer_2")
    edit(folder / "model_index.json", transformer_2=[None, None])
    with pytest.raises(UserError, match="two experts"):
        lv.fit(regimes.HistoryRegime.from_pretrained(folder), data.DemoWorld(), steps=1, output_dir=tmp_path / "run")


@pytest.mark.parametrize(
    ("weights", "pipeline"),
    [
        ("{copy}/transformer_init", "{copy}"),
        ("some/model/transformer_init", "some/model"),
        ("Some/MODEL/Transformer_Init@main", "Some/MODEL@main"),
    ],
)
def test_a_subfolder_inherits_from_its_pipeline(weights, pipeline, copy, hub):
    layouts.transformer(num_layers=1).save_pretrained(copy / "transformer_init")
    hub.push("some/model", copy)
    values = composed("+experiment=history", f"weights='{weights.format(copy=copy)}'")
    assert values["regime"]["window"] == {"chunk": 9, "long": 16, "mid": 2, "short": 1}
    assert values["codec"]["weights"] == values["text"]["weights"] == pipeline.format(copy=copy)
    assert read_config(values["weights"], "transformer")["num_layers"] == 1


def test_a_published_subfolder_inherits_in_any_case_without_the_hub():
    values = composed("+experiment=history", "weights=bestwishysh/helios-base/transformer_init")
    assert (values["regime"]["window"]["chunk"], values["codec"]["weights"]) == (9, "bestwishysh/helios-base")


@pytest.mark.parametrize("stale", ["1GB", "100KB"])
def test_the_shard_index_decides_as_in_diffusers(stale, copy, hub, tmp_path):
    folder = copy / "transformer"
    layouts.transformer(seed=9).save_pretrained(tmp_path / "old", max_shard_size=stale)
    left = [shutil.copy(file, folder) for file in (tmp_path / "old").glob("*.safetensors")]
    hub.push("some/model", copy)
    for source in (str(copy), "some/model"):
        found = {name: read() for name, read in without_history(open_weights(source, "transformer").tensors).items()}
        torch.testing.assert_close(found, dict(WanTransformer3DModel.from_pretrained(folder).state_dict()))
    assert not [path for path in hub.served for file in left if path.endswith(file.rpartition("/")[2])]


def test_a_text_encoder_s_single_file_comes_before_its_index_as_in_transformers(copy, tmp_path):
    newer = UMT5EncoderModel(UMT5EncoderModel.from_pretrained(copy / "text_encoder").config)
    newer.save_pretrained(tmp_path / "newer")
    shutil.copy(tmp_path / "newer" / "model.safetensors", copy / "text_encoder")
    stock = UMT5EncoderModel.from_pretrained(copy / "text_encoder").shared.weight
    assert torch.equal(open_weights(str(copy), "text_encoder").tensors["shared.weight"](), stock)


def test_a_missing_shard_and_rival_files_are_named(copy):
    first, second, *_ = sorted((copy / "transformer").glob("*.safetensors"))
    second.unlink()
    with pytest.raises(UserError, match=f"{second.name} is missing"):
        open_weights(str(copy), "transformer")
    next((copy / "transformer").glob("*.index.json")).unlink()
    shutil.copy(first, second)
    with pytest.raises(UserError, match=f"{first.name} and {second.name} both hold"):
        open_weights(str(copy), "transformer")


def test_a_run_keeps_to_its_commit_when_main_moves(copy, hub, tmp_path):
    first = hub.push("some/model", copy)
    run = tuned("some/model", tmp_path / "run", "regime.sampler.steps=1")
    assert RunDir(run).config_file.read_text().count(f"some/model@{first}") == 3
    before = lv.load(run).cpu().generate("a cat").frames
    layouts.transformer(seed=9).save_pretrained(copy / "transformer", max_shard_size="200KB")
    second = hub.push("some/model", copy)
    shutil.rmtree(tmp_path / "hub")
    assert torch.equal(lv.load(run).cpu().generate("a cat").frames, before)
    line = ["+experiment=wan", "weights=some/model", CLIPS, *SMALL, "regime.sampler.steps=1"]
    command("run", *line, f"resume={run}", "steps=2")
    assert summary(run)["step"] == 2
    assert second not in RunDir(run).config_file.read_text()
    assert second in RunDir(tuned("some/model", tmp_path / "new", "steps=0")).config_file.read_text()


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ("some/gated", "is gated; accept its terms"),
        ("some/absent", "the Hub has no model some/absent"),
        ("some/model@typo", "has no revision 'typo'"),
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers@typo", "has no revision 'typo'"),
    ],
)
def test_a_hub_error_keeps_its_cause(weights, words, wan, hub, refusal):
    for name in ("some/model", "some/gated", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"):
        hub.push(name, wan)
    hub.gated.add("some/gated")
    assert words in refusal("run", "+experiment=wan", f"weights={weights}", CLIPS, "dry_run=true")


def test_a_dry_run_states_the_download_and_fetches_no_weights(wan, hub, tmp_path, caplog):
    hub.push("some/model", wan)
    size = sum(file.stat().st_size for file in [*wan.rglob("*.safetensors"), *wan.glob("tokenizer/*")])
    tuned("some/model", tmp_path / "run", "dry_run=true", "regime.sampler.steps=1")
    assert f"Download: {size / 1e6:.1f} MB." in caplog.text
    assert not [path for path in hub.served if path.endswith(".safetensors")]


def test_the_download_includes_clip(hub, tmp_path):
    hub.push("some/model", base := layouts.wan21_i2v(tmp_path / "base"))
    size = sum(file.stat().st_size for file in [*base.rglob("*.safetensors"), *base.glob("tokenizer/*")])
    assert download_of(regimes.HistoryRegime.from_pretrained("some/model")).size == pytest.approx(size, abs=2000)
    assert not [path for path in hub.served if path.endswith(".safetensors")]


def test_the_published_clip_is_counted_at_its_size():
    assert FrozenImageEncoder("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers").parameter_count() == pytest.approx(631e6, abs=1e6)


def test_the_dry_run_of_wan_fits_a_24_gb_card_in_every_phase(caplog):
    command("run", "+experiment=wan", CLIPS, "dry_run=true", "device_memory=24", "regime.sampler.steps=1")
    report = caplog.text
    peaks = {name: float(size) for name, size in re.findall(r"  (\w+) +([\d.]+) GB", report.partition("each phase")[2])}
    assert list(peaks) == ["encoding", "training", "sampling", "validation", "generate"]
    assert max(peaks.values()) < 22
    assert peaks["encoding"] == pytest.approx(22.7 / 2 + 0.5, abs=0.3)  # the text encoder in bf16, beside the VAE
    assert "Download: about 28.9 GB" in report


@pytest.mark.parametrize("base", ["folder", "plain run"])
def test_new_history_layers_train_whatever_the_lora_lists(base, wan, tmp_path):
    weights = wan if base == "folder" else tuned(wan, tmp_path / "plain", "steps=0")
    regime = regimes.HistoryRegime.from_pretrained(
        wan, lora=o.Lora(rank=2, targets=("to_q",)), window=o.HistoryWindow(chunk=2, long=4), dropout=None
    )
    role = regime.arguments["transformer"]
    regime = type(regime)(
        **regime.arguments | {"transformer": o.Role(weights=weights, lora=role.lora, optim=role.optim)}
    )
    clips = data.DemoWorld(clips=2, chunks=4, validation_clips=1, batch_size=4)
    run = lv.fit(regime, clips, steps=1, output_dir=tmp_path / "run", accelerator="cpu", limit_val_batches=0)
    lv.fit(resume=run, steps=2)
    before, after = (open_start(str(each), "transformer", None, o.Helios().config()).tensors for each in (weights, run))
    assert not [name for name in HISTORY_PATCHES if before[f"{name}.weight"]().equal(after[f"{name}.weight"]())]


def test_a_student_keeps_the_frame_rate_of_its_weights(wan, tmp_path):
    run, prompts = tuned(wan, tmp_path / "run", "steps=0", "data.fps=12"), FOOTAGE / "captions" / "crlf.txt"
    student, line = tmp_path / "student", ["+experiment=wan_dmd", f"data.path={prompts}"]
    command("run", *line, f"weights={run}", SMALL[0], "data.validation_prompts=0", "steps=0", f"output_dir={student}")
    assert lv.load(student).clip_format.fps == 12
    for weights in (student, lv.load(run).export()):
        assert composed(*line, f"weights={weights}")["data"]["fps"] == 12
    regime = regimes.DMDRegime.from_pretrained(student)
    regime.check(data.Prompts(prompts, size=(32, 48)))
    assert regime.clip_format.fps == 12


def test_a_run_s_own_negative_prompt_and_length_pass_to_the_next(wan, tmp_path):
    run = tuned(wan, tmp_path, "steps=0", "text.negative='blurry, dark'")
    for experiment, weights in (("wan_dmd", run), ("wan", lv.load(run).export())):
        values = composed(f"+experiment={experiment}", f"weights={weights}", CLIPS)
        assert (values["text"]["negative"], values["regime"]["window"]["chunk"]) == ("blurry, dark", 2)


def test_a_run_on_a_refused_model_is_no_way_round_the_refusal(copy, tmp_path, refusal):
    run = tuned(copy, tmp_path / "run", "steps=0")
    edit(copy / "model_index.json", expand_timesteps=True)
    assert "TI2V-5B" in refusal("run", "+experiment=wan", f"weights={run}", CLIPS, "dry_run=true")


@pytest.mark.parametrize("history", [False, True])
def test_a_loaded_bf16_run_generates_exactly_as_it_was_validated(history, wan, tmp_path):
    """Merged and then rounded to bf16, an adapter this weak would be lost."""
    window, sampler = o.HistoryWindow(chunk=2, long=4), o.FlowSampler(steps=2)
    settings = {"frozen_dtype": "bfloat16", "ema": o.Ema(), "window": window, "sampler": sampler, "history": history}
    regime = regimes.HistoryRegime.from_pretrained(wan, lora=o.Lora(rank=2), optim=o.Optim(lr=1e-4), **settings)
    clips, trainer = (
        data.DemoWorld(clips=2, chunks=2, validation_clips=1),
        {"limit_val_batches": 0, "accelerator": "cpu"},
    )
    run = lv.fit(regime, clips, steps=2, output_dir=tmp_path, precision="bf16-mixed", **trainer)
    trained, loaded = (each.generate("a cat", frames=5).frames for each in (regime, lv.load(run, device="cpu")))
    assert torch.equal(trained, loaded)
