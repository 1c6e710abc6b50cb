"""A Lightning user's habits, for every regime, with a plain Trainer and public names."""

import csv
import dataclasses
import logging
import math
import os
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from tests.contracts.test_extending import Denoising, Net
from tests.tiny import FOOTAGE, PROFILES, command, overrides, state, summary, train

# For each regime: an experiment that has it, a validation score, and the frames and side of the clips that it is given.
REGIMES = {
    "AnyFlowRegime": ("anyflow", "calls", 9, 64),
    "AutoencoderRegime": ("autoencoder", "psnr", 9, 16),
    "DCMRegime": ("dcm", "calls", 9, 64),
    "DMDRegime": ("dmd", "chunk_error", 9, 64),
    "HistoryRegime": ("history", "loss", 18, 32),
    "ImageRemovalRegime": ("removal_image", "hole_psnr", 1, 64),
    "LDRRegime": ("ldr", "psnr", 8, 16),
    "OdeRegime": ("ode", "calls", 9, 64),
    "PerceiverRegime": ("perceiver", "caption_exact", 9, 16),
    "PyramidRegime": ("pyramid", "loss", 9, 64),
    "RCMRegime": ("rcm", "calls", 9, 64),
    "RemovalRegime": ("removal", "hole_psnr", 9, 32),
    "SCMRegime": ("scm", "calls", 9, 64),
    "TokenImageRegime": ("tokens_image", "loss", 1, 64),
    "TokenInterpolationRegime": ("tokens_interpolation", "loss", 9, 64),
    "TokenRegime": ("tokens", "loss", 5, 64),
}
SLOW = {"AnyFlowRegime", "DCMRegime", "RCMRegime", "SCMRegime"}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
UNSCORED = {**BARE, "limit_val_batches": 0}


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def clips(count=3, frames=18, side=32):
    pixels = torch.randint(256, (count, frames, side, side, 3), generator=torch.Generator().manual_seed(0)).byte()
    return list(zip(pixels, ["a red ball", "a blue ball", "a green ball", "a ball"], strict=False))


def samples_for(name):
    samples = clips(3, *REGIMES[name][2:])
    if name != "ImageRemovalRegime":
        return samples
    return [{"image": frames[0], "mask": torch.ones(64, 64).tril(-40).bool()} for frames, _ in samples]


def built(name):
    """The tiny experiment's regime, whose roles warm up for four updates, and its data module."""
    found = []
    with mock.patch("lightning_video.cli.experiment.train", lambda *objects: found.extend(objects)):
        command("run", *overrides(REGIMES[name][0]))
    regime, source, *_ = found
    warm = {
        key: dataclasses.replace(role, optim=dataclasses.replace(role.optim, warmup=4))
        for key, role in regime.arguments.items()
        if isinstance(role, o.Role) and role.optim
    }
    return lambda **changes: getattr(regimes, name)(**regime.arguments | warm | changes), source


def history(**arguments):
    arguments = {"lora": o.Lora(rank=2), "optim": o.Optim(lr=1e-2), "sampler": o.FlowSampler(steps=1), **arguments}
    return regimes.HistoryRegime.from_pretrained("starter:history", **arguments)


def small():
    return Denoising(o.Role(model=Net(2), optim=o.Optim(lr=0.1)))


def world(**arguments):
    return data.DemoWorld(**{"clips": 5, "chunks": 3, "validation_clips": 2, "batch_size": 2, **arguments})


def trained(regime):
    return {name: value.detach().clone() for name, value in regime.named_parameters() if value.requires_grad}


def tensors_in(batch):
    found = []
    apply_to_collection(batch, torch.Tensor, lambda tensor: found.append(tensor.nan_to_num()))
    return found


