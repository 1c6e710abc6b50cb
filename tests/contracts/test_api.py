"""What a notebook does: from_pretrained, fit, load, and a plain Trainer."""

import base64
import logging
import os
import re
import signal

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import FSDPStrategy

import lightning_video as lv
from lightning_video import config, data, regimes
from lightning_video import options as o
from lightning_video.core.errors import Stopped, UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_in import Video
from tests.tiny import EXPERIMENTS, PROFILES, assert_same_weights, command, overrides, summary

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
UNSCORED = {**QUIET, "limit_val_batches": 0}


def tuned(weights, **arguments):
    return regimes.HistoryRegime.from_pretrained(weights, lora=o.Lora(rank=2), optim=o.Optim(lr=1e-2), **arguments)


def world():
    return data.DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2)


def given_clips():
    clips = [BallClip("given", n, 2) for n in range(3)]
    return [(((clip.render(18) + 1) * 127.5).byte().movedim(0, -1), clip.caption) for clip in clips]


def edges(rollout, weight=1.0):
    return weight * rollout.latents.diff(dim=-1).abs().flatten(1).mean(1)


def test_a_run_passes_on_its_settings_and_arguments_win():
    regime = tuned("starter:history", bare=0.5)
    saved = RunDir.open("starter:history").read_config()["regime"]
    described = config.describe(regime)
    assert all(described[key].items() >= saved[key].items() for key in ("codec", "text", "window", "sampler"))
    assert (regime.bare, regime.caption_dropout) == (0.5, saved["caption_dropout"])
    assert regime.roles["transformer"].weights == "starter:history"
    assert not hasattr(regime, "networks")


def test_an_export_brings_its_encoders_window_and_sampler(micro):
    folder = lv.load(micro).export()
    assert lv.load(micro).export() == folder.with_name(f"{folder.name}_2")
    regime = tuned(folder)
    assert regime.arguments["codec"].weights == regime.arguments["text"].weights == str(folder)
    assert regime.window == o.HistoryWindow(chunk=3, long=4, mid=2, short=1)
    assert (regime.sampler.steps, regime.sampler.guidance, regime.text.length) == (3, 2, 16)
    assert regime.dropout is not None
    regime.check(world())


def test_from_pretrained_names_what_is_wrong():
    with pytest.raises(UserError, match="which critic and teacher"):
        regimes.DMDRegime.from_pretrained("starter:pyramid")
    with pytest.raises(UserError, match="did you mean 'sampler'"):
        tuned("starter:history", samplr=None)
    with pytest.raises(UserError, match="weights: there is no starter"):
        tuned("starter:histroy")


def test_a_cell_can_run_twice(micro, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    regime, clips = tuned(micro), world()
    first, second = (lv.fit(regime, clips, steps=2, **UNSCORED) for _ in range(2))
    assert first != second
    assert_same_weights(first, second)

    before = regime.generate("a ball", frames=2).frames
    stamp = RunDir(first).checkpoints()[-1].stat().st_mtime_ns
    assert lv.fit(regime, clips, steps=2, output_dir=first, **UNSCORED) == first
    assert torch.equal(regime.generate("a ball", frames=2).frames, before)
    with pytest.raises(UserError, match=r"regime\.bare was"):
        lv.fit(tuned(micro, bare=0.9), clips, steps=2, output_dir=first, **UNSCORED)
    assert RunDir(first).checkpoints()[-1].stat().st_mtime_ns == stamp
    with pytest.raises(UserError, match="max_epochs"):
        lv.fit(regime, clips, steps=2, max_epochs=3)
    assert torch.equal(regime.generate("a ball", frames=2).frames, before)
    with pytest.raises(UserError, match="from_pretrained"):
        lv.fit(lv.load(first), clips, steps=2)


def test_an_interrupted_cell_goes_on_in_the_notebook_and_in_the_shell(micro, tmp_path):
    def interrupt(trainer, *_):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGINT)

    regime, handler, run = tuned(micro), signal.getsignal(signal.SIGINT), tmp_path / "run"
    stop = [LambdaCallback(on_train_batch_start=interrupt)]
    with pytest.raises(Stopped, match=f"resume={run}"):
        lv.fit(regime, world(), steps=9, seed=3, output_dir=run, callbacks=stop, **UNSCORED)
    assert signal.getsignal(signal.SIGINT) is handler
    assert "at step" in RunDir(run).report_file.read_text()
    lv.fit(regime, world(), steps=3, output_dir=run)
    command("run", f"resume={run}", "steps=4")
    lv.fit(resume=run, steps=5)
    whole = lv.fit(tuned(micro), world(), steps=5, seed=3, output_dir=tmp_path / "whole", **UNSCORED)
    assert_same_weights(run, whole)


