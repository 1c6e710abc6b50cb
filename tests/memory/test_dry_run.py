"""What a dry run predicts, against torch's own count of a real run's allocations."""

import gc
import itertools
import re
from types import SimpleNamespace

import pytest
import torch

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.engine.callbacks.speed import Speed
from lightning_video.training.memory import dry_run
from tests.tiny import EXPERIMENTS, PROFILES, command, overrides, train

BRIEF = ["regime.sampler.steps=1", "data.validation_batch_size=1"]
PEAK_IN_VALIDATION = ["steps=1", "data.batch_size=1", "data.validation_clips=8", "data.validation_batch_size=8"]
NEED_THE_HUB = {"removal_image_226m", "perceiver_base"}  # for a whole VAE config, and for a tokenizer
AT_ITS_DEAREST = {"dmd": ["regime.ratio=1"], "perceiver": ["++data.mix=turn", "steps=10"]}
AT_ITS_DEAREST |= {"rcm": ["steps=4"]}  # by when both roles have optimizer states
ONE_BLOCK = ["weights=null", "model.num_layers=1", *BRIEF]


@pytest.fixture
def predicted(monkeypatch):
    """The first prediction of a dry run with these arguments."""

    def run(*arguments):
        found, predict = [], dry_run.predict
        with monkeypatch.context() as patch:
            patch.setattr(dry_run, "predict", lambda plan: found.append(predict(plan)) or found[-1])
            command("run", *arguments, "dry_run=true")
        return found[0]

    return run


@pytest.fixture
def planned(monkeypatch):
    """What a dry run with these arguments would predict."""
    plans = []
    monkeypatch.setattr(
        "lightning_video.training.run.report_memory", lambda *given: plans.append(dry_run.plan_of(*given))
    )
    return lambda *arguments: (command("run", *arguments, "dry_run=true"), plans.pop())[1]