def test_the_table_has_every_regime():
    concrete = {name for name in regimes.__all__ if getattr(regimes, name).losses is not regimes.Regime.losses}
    assert set(REGIMES) == concrete


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in REGIMES])
def test_habits(name, caplog):
    (make, source), samples, (experiment, score, *_) = built(name), samples_for(name), REGIMES[name]
    loader, held_out, request = DataLoader(samples, 2), DataLoader(samples[:1]), PROFILES[experiment].request

    # Your own loaders, epochs, callbacks, the seed, hparams and the summary.
    lightning.seed_everything(1)
    regime, rates, used = make(), LearningRateMonitor("step"), []
    note = LambdaCallback(on_train_batch_end=lambda trainer, *_: used.append(dict(trainer.callback_metrics)))
    best = ModelCheckpoint(monitor=f"val/{score}")
    callbacks = [best, rates, note, EarlyStopping("train/loss", min_delta=1e9, patience=1)]
    settings = {"log_every_n_steps": 1, "num_sanity_val_steps": 0, "logger": CSVLogger("logs"), **QUIET}
    trainer = lightning.Trainer(max_epochs=9, callbacks=callbacks, **settings)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        trainer.fit(regime, loader, held_out)
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert (trainer.current_epoch, trainer.global_step) == (2, 4)
    assert all(math.isfinite(each["train/loss"]) for each in used)
    role = next(iter(regime.roles))
    assert any(seen == pytest.approx([each[f"train/{role}_lr"].item() for each in used]) for seen in rates.lrs.values())
    assert regime.hparams[role]["optim"]["warmup"] == 4
    assert "warmup: 4" in Path(trainer.logger.log_dir, "hparams.yaml").read_text()
    lines = [line.replace(",", "").split() for line in caplog.text.splitlines()]
    counts = {line[0]: int(line[1]) for line in lines if line and line[0] in regime.roles and line[1].isdigit()}
    assert counts.keys() == regime.roles.keys()
    assert sum(counts.values()) == sum(
        p.numel() for o in trainer.optimizers for g in o.param_groups for p in g["params"]
    )

    lightning.seed_everything(2)
    (other := lightning.Trainer(max_steps=1, **UNSCORED)).fit(make(), loader)
    assert other.callback_metrics["train/loss"] != used[0]["train/loss"]

    # The checkpoint is a run: it loads, validates, tests and predicts.
    loaded, plain = type(regime).load_from_checkpoint(best.best_model_path), lightning.Trainer(**BARE)
    (scores,) = plain.validate(loaded, held_out, verbose=False)
    assert scores[f"val/{score}"] == pytest.approx(best.best_model_score.item(), rel=1e-4)
    assert all(key.startswith("val/") for key in scores)
    (tested,) = plain.test(loaded, held_out, verbose=False)
    assert tested == pytest.approx({key.replace("val/", "test/"): x for key, x in scores.items()}, nan_ok=True)
    ((video,),) = plain.predict(lv.load(best.best_model_path), [request])
    assert video.frames.dtype == torch.uint8
    assert len(video.frames) == PROFILES[experiment].generated[0]

    # Our own data module gives the same batch again, and the Trainer's two settings are refused by our names.
    batches = []
    note = LambdaCallback(on_train_batch_start=lambda *args: batches.append(tensors_in(args[2])))
    overfit = lightning.Trainer(max_epochs=2, overfit_batches=1, check_val_every_n_epoch=9, callbacks=note, **BARE)
    overfit.num_sanity_val_steps = 0
    overfit.fit(make(), source)
    torch.testing.assert_close(*batches)
    for setting, ours in (("accumulate_grad_batches", "accumulate=2"), ("gradient_clip_val", "clip=2")):
        with pytest.raises(lv.UserError, match=ours):
            lightning.Trainer(max_steps=1, **{setting: 2}, **BARE).fit(make(), loader)
    with pytest.raises(lv.UserError, match=r"cannot use the batch float32 \[2, 5\].* Give .*mapping with"):
        lightning.Trainer(max_steps=1, **BARE).fit(make(), DataLoader(torch.zeros(4, 5), 2))


class Stream(IterableDataset):
    def __iter__(self):
        return ({"video": frames.long(), "caption": caption, "__key__": "a"} for frames, caption in clips())


