"""A run's own prompts and LoRA files, as it trains."""

import html
import json
import re
import shutil
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.text import FrozenText
from lightning_video.core.errors import UserError
from lightning_video.datasets.prompt_lines import parse_line, read_requests
from lightning_video.datasets.sources import FolderSource
from lightning_video.engine.stepping import Stepper
from lightning_video.media.video_in import read_video
from tests import variants
from tests.datasets.fine_tuning import still, tuned
from tests.tiny import UNSCORED, assert_same_weights, command, overrides, train

ODD = "</h3><script>a /tmp/x {{ 1 }} 海"
OWN = ["weights=starter:wan", "lora={rank:2,alpha:3,dropout:0.1}", "regime.transformer.ema={decay:0.5}", UNSCORED]
OWN += ["regime.transformer.optim.lr=2e-2", "regime.transformer.optim.warmup=0", "text.prefix=neon, ", "steps=3"]


def shown(run):
    """Each prompt's files, in the order of the prompts."""
    index = json.loads((run / "samples" / "prompts" / "index.json").read_bytes())["prompts"]
    return [{path.stem: path for path in sorted((run / "samples" / "prompts" / e["folder"]).iterdir())} for e in index]


def pixels(path):
    return read_video(path).frames.float()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, reports, iterate = tmp_path_factory.mktemp("samples"), [], Stepper.iterate
    (folder / "p.txt").write_text(f"a red ball moves up --f 1 --d 4 --n blue\n{ODD} --w 32 --h 16\n", encoding="utf-8")

    def watched(stepper, regime, batch):
        assert "model" not in vars(regime.text)
        reports.append(
            re.findall("<figcaption>((?:Base|Step).*?)<", (folder / "run" / "report.html").read_text("utf-8"))
        )
        iterate(stepper, regime, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "iterate", watched)
        own = [f"samples.prompts={folder}/p.txt", "samples.every=2", "samples.steps=2", "export_every=2"]
        train("wan_starter", folder / "run", *OWN, *own, "checkpoint_every=2")
    assert reports == [["Base model"] * 2] * 2 + [["Base model", "Step 2"] * 2]
    return folder / "run"


def test_samples_are_what_generate_gives_and_leave_training_alone(run, tmp_path):
    picture, clip = shown(run)
    assert list(picture) == list(clip) == ["base", "step_00000002", "step_00000003"]
    assert pixels(clip["base"]).shape == (9, 16, 32, 3)
    settings = {"frames": 1, "seed": 4, "negative": "blue", "steps": 2}
    sources = {"base": "starter:wan", "step_00000002": run / "checkpoints" / "step_00000002.ckpt", "step_00000003": run}
    for name, source in sources.items():
        expected = lv.load(source).generate("a red ball moves up", prefix="neon, ", **settings).frames
        assert (pixels(picture[name]) - expected).abs().max() <= 1
    live = lv.load(run, ema=False).generate("a red ball moves up", **settings).frames
    assert (pixels(picture["step_00000003"]) - live).abs().max() > 2
    assert_same_weights(run, train("wan_starter", tmp_path, *OWN))