def allocated(monkeypatch, experiment, folder, *extra):
    """The peak of what a real run allocates, from before it builds its networks."""
    gc.collect()  # or an earlier run's tensors are freed during this one, and subtracted from it
    profiler = torch.profiler.profile(profile_memory=True)
    monkeypatch.setattr(Speed, "setup", lambda *args, **kwargs: profiler.start())
    monkeypatch.setattr(Speed, "on_train_end", lambda *args: profiler.stop())
    train(experiment, folder, *extra)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("experiment", "extra"),
    [
        ("history", [*BRIEF, "data.batch_size=12", "lora={rank:4}"]),
        ("history", [*ONE_BLOCK[:2], "model.ffn_dim=8192", "regime.sampler.steps=2", *PEAK_IN_VALIDATION]),
        *(
            slow(name, ["data.batch_size=8", "data.validation_batch_size=1", *AT_ITS_DEAREST.get(name, ())])
            for name, profile in PROFILES.items()
            if profile.roles and name != "ldr"  # whose horizon has not grown by then
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_prediction_is_what_a_run_allocates(experiment, extra, predicted, monkeypatch, tmp_path):
    peak = predicted(*overrides(experiment, *extra)).peak
    error = peak / allocated(monkeypatch, experiment, tmp_path, *extra) - 1
    assert abs(error) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("experiment", sorted(set(EXPERIMENTS) - NEED_THE_HUB))
def test_every_experiment_has_a_prediction(experiment, predicted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prediction = predicted(f"+experiment={experiment}", *PROFILES[experiment].dry_run)
    assert prediction.peak > 4 * prediction.trainable > 0
    assert not list(tmp_path.iterdir())
    if limit := {"history_14b_24gb": 24e9, "dmd_14b_80gb": 80e9}.get(experiment):
        assert prediction.parameters > 14e9
        assert prediction.peak < dry_run.USABLE * limit
    if experiment.endswith("_1_3b"):
        assert prediction.parameters > 1.4e9 and prediction.peak < dry_run.USABLE * 80e9


def test_it_reads_no_weights_writes_nothing_and_leaves_no_trace(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_video.backbones.stored._from_run", None)
    monkeypatch.setattr("lightning_video.backbones.stored._from_folder", None)
    student = o.Role(weights="starter:pyramid", optim=o.Optim(), lora=o.Lora(rank=2))
    regime = regimes.OdeRegime(
        student=student,
        ode_teacher=o.Role(weights="starter:pyramid"),
        codec=o.Codec(),
        text=o.TextEncoder(),
        window=o.HistoryWindow(chunk=3, long=4, mid=2, short=1),
        ode=o.OdeRegression(chunks=1, pairs=o.Pairs(chunks=1, steps=2)),
    )
    lv.fit(regime, data.DemoWorld(cache="cache"), steps=5, dry_run=True)
    assert not list(tmp_path.iterdir())
    assert not hasattr(regime, "networks")

    network = student.architecture("transformer").build()
    adapter = sum(2 * (m.in_features + m.out_features) for m in network.modules() if isinstance(m, torch.nn.Linear))
    total = sum(p.numel() for p in network.parameters()) + adapter  # the teacher shares the student's base
    assert f"Parameters: {total:,}, of which {adapter:,} train ({adapter / total:.1%})." in caplog.text
    assert "Add device_memory=" in caplog.text or torch.cuda.is_available()


def test_strategies_split_what_they_say(predicted):
    def parts(*extra):
        """At a batch so small that the update is the peak."""
        size = ["model.ffn_dim=40000", "data.batch_size=1", "regime.window.chunk=1", "regime.window.long=4"]
        return predicted(*overrides("history", *ONE_BLOCK, *size, *extra))

    one, ddp = parts(), parts("trainer.devices=4")
    weights = 4 * one.trainable
    assert (one.parts["trained"], one.parts["optimizer"]) == (weights, pytest.approx(2 * weights, rel=0.01))
    assert ddp.peak == pytest.approx(one.peak + weights)
    for extra, ranks in (([], 8), (["strategy.hybrid=true"], 4)):
        fsdp = parts("strategy=fsdp", "trainer.devices=4", "trainer.num_nodes=2", *extra)
        assert (fsdp.parts["trained"], fsdp.parts["optimizer"]) == (weights / ranks, one.parts["optimizer"] / ranks)


def test_splitting_samples_is_offered_where_one_sample_is_too_large(planned):
    size = ["data.batch_size=16", "model.ffn_dim=512", "regime.bare=0", "+trainer.limit_val_batches=0"]
    line = overrides("history", *ONE_BLOCK, *size, "regime.transformer.recompute=true", "trainer.devices=6")
    whole = dry_run.predict(plan := planned(*line)).phases["training"]["activations"]
    typed, halved = dry_run._split(plan)
    assert typed == ["strategy.sequence=2", "regime.accumulate=2"]
    assert dry_run._split(halved)[0] == ["strategy.sequence=6", "regime.accumulate=6"]
    assert 0.5 < dry_run.predict(planned(*line, typed[0])).phases["training"]["activations"] / whole < 0.65


def test_the_named_settings_make_it_fit(predicted, caplog):
    line = overrides("history", *BRIEF, "data.batch_size=32", "device_memory=0.024")
    before = predicted(*line).peak
    named = re.search(r"To make it fit, add: (.*)", caplog.text)[1].split()
    assert named[:3] == ["++regime.transformer.recompute=true", "data.batch_size=1", "regime.accumulate=32"]
    last = re.findall(r" (\d+ MB)  \+*[a-z]", caplog.text)[-1]
    caplog.clear()
    assert predicted(*line, *named).peak < 0.9 * 24e6 < before
    assert "It fits in 22 MB" in caplog.text
    assert f"Predicted peak memory: {last}" in caplog.text


def test_recomputation_is_named_once_validation_is_no_longer_the_peak(planned, monkeypatch):
    def predict(plan):
        training = 5 if plan.regime.roles["transformer"].recompute else 20
        return SimpleNamespace(peak=max(training, plan.data.validation_batch_size))

    monkeypatch.setattr(dry_run, "predict", predict)
    plan = planned(*overrides("history", "data.batch_size=1", "data.validation_batch_size=96"))
    assert list(dry_run.remedies(plan, 96, 10, has_host=False)) == [
        (["data.validation_batch_size=1"], 20),
        (["++regime.transformer.recompute=true"], 5),
    ]


def test_offloading_an_adapter_s_base_brings_recomputation(planned):
    typed, _ = dry_run._offload(planned(*overrides("history", "lora={rank:2}")))
    assert typed == ["++regime.transformer.recompute=true", "++regime.transformer.offload=true"]


def test_the_named_adapter_is_the_one_that_was_predicted(planned):
    line = overrides("dmd", "lora={rank:32,alpha:8,targets:[to_q,patch_mid]}")
    typed, smaller = dry_run._small_adapter(plan := planned(*line))
    assert planned(*line, *typed).regime.roles == smaller.regime.roles != plan.regime.roles


def test_a_run_for_more_gpus_than_there_are_is_predicted(predicted, caplog):
    assert predicted(*overrides("history", *ONE_BLOCK, "trainer.accelerator=cuda", "trainer.devices=64")).peak > 0
    assert "could not make this run on 64" in caplog.text


def test_it_says_when_nothing_is_enough_and_refuses_a_bad_size(caplog, refusal):
    line = overrides("history", *ONE_BLOCK, "data.batch_size=1", "dry_run=true")
    command("run", *line, "device_memory=0.001")
    assert "No such setting is enough" in caplog.text
    assert "device_memory=0 is not valid" in refusal("run", *line, "device_memory=0")
    assert "device_memory='24GB' is not valid" in refusal("run", *line, "device_memory=24GB")


def test_a_step_that_hangs_on_values_gets_no_prediction(monkeypatch, caplog):
    def losses(self, batch, role, draws):
        weight = next(self.networks.parameters())
        return {"flow": weight[weight > 0].sum()}

    monkeypatch.setattr(regimes.HistoryRegime, "losses", losses)
    command("run", *overrides("history", *ONE_BLOCK, "dry_run=true"))
    assert "There is no prediction of this run's memory: the result of aten.index" in caplog.text
    assert "Predicted" not in caplog.text


@pytest.mark.slow
def test_the_dearest_of_a_step_s_random_choices_counts(predicted):
    line = overrides("history", *ONE_BLOCK, "data.batch_size=64")
    seldom, always, never = (predicted(*line, f"regime.bare={bare}").peak for bare in (0.999, 0, 1))
    assert seldom == pytest.approx(always, rel=0.01)
    assert never < 0.9 * always