class Module(lightning.LightningDataModule):
    def setup(self, stage):
        self.samples = [(frames.numpy(), caption) for frames, caption in clips()]

    def train_dataloader(self):
        return DataLoader(self.samples, 2, collate_fn=list)


def test_every_form_of_a_batch_trains_alike():
    found = []
    for source in (DataLoader(clips(), 2), DataLoader(Stream(), 2), Module(), iter(DataLoader(clips(), 2))):
        (trainer := lightning.Trainer(max_epochs=1, **UNSCORED)).fit(regime := history(), source)
        assert trainer.global_step == 2
        found.append(trained(regime))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def seen_by(regime, *loaders):
    batches, losses = [], regime.losses
    regime.losses = lambda batch, *args: batches.append(batch) or losses(batch, *args)
    lightning.Trainer(max_steps=1, num_sanity_val_steps=0, **BARE).fit(regime, *loaders)
    return batches[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_samples_are_told_from_columns_at_any_batch_size(count):
    file = str(FOOTAGE / "clips" / "plain_bt709.mp4")
    video, captions = data.read_video(file), list("abc"[:count])
    expected = seen_by(small(), iter([np.stack([video.frames] * count)])).pixels
    for clip in (file, video, video.frames):
        for collate in (None, list):
            bare = seen_by(small(), [DataLoader([clip] * count, count, collate_fn=collate)])
            paired = seen_by(small(), DataLoader([(clip, text) for text in captions], count, collate_fn=collate))
            assert torch.equal(bare.pixels, expected) and torch.equal(paired.pixels, expected)
            assert list(paired.captions) == captions
    assert list(seen_by(small(), iter([([file] * count, captions)])).captions) == captions


def test_a_video_brings_its_rate():
    video = data.read_video(FOOTAGE / "clips" / "plain_bt709.mp4")
    seen_by(regime := small(), DataLoader([video._replace(times=video.times / 2)]))
    assert regime.clip_format.fps == pytest.approx(32)


def test_lists_of_frames_and_of_loaders_are_refused():
    with pytest.raises(lv.UserError, match="each sample's video is a list"):
        seen_by(small(), DataLoader([{"video": list(frames)} for frames, _ in clips(3, 3, 8)], 3))
    with pytest.raises(lv.UserError, match="give one DataLoader for each stage"):
        seen_by(small(), loader := DataLoader(clips(1, 2, 8)), [loader, loader])


def test_a_file_and_its_bytes_are_one_clip():
    file, trainer = FOOTAGE / "clips" / "plain_bt709.mp4", lightning.Trainer(**BARE)
    regime = regimes.AutoencoderRegime.from_pretrained("starter:autoencoder")
    path, content = (
        trainer.validate(regime, DataLoader([{"video": x}]), verbose=False) for x in (str(file), file.read_bytes())
    )
    assert path == content
    column = DataLoader([{"video": {"bytes": None, "path": str(file)}}], collate_fn=list)
    assert trainer.validate(regime, column, verbose=False) == path


def test_a_codec_that_holds_nothing_out_is_measured_on_its_training_clips():
    spreads = []
    for fit in (lightning.Trainer(max_steps=1, **UNSCORED).fit, partial(lv.fit, steps=1, limit_val_batches=0, **QUIET)):
        regime = regimes.AutoencoderRegime.from_pretrained("starter:autoencoder")
        samples = clips(1, 9, 32)
        fit(regime, data.Clips(samples, validation=0, batch_size=1) if spreads else DataLoader(samples))
        spreads.append(regime.networks.configs["vae"]["latents_std"])
    assert spreads[0] == pytest.approx(spreads[1], rel=1e-3)


def test_a_short_clip_trains_where_the_regime_allows():
    (trainer := lightning.Trainer(max_steps=1, **UNSCORED)).fit(history(), DataLoader(clips(2, 6), 2))
    assert trainer.global_step == 1
    with pytest.raises(lv.UserError, match="a clip has 6 frames, and this regime needs 9"):
        lightning.Trainer(max_steps=1, **UNSCORED).fit(
            regimes.AutoencoderRegime.from_pretrained("starter:autoencoder"), DataLoader(clips(2, 6), 2)
        )


def test_a_plain_batch_is_encoded_as_the_cache_would():
    """Only the codec's noise differs."""
    source, regime, batches = data.Clips(clips(2, 9), validation=0, batch_size=2), history(), []
    losses = regime.losses
    regime.losses = lambda batch, *args: batches.append(batch) or losses(batch, *args)
    lightning.Trainer(max_steps=1, **UNSCORED).fit(regime, source)
    in_order = sorted(clips(2, 9), key=lambda clip: batches[0].captions.index(clip[1]))
    lightning.Trainer(max_steps=1, **UNSCORED).fit(regime, DataLoader(in_order, 2))
    torch.testing.assert_close(*map(tensors_in, batches), atol=0.1, rtol=0)


def test_a_ready_batch_is_taken_as_it_is():
    batch = seen_by(first := history(), DataLoader(clips(1, 9)))
    (trainer := lightning.Trainer(max_steps=1, **UNSCORED)).fit(second := history(), iter([batch]))
    trainer.save_checkpoint("ready.ckpt")
    torch.testing.assert_close(trained(second), trained(first), rtol=0, atol=0)


def test_an_uneven_batch_accumulates_to_the_same_update():
    found = []
    for parts in (1, 2):
        regime = history(accumulate=parts, optim=o.Optim(lr=1e-2, eps=1e-3))
        lightning.Trainer(max_steps=1, **UNSCORED).fit(regime, DataLoader(clips(), 3))
        found.append(trained(regime))
    torch.testing.assert_close(*found, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"clip": torch.zeros(1)}, "it has no video"),
        ((torch.zeros(1, 3, 9, 32, 32).byte(), ["a"]), r"video is uint8 \[3, 9, 32, 32\]"),
        ((torch.zeros(2, 9, 32, 32, 3).byte(), ["a"]), "one entry for each sample"),
        ((torch.zeros(1, 9, 32, 32, 3).byte(), torch.ones(1)), "not text"),
        (torch.zeros(1, 9, 32, 32, 3).byte(), "needs captions"),
    ],
)
def test_any_other_batch_is_shown_the_form(batch, message):
    with pytest.raises(lv.UserError, match=message) as refusal:
        lightning.Trainer(max_steps=1, **UNSCORED).fit(history(), iter([batch]))
    assert "a mapping with video and caption" in str(refusal.value)


