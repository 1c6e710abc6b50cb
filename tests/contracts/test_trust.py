"""Nothing that a stored run says is executed without `trust`, whichever way the run is opened."""

import shutil
from contextlib import suppress

import pytest
import yaml

import lightning_video as lv
from lightning_video import config, data, regimes
from lightning_video.core.run_dir import RunDir
from tests.tiny import command, overrides, summary

CALLS = []
ROOT = "name seed steps checkpoint_every keep_last keep_best validate_every tf32 strategy logger logger.mine"
UNRECORDED = "output_dir objective profile dry_run device_memory"
NESTED = """trainer.enable_model_summary trainer.precision trainer.callbacks regime.bare regime.transformer.optim.lr
    regime.codec.weights regime.text.negative regime.window.chunk regime.sampler data.clips data.cache"""


def mark():
    CALLS.append(True)


class Own(regimes.HistoryRegime):
    pass


CODE = {"_target_": f"{__name__}.mark"}


@pytest.fixture(scope="module")
def original(micro, tmp_path_factory):
    ignored = shutil.ignore_patterns("export*", "eval")
    return shutil.copytree(micro, tmp_path_factory.mktemp("trust") / "run", ignore=ignored)


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CALLS.clear()
    return shutil.copytree(original, tmp_path / "run")


def plant(run, key, value):
    node = saved = yaml.safe_load(RunDir(run).config_file.read_text())
    *parents, name = key.split(".")
    for parent in parents:
        node[parent] = node.get(parent) or {}
        node = node[parent]
    node[name] = value
    RunDir(run).config_file.write_text(yaml.dump(saved, Dumper=yaml.CSafeDumper))


def world():
    return data.DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2)


def tuned(weights):
    return regimes.HistoryRegime.from_pretrained(weights)


ENTRIES = {
    "fit(resume)": lambda run: lv.fit(resume=run),
    "fit(resume, trainer)": lambda run: lv.fit(resume=run, devices=1),
    "fit(output_dir)": lambda run: lv.fit(tuned("starter:history"), world(), output_dir=run),
    "load and score": lambda run: lv.score(lv.load(run), world()),
    "from_pretrained": tuned,
    "resume": lambda run: command("run", f"resume={run}"),
    "resume, trainer": lambda run: command("run", f"resume={run}", "trainer.devices=1"),
    "resume, experiment": lambda run: command("run", *overrides("history"), f"resume={run}"),
    "weights": lambda run: command("run", *overrides("history"), f"weights={run}"),
    "sweep": lambda run: command("run", "-m", f"resume={run}", "trainer.devices=1", "dry_run=true"),
    "generate": lambda run: command("generate", f"run={run}", "prompt=a"),
    "export": lambda run: command("export", f"run={run}"),
    "evaluate": lambda run: command("evaluate", f"run={run}"),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_no_section_runs_code_through_any_entry_point(entry, run, monkeypatch):
    def built(*_, **__):
        raise lv.UserError("everything has been built")

    for name in ("training.run.Launch", "training.score.Launch", "training.evaluation.Evaluator._work"):
        monkeypatch.setattr(f"lightning_video.{name}", built)
    if entry in ("generate", "export"):
        monkeypatch.setattr(regimes.Regime, "restore", built)
    clean, keys = RunDir(run).config_file.read_text(), f"{ROOT} {UNRECORDED} {NESTED}".split()
    # A refusal hides what would be built after it, so the cheap entry points take each key on its own.
    groups = [[key] for key in keys] if entry in ("fit(resume)", "from_pretrained") else None
    sections = [ROOT.split()[:-1], UNRECORDED.split(), ["trainer.enable_model_summary"], ["regime.text.negative"]]
    for group in groups or [*sections, ["data.clips"]]:
        RunDir(run).config_file.write_text(clean)
        for key in group:
            plant(run, key, CODE)
        plant(run, "trust", True)
        with suppress(lv.UserError, SystemExit):
            ENTRIES[entry](run)
        assert not CALLS, group


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.enable_model_summary", CODE),
        ("trainer.enable_model_summary", CODE | {"_partial_": True}),
        ("trainer.devices", [CODE]),
        ("trainer.model_registry", "theirs"),
        ("trainer.plugins", ["theirs"]),
        ("data.clips", {"_target_": "lightning_video.data.write_phyworld", "path": "written.hdf5"}),
        ("regime.sampler", {"_target_": "lightning_video.options.FlowSampler", "_partial_": True}),
    ],
)
def test_a_refusal_names_the_key_and_the_fix(key, value, run):
    plant(run, key, value)
    with pytest.raises(lv.UserError, match=rf"^{key}.*trust=true"):
        lv.fit(resume=run)
    assert [path.name for path in run.parent.iterdir()] == ["run"]


def test_trust_allows_it(run):
    plant(run, "trainer.enable_model_summary", CODE)
    command("run", f"resume={run}", "trainer.devices=1", "trust=true")
    assert CALLS == [True]


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "${oc.decode:'{_target_: x}'}", "???"])
def test_text_that_a_run_passes_on_stays_text(text, run, monkeypatch):
    found = []
    monkeypatch.setattr("lightning_video.cli.experiment.train", lambda regime, *_: found.append(regime))
    plant(run, "regime.text.negative", text)
    command("run", *overrides("history"), f"weights={run}")
    assert config.describe(found[0])["text"]["negative"] == text


def test_code_that_the_command_itself_names_needs_no_trust(micro, tmp_path, refusal):
    line = overrides("history", f"weights={micro}", f"regime._target_={__name__}.Own", "+trainer.limit_val_batches=0")
    command("run", *line, "steps=0", f"output_dir={tmp_path}")
    assert "trust=true" in refusal("run", f"resume={tmp_path}", "steps=1")
    command("run", *line, "steps=1", f"resume={tmp_path}")
    assert summary(tmp_path)["step"] == 1