def test_an_interrupt_in_the_last_validation_completes_the_run_and_ends_the_cell(micro, tmp_path):
    def interrupt(trainer, _):
        if not trainer.sanity_checking:
            os.kill(os.getpid(), signal.SIGINT)

    stop = [LambdaCallback(on_validation_start=interrupt)]
    with pytest.raises(Stopped, match="The run is complete"):
        lv.fit(tuned(micro), world(), steps=1, output_dir=tmp_path, callbacks=stop, **QUIET)
    assert summary(tmp_path)["val/loss"] > 0


def test_a_crash_leaves_a_report_and_the_next_attempt_shows_none_of_it(micro, tmp_path):
    def crash(trainer, *_):
        assert "<video" in report.read_text()  # as a kill would leave it
        if trainer.global_step == 3:
            logging.getLogger("lightning_video").warning("about to crash")
            raise MemoryError

    report, crashing = RunDir(tmp_path).report_file, [LambdaCallback(on_train_batch_end=crash)]
    with pytest.raises(MemoryError):
        lv.fit(tuned(micro), world(), steps=9, validate_every=2, output_dir=tmp_path, callbacks=crashing, **QUIET)
    assert all(text in report.read_text() for text in ("about to crash", "Step 2"))
    lv.fit(tuned(micro), world(), steps=1, output_dir=tmp_path, **QUIET)
    assert not any(text in report.read_text() for text in ("about to crash", "Step 2"))


def test_generating_after_fit_leaves_dropout_out(micro, tmp_path):
    regime = regimes.HistoryRegime.from_pretrained(micro, lora=o.Lora(rank=2, dropout=0.5), optim=o.Optim(lr=0.1))
    lv.fit(regime, world(), steps=2, output_dir=tmp_path, **UNSCORED)
    modes = [module.training for module in regime.modules()]
    assert torch.equal(*(regime.generate("a ball", frames=2).frames for _ in range(2)))
    assert [module.training for module in regime.modules()] == modes


def test_a_distillation_keeps_its_best_checkpoint_and_a_new_loss_term_is_a_change(micro, tmp_path):
    def distilling(**terms):
        sampler = {"sampler": o.FewStepSampler(steps=(1, 1, 1)), "teacher_sampler": o.FlowSampler(steps=1)}
        return regimes.DMDRegime.from_pretrained(micro, teacher=micro, regularizers=terms, **sampler)

    lv.fit(distilling(), world(), steps=1, output_dir=tmp_path, **QUIET)
    assert RunDir(tmp_path).best()["metric"] == "val/teacher_gap"
    assert RunDir(tmp_path).read_config()["validate_every"] == 200
    with pytest.raises(UserError, match=r"regularizers\.edges was null and is now set"):
        lv.fit(distilling(edges=edges), world(), steps=2, output_dir=tmp_path, **QUIET)


def test_an_interrupt_before_the_first_step_does_not_end_the_process(micro, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Stopped, match="before training began"):
        lv.fit(tuned(micro), world(), steps=1, output_dir=tmp_path, callbacks=[LambdaCallback(interrupt)], **UNSCORED)
    assert signal.getsignal(signal.SIGINT) is handler
    assert summary(lv.fit(resume=tmp_path))["step"] == 1


def test_clips_from_python_are_recorded_by_name_and_passed_again(micro, tmp_path, refusal):
    run = lv.fit(tuned(micro), given_clips(), steps=1, output_dir=tmp_path, **QUIET)
    assert RunDir(run).read_config()["data"]["dataset"] == "list"
    assert "pass them again" in refusal("run", f"resume={run}", "steps=2")
    assert summary(lv.fit(data=given_clips(), resume=run, steps=2))[loss := "val/training_set_loss"] > 0
    assert lv.score(lv.load(run), given_clips())[loss] == pytest.approx(summary(run)[loss], rel=1e-5)
    fast = Video(given_clips()[0][0], torch.arange(18) / 30)
    with pytest.raises(UserError, match="is at 30 fps"):
        lv.score(lv.load(run), [(fast, "a")])
    for wrong, message in [([], "empty"), ([(torch.zeros(9, 64, 64, 3), "a")], "float32"), ("clips", "VideoFolder")]:
        with pytest.raises(UserError, match=message):
            lv.fit(tuned(micro), wrong, steps=1, dry_run=True)


def test_a_run_with_a_loss_term_of_your_own_opens_without_it_and_resumes_with_trust(micro, tmp_path, refusal):
    regime = regimes.DMDRegime.from_pretrained(micro, teacher=micro, regularizers={"edges": edges}, ratio=1)
    run = lv.fit(regime, world(), steps=1, output_dir=tmp_path, log_every_n_steps=1, **UNSCORED)
    assert "train/edges" in RunDir(run).metrics_file.read_text()
    assert lv.load(run).generate("a ball", frames=2).frames.shape == (2, 64, 64, 3)
    assert "trust=true" in refusal("run", f"resume={run}", "steps=2")
    command("run", f"resume={run}", "steps=2", "trust=true")
    assert summary(run)["step"] == 2