def test_an_epoch_shows_each_clip_and_a_resume_is_exact():
    lightning.seed_everything(3)
    captions, saves = [], ModelCheckpoint("saves", "{step}", every_n_train_steps=1, save_top_k=-1)
    note = LambdaCallback(on_train_batch_start=lambda *args: captions.extend(args[2].captions))
    trainer = lightning.Trainer(max_epochs=2, callbacks=[note, saves], **UNSCORED | {"enable_checkpointing": True})
    trainer.fit(whole := history(), data.Clips(clips(4), validation=0, batch_size=2))
    assert sorted(captions[:4]) == sorted(captions[4:]) == sorted(caption for _, caption in clips(4))
    lightning.seed_everything(4)  # the checkpoint's seed holds
    for step in (1, 2):
        (trainer := lightning.Trainer(max_epochs=2, **UNSCORED)).fit(
            resumed := history(), data.Clips(clips(4), validation=0, batch_size=2), ckpt_path=f"saves/step={step}.ckpt"
        )
        assert trainer.global_step == 4
        torch.testing.assert_close(trained(resumed), trained(whole), rtol=0, atol=0)


def test_each_fit_and_predict_takes_the_seed_of_its_time():
    regime, loader, found = history(), DataLoader(clips(1, 9, 16)), []
    lv.score(regime, data.Clips(clips(2, 9, 16), validation=0.5), **QUIET)
    for seed in (1, 2):
        lightning.seed_everything(seed)
        (trainer := lightning.Trainer(max_steps=1, **UNSCORED)).fit(regime, loader)
        lightning.seed_everything(9)
        found.append(regime.seed)
    assert found == [1, 2]
    videos = trainer.predict(regime, [{"prompt": "a", "frames": 1} | own for own in ({}, {"seed": 0})])
    for (video,), seed in zip(videos, (9, 0), strict=True):
        assert torch.equal(video.frames, regime.generate("a", frames=1, seed=seed).frames)