def test_the_report_shows_each_prompt_as_text(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    assert [html.unescape(text) for text in re.findall('<h3 dir="auto">(.*?)</h3>', page)] == [
        "a red ball moves up",
        ODD,
    ]
    assert "<script" not in page
    assert re.findall(r"<figcaption>([^<]*)</figcaption><(img|video)", page) == [
        (label, kind) for kind in ("img", "video") for label in ("Base model", "Step 2", "Step 3")
    ]


def test_the_lora_file_is_the_export_in_bf16(run, tmp_path):
    assert sorted(path.name for path in (run / "loras").iterdir()) == [
        f"wan_starter_step{n}.safetensors" for n in (2, 3)
    ]
    (export,) = lv.load(run).export(tmp_path, "comfyui").glob("*.safetensors")
    found, expected = load_file(file := run / "loras" / "wan_starter_step3.safetensors"), load_file(export)
    torch.testing.assert_close(found, {key: value.bfloat16() for key, value in expected.items()}, atol=0, rtol=0)
    facts = {"format": "pt", "base": "starter:wan", "step": "3", "rank": "2", "trigger": "neon"}
    assert safe_open(file, "pt").metadata() == facts


def test_a_resume_makes_up_for_what_is_missing(run, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run")
    lost = [copy / "checkpoints" / "step_00000003.ckpt", copy / "loras" / "wan_starter_step3.safetensors"]
    for path in (*lost, copy / "summary.json", *shown(copy)[0].values()):
        path.unlink()
    monkeypatch.setattr(FrozenText, "encode", None)  # the cache has the prompts
    command("run", f"resume={copy}", "samples.every=1")
    assert_same_weights(copy, run)
    for name, path in shown(run)[0].items():
        assert torch.equal(pixels(shown(copy)[0][name]), pixels(path))
    torch.testing.assert_close(load_file(lost[1]), load_file(run / "loras" / lost[1].name), atol=0, rtol=0)


@pytest.mark.slow
def test_a_stopped_run_writes_the_lora_file_of_its_last_step(run, tmp_path, monkeypatch):
    iterate = Stepper.iterate

    def interrupted(stepper, regime, batch):
        if regime.global_step == 1:
            signal.raise_signal(signal.SIGINT)
        iterate(stepper, regime, batch)

    monkeypatch.setattr(Stepper, "iterate", interrupted)
    with pytest.raises(SystemExit):
        train("wan_starter", tmp_path, *OWN, "export_every=100")
    (file,) = tmp_path.glob("loras/*")
    torch.testing.assert_close(
        load_file(file), load_file(run / "loras" / "wan_starter_step2.safetensors"), atol=0, rtol=0
    )


def test_previews_go_through_samples_loras(run, tmp_path):
    file = f"{run}/loras/wan_starter_step3.safetensors:2"
    own = ["samples.prompts=[{prompt:a ball,frames:1}]", "samples.steps=2", f"samples.loras=[{file}]", "steps=0"]
    (files,) = shown(train("wan_starter", tmp_path, "weights=starter:wan", UNSCORED, *own))
    through, plain = (lv.load("starter:wan").generate("a ball", frames=1, steps=2, loras=each) for each in (file, None))
    assert torch.equal(pixels(files["base"]), through.frames.float()) and not torch.equal(through.frames, plain.frames)


@pytest.mark.parametrize(
    "name", [name if name == "wan22_i2v" else pytest.param(name, marks=pytest.mark.slow) for name in variants.LAYOUTS]
)
def test_wan_samples_captions_and_writes_loras_with_nothing_held_out(name, tmp_path):
    line = [
        each for each in variants.tuning(name, tmp_path, "data.validation=0", f"+{UNSCORED}") if each != "samples=null"
    ]
    line += [f"regime.transformer.{each}" for each in ("optim.lr=1e-2", "optim.warmup=0", "frozen_dtype=float32")]
    command("run", *line, "samples.steps=2")
    run = tmp_path / "tuned"
    assert [list(files) for files in shown(run)] == [["base", "step_00000002"]] * 3
    stem = "ltx2" if name == "ltx2" else "wan"
    experts = ["_high", "_low"] if name in ("wan22_t2v", "wan22_i2v") else [""]
    assert sorted(path.name for path in (run / "loras").iterdir()) == [f"{stem}_step2{e}.safetensors" for e in experts]

    settings, base = variants.pictures(name, tmp_path) | {"size": [32, 64], "steps": 2}, lv.load(tmp_path / "base")
    base.text, base.clip_format = (regime := lv.load(run)).text, regime.clip_format
    settings |= {"frames": variants.frames(name)}
    through = base.generate("cat", **settings, loras=sorted((run / "loras").iterdir())).frames.float()
    errors = [(regime.generate("cat", **settings, lora_strength=each).frames - through).abs().mean() for each in (1, 0)]
    assert errors[0] < 0.05 * errors[1]


@pytest.fixture(scope="module")
def run_on_stills(tmp_path_factory):
    photos = still(tmp_path_factory.mktemp("stills") / "photos" / "ball.png").parent
    own = [f"data.sources={{look:{{path:{photos},prefix:ohwx}}}}", "samples.prompts=[a,b --f 5]", "steps=1"]
    return tuned(photos.parent / "run", *own, "+trainer.num_sanity_val_steps=0")


def test_a_set_of_stills_is_sampled_as_stills(run_on_stills):
    assert [len(pixels(files["step_00000001"])) for files in shown(run_on_stills)] == [1, 5]
    assert len(pixels(run_on_stills / "samples" / "step_00000001.mp4")) == 1


def test_a_source_s_prefix_is_the_trigger(run_on_stills):
    assert safe_open(run_on_stills / "loras" / "wan_step1.safetensors", "pt").metadata()["trigger"] == "ohwx"
    assert "The trigger `ohwx`" in " ".join(lv.load(run_on_stills).result.notes("comfyui"))


@pytest.mark.parametrize(
    ("given", "used"), [("ohwx", "ohwx "), ("ohwx,", "ohwx, "), ("a ", "a "), ("海", "海"), ("", "")]
)
def test_a_trigger_stays_a_word_of_its_own(given, used, tmp_path):
    (sample,) = FolderSource(path=still(tmp_path / "cat.png").parent, prefix=given).listed().samples
    assert (
        sample.caption == o.SamplePrompt(**parse_line(f"cat --prefix {given}", tmp_path)).prefix + "cat" == used + "cat"
    )


@pytest.mark.slow
def test_the_dry_run_counts_samples(caplog):
    def peak(*samples):
        command("run", *overrides("wan_starter", "weights=starter:wan", "dry_run=true", *samples))
        return float(re.findall(r"sampling +([\d.]+) MB", caplog.text)[-1])

    small = peak("samples.size=32", "samples.prompts=[a,b]")
    assert peak("samples.size=32", "samples.prompts=[a,b --w 128 --h 128]") > 2 * small


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["history", "pyramid", "dmd", "ode"])
def test_models_with_history_sample_and_write_loras(experiment, tmp_path):
    own = ["lora={rank:2}", "export_every=2", "samples.prompts=[a red ball moves up]", "samples.steps=2", UNSCORED]
    (files,) = shown(train(experiment, tmp_path, *own, "keep_best=null"))
    (file,) = (regime := lv.load(tmp_path)).run_dir.glob("loras/*")
    for name, settings in {"base": {"lora_strength": 0}, "step_00000002": {"checkpoints": [file]}}.items():
        expected = regime.generate("a red ball moves up", frames=18, steps=2, **settings).frames
        assert (pixels(files[name]) - expected).abs().mean() < 3


def test_a_file_of_prompts_as_people_save_it(tmp_path):
    (tmp_path / "cat.png").touch()
    expected = [
        {"prompt": "a cat -- well-fed, #1", "size": [480, 832], "seed": 7, "negative": "blur, dark", "frames": 33},
        {"prompt": "海辺", "input": str(tmp_path / "cat.png"), "guidance": 1, "steps": 4, "shift": 5},
    ]
    lines = "# mine\r\n\r\na cat -- well-fed, #1 --w 832 --h 480 --n blur, dark  --d 7 --f 33 \r\n  # b\r\n"
    table = "Prompt;Width;Height;Seed;Negative prompt;Frames;image_path;cfg;steps;shift\n"
    toml = (
        '[prompt]\n[[prompt.subset]]\nprompt="a cat -- well-fed, #1"\nwidth=832\nheight=480\nseed=7\nframe_count=33\n'
    )
    toml += 'negative_prompt="blur, dark"\n[[prompt.subset]]\nprompt="海辺"\nimage_path="cat.png"\ncfg_scale=1\n'
    for name, encoding, text in (
        ("a.txt", "utf-8-sig", lines + '海辺 --i ".\\cat.png" --l 1 --s=4 --fs 5'),
        ("b.txt", "utf-16", lines + "海辺\t--I cat.png --cfg 1 --steps 4 --fs 5\r\n\r\n"),
        ("c.csv", "utf-8-sig", table + "a cat -- well-fed, #1;832;480;7;blur, dark;33;;;;\n海辺;;;;;;cat.png;1;4;5\n"),
        ("d.toml", "utf-8", toml + "sample_steps=4\ndiscrete_flow_shift=5\n"),
        ("e.yaml", "utf-8", json.dumps(expected)),
    ):
        (tmp_path / name).write_text(text, encoding=encoding, newline="")
        found = [o.SamplePrompt(**each) for each in read_requests(tmp_path / name).values()]
        assert found == [o.SamplePrompt(**each) for each in expected], name
    for text, words in (("a\n\nb --cn x.mp4", "line 3 .* --cn"), ("a --w 64", "only one side"), ("# a", "no prompt")):
        (tmp_path / "a.txt").write_text(text)
        with pytest.raises(UserError, match=words):
            read_requests(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("experiment", "setting", "words"),
    [
        ("wan_starter", "samples.prompts=a cat", "or a list"),
        ("wan_starter", "samples.prompts=[a,b --w 60 --h 64]", "prompt 2: size"),
        ("wan_starter", "samples.prompts=[{prompt:a,negativ:b}]", "samples.prompts.0.negativ is not a setting"),
        ("wan_starter", "samples.loras=no.safetensors", "does not exist"),
        ("wan_starter", "text.prefix=ohwx", "end it with a space"),
        ("wan_starter", "export_every=5", "whole model"),
        ("autoencoder", "samples.every=5", "does not sample"),
    ],
)
def test_bad_settings_stop_the_run_before_it_begins(experiment, setting, words, refusal, tmp_path):
    assert words in refusal("run", *overrides(experiment, setting), f"output_dir={tmp_path}/run")
    assert not (tmp_path / "run").exists()