class Scaled(regimes.HistoryRegime):
    def __init__(self, scale=1.0, **others):
        super().__init__(**others)
        self.scale = scale


class Plain:
    def __init__(self, weight=1.0):
        self.weight = weight


def test_settings_of_your_own_classes_are_kept_or_refused_and_never_reset(micro):
    regime = Scaled.from_pretrained(micro, scale=0.1, recompute=True)
    assert regime.roles["transformer"].recompute
    regime.rebuild()
    assert regime.scale == config.build(config.describe(regime), "regime", trust=True).scale == 0.1
    typed = {"_target_": f"{__name__}.Plain", "weight": 0.1}
    assert config.describe(config.build(typed, "term", trust=True)) == typed
    with pytest.raises(UserError, match="were not recorded"):
        config.build(config.describe(Plain(0.1)), "term", trust=True)


def test_a_run_begun_with_no_steps_keeps_the_scores_of_its_start(micro, tmp_path):
    start = summary(lv.fit(tuned(micro), world(), steps=0, output_dir=tmp_path, **QUIET))
    assert summary(lv.fit(resume=tmp_path)) == start
    command("run", f"resume={tmp_path}", "steps=1", "objective=val/loss")
    assert summary(tmp_path)["val/loss_before"] == start["val/loss_before"]


@pytest.mark.parametrize("size", [(64, 64), (49, 65)])
def test_a_video_plays_inline(size, tmp_path):
    frames = torch.arange(5, dtype=torch.uint8).mul(50).view(5, 1, 1, 1).expand(5, *size, 3)
    (source,) = re.findall(r'src="data:video/mp4;base64,(.+?)"', Video(frames, torch.arange(5) / 10)._repr_html_())
    (tmp_path / "shown.mp4").write_bytes(base64.b64decode(source))
    shown = data.read_video(tmp_path / "shown.mp4")
    assert all(side % 2 == 0 for side in shown.frames.shape[1:3])
    assert shown.frames.float().mean((1, 2, 3)).tolist() == pytest.approx([0, 50, 100, 150, 200], abs=3)
    assert data.read_video(shown.save(tmp_path / "saved.mp4")).times.tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def described(experiment, monkeypatch):
    """The regime and data that the command would train."""
    found = []
    monkeypatch.setattr("lightning_video.cli.experiment.train", lambda *objects: found.extend(objects))
    command("run", *overrides(experiment))
    return found[:2]


@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if PROFILES[name].roles])
def test_every_regime_trains_under_a_plain_trainer(experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    regime, source = described(experiment, monkeypatch)
    start = {}
    note = LambdaCallback(on_train_start=lambda *_: start.update({k: v.clone() for k, v in regime.named_parameters()}))
    trainer = Trainer(max_steps=2, callbacks=[note], **QUIET)
    trainer.fit(regime, source)
    assert any(not torch.equal(value, start[name]) for name, value in regime.named_parameters())
    assert regime.generate(**PROFILES[experiment].request).frames.shape == PROFILES[experiment].generated
    assert list(tmp_path.glob("lightning_logs/version_0/checkpoints/*.ckpt"))
    with pytest.raises(UserError, match="would be lost"):
        lv.fit(regime, source, steps=1)


class AsOnGpu(FSDPStrategy):
    """Lightning itself refuses its own class on a CPU, before any regime is seen."""


@pytest.mark.parametrize(("strategy", "ours"), [("deepspeed", "DeepSpeed"), ("ddp", "DDP"), (AsOnGpu(), "FSDP")])
def test_a_stock_strategy_is_refused_with_the_name_of_ours(strategy, ours, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(UserError, match=rf"lightning_video\.engine\.{ours}\(\)"):
        Trainer(max_steps=1, strategy=strategy, devices=1, logger=False, **QUIET).fit(tuned("starter:history"), world())


def test_a_trainer_that_would_never_end_is_refused():
    regime = regimes.LDRRegime.from_pretrained("starter:ldr")
    with pytest.raises(UserError, match="max_steps"):
        Trainer(max_epochs=1, logger=False, **QUIET).fit(regime, data.SimulatedPhysics())


def test_frames_leave_the_caller_s_gradients_and_precision_alone():
    regime = lv.load("starter:history", device="cpu")
    regime.precision = "bf16-mixed"
    frames = regime.result.frames(regime.request(prompt="a ball", frames=2))
    assert [(torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) for _ in frames] == [(True, False)] * 2


def test_a_device_that_is_not_here_is_refused():
    with pytest.raises(lv.UserError, match=r"^device: 'cuda:99' cannot be used here"):
        lv.load("starter:history", device="cuda:99")