def test_a_trainer_that_counts_steps_validates_across_epochs():
    steps = []
    note = LambdaCallback(on_validation_end=lambda trainer, _: steps.append(trainer.global_step))
    lightning.Trainer(max_steps=4, val_check_interval=4, callbacks=note, **BARE).fit(history(), world())
    assert steps == [0, 4]


def test_validating_a_run_gives_only_what_it_measured():
    run = lv.fit(history(), world(), steps=1, seed=5, **QUIET)
    (scores,) = lightning.Trainer(**BARE).validate(lv.load(run), world(), verbose=False)
    own = {key: x for key, x in summary(run).items() if key.startswith("val/") and not key.endswith("_before")}
    assert scores == pytest.approx(own, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("batches", [2, -1])
def test_the_start_is_scored_on_all_held_out_clips_or_on_none(batches):
    regime, loader = small(), DataLoader(clips(3, 2, 8))
    (start,) = lightning.Trainer(**BARE).validate(regime, loader, verbose=False)
    (trainer := lightning.Trainer(max_epochs=1, num_sanity_val_steps=batches, **BARE)).fit(regime, loader, loader)
    assert trainer.callback_metrics.get("val/loss_before") == (start["val/loss"] if batches < 0 else None)


def test_a_list_of_prompts_gives_what_generate_does():
    regime, trainer = history(), lightning.Trainer(**BARE)
    videos = [video for batch in trainer.predict(regime, ["a red ball", "a blue ball"]) for video in batch]
    assert len(videos) == 2
    assert torch.equal(videos[1].frames, regime.generate("a blue ball").frames)
    (batch,) = trainer.predict(regime, DataLoader([{"prompt": "a ball", "frames": 2, "seed": n} for n in (0, 1)], 2))
    assert not torch.equal(batch[0].frames, batch[1].frames)
    with pytest.raises(lv.UserError, match="give a batch of prompts"):
        trainer.predict(regime, DataLoader(torch.zeros(2, 3)))


def test_dmd_with_a_gan_predicts_before_it_has_seen_data():
    regime = regimes.DMDRegime.from_pretrained("starter:pyramid", teacher="starter:history", gan=o.Gan(width=64))
    ((video,),) = lightning.Trainer(**BARE).predict(regime, [{"prompt": "a ball", "frames": 1}])
    assert video.frames.shape == (1, 64, 64, 3)


def test_a_regime_generates_at_the_size_that_it_trained_at():
    (trainer := lightning.Trainer(max_steps=1, **BARE)).fit(regime := history(), DataLoader(clips(1, 9)))
    trainer.test(regime, DataLoader(clips(1, 9, 16)), verbose=False)
    trainer.save_checkpoint("tested.ckpt")
    ((video,),) = trainer.predict(history(), [{"prompt": "a ball", "frames": 1}], ckpt_path="tested.ckpt")
    assert video.frames.shape == regime.generate("a ball", frames=1).frames.shape == (1, 32, 32, 3)


class Mine(regimes.HistoryRegime):
    pass


def test_a_checkpoint_is_weights_and_its_code_needs_trust(tmp_path):
    (tmp_path / "config.yaml").write_text("of: another program")
    regime = Mine(**history().arguments)
    (trainer := lightning.Trainer(max_steps=1, **UNSCORED)).fit(regime, DataLoader(clips(), 2))
    trainer.save_checkpoint(path := tmp_path / "checkpoints" / "last.ckpt")
    for load in (lv.load, regimes.Regime.load_from_checkpoint):
        with pytest.raises(lv.UserError, match="trust=true"):
            load(path)
    with pytest.raises(lv.UserError, match="holds a Mine, not a DMDRegime"):
        regimes.DMDRegime.load_from_checkpoint(path, trust=True)
    expected = regime.generate("a ball", frames=2).frames.float()
    for loaded in (Mine.load_from_checkpoint(path), lv.load(path, trust=True)):
        torch.testing.assert_close(loaded.generate("a ball", frames=2).frames.float(), expected, atol=1, rtol=0)
    assert loaded.export(format="lora").parent == path.parent
    assert Mine.from_pretrained(path).sampler.steps == 1
    assert summary(train("history", tmp_path / "next", f"weights={path}", "steps=0"))["step"] == 0

    checkpoint = torch.load(path)
    checkpoint["lightning_video"]["run"]["regime"]["sampler"] = {"_target_": "pathlib.Path"}
    torch.save(checkpoint, path)
    with pytest.raises(lv.UserError, match="trust=true"):
        Mine.load_from_checkpoint(path)


def test_fit_takes_epochs_accumulation_clipping_and_the_global_seed():
    settings = {"limit_val_batches": 0, **QUIET}
    ours = lv.fit(history(accumulate=2, optim=o.Optim(lr=1e-2, clip=1e-9)), world(), steps=4, seed=7, **settings)
    lightning.seed_everything(7)
    theirs = lv.fit(history(), world(), epochs=1, accumulate_grad_batches=2, gradient_clip_val=1e-9, **settings)
    assert summary(theirs)["step"] == 2  # five clips, four to a step
    lv.fit(resume=theirs, epochs=2)
    torch.testing.assert_close(state(theirs), state(ours), rtol=0, atol=0)
    with pytest.raises(lv.UserError, match="epochs=1 is 2 steps, but this run is at step 4"):
        lv.fit(resume=theirs, epochs=1)
    with pytest.raises(lv.UserError, match="exclude each other"):
        lv.fit(history(), world(), epochs=1, steps=1)
    with pytest.raises(lv.UserError, match=r"use lightning\.Trainer"):
        lv.fit(history(), DataLoader(clips()), steps=1)


def test_fit_heeds_the_trainer_s_limits_on_epochs():
    def fit(**settings):
        return summary(lv.fit(small(), data.Clips(clips(4, 2, 8), validation=0.25, batch_size=1), **settings, **QUIET))

    assert fit(epochs=2, limit_train_batches=2)["step"] == 4
    assert fit(epochs=2, overfit_batches=1)["step"] == 2
    assert fit(epochs=9, min_epochs=3, callbacks=[EarlyStopping("val/loss", min_delta=1e9, patience=1)])["step"] == 9
    assert "val/loss" in fit(steps=1, min_epochs=1)
    with pytest.raises(lv.UserError, match="give a number of batches"):
        fit(steps=1, limit_train_batches=0.5)


def test_the_command_takes_epochs_and_callbacks(tmp_path, refusal):
    settings = [each for each in overrides("history") if each != "steps=2"]
    habits = ["epochs=9", "+trainer.accumulate_grad_batches=3", "+trainer.gradient_clip_val=0.5"]
    habits += ["callbacks=[early_stopping,learning_rate_monitor]", "callbacks.early_stopping.patience=1"]
    habits += ["callbacks.early_stopping.min_delta=9", "+callbacks.timer._target_=lightning.pytorch.callbacks.Timer"]
    command("run", *settings, *habits, f"output_dir={tmp_path / 'run'}")
    assert summary(tmp_path / "run")["step"] == 2  # an epoch is one step
    assert "lr-AdamW" in next(csv.reader((tmp_path / "run" / "metrics.csv").read_text().splitlines()))
    hparams = lv.load(tmp_path / "run").hparams
    assert (hparams["accumulate"], hparams["transformer"]["optim"]["clip"]) == (3, 0.5)
    assert "has no epochs; give steps" in refusal("run", "+experiment=ldr", "epochs=1")
