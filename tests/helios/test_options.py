"""Helios's further options, on real networks: what each must change, and what it must leave alone."""

import datetime
import itertools
import random
from functools import partial

import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.optimization import get_scheduler
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import options as o
from lightning_video.core.batches import History, Text
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.pickles import read_pickle
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.rollout import rollout
from lightning_video.methods.flow.recycling import Errors
from lightning_video.regimes import HistoryRegime
from tests.helios import files
from tests.helios.files import randn
from tests.profiles.helios import staged
from tests.tiny import assert_same_weights, command, overrides, state, summary, train

RESTRICTED = "+regime.transformer.attention={restrict:true,lora_rank:2,amplify:per_head}"


@pytest.mark.parametrize("experiment", ["history", pytest.param("pyramid", marks=pytest.mark.slow)])
@torch.no_grad()
def test_cached_and_uncached_restricted_attention_give_the_same_samples(experiment, micro, tmp_path, refusal):
    with torch.enable_grad():
        run = train(
            experiment, tmp_path, f"weights={micro}", RESTRICTED, "lora={rank:2}", "regime.transformer.optim.lr=0.9"
        )
    regime, tokens = lv.load(run).cpu(), []
    network = regime.networks.network("transformer")
    assert network.blocks[0].attn1.k_loras.up.weight.any()
    assert (network.blocks[0].attn1.history_key_scale != 1).all()
    network.blocks[0].register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1] - inputs[4].targets))
    cached = list(itertools.islice(regime.result.latents(["a"], Draws((0,), [0])), 3))
    assert sum(map(bool, tokens)) == 3  # history passes through the network once for each chunk
    text, negative, empty = regime.result.embedded("a"), regime.result.embedded(""), regime.window.empty(cached[0])
    plain = rollout(
        partial(regime.denoiser("transformer").bind, reuse=False),
        regime.sampler,
        regime.window,
        empty,
        text,
        negative,
        Draws((0,), [0]),
    )
    torch.testing.assert_close(cached, [next(plain) for _ in cached], atol=1e-5, rtol=1e-5)
    assert "restricted attention" in refusal("export", f"run={run}")


@pytest.mark.slow
def test_layers_trained_in_full_beside_a_lora_need_the_diffusers_format(micro, tmp_path, refusal):
    run = train("history", tmp_path, f"weights={micro}", "lora={rank:2,full:[norm_q,patch_mid,bias]}")
    assert "which was trained in full; use format=diffusers" in refusal("export", f"run={run}", "format=lora")
    exported = load_file(next((lv.load(run).export(tmp_path / "out") / "transformer").glob("*.safetensors")))
    before, name = (
        {k.removeprefix("networks.bases.transformer."): v for k, v in state(micro).items()},
        "patch_mid.weight",
    )
    assert torch.equal(exported[name], state(run)[f"networks.bases.transformer.{name}"])
    assert not torch.equal(exported[name], before[name])
    assert torch.equal(exported["patch_long.weight"], before["patch_long.weight"])


def test_error_banks_and_lora_dropout_resume_exactly(micro, tmp_path):
    line = [
        f"weights={micro}",
        "regime.corruption=null",
        "regime.recycling={bins:1,size:3}",
        "lora={rank:2,dropout:0.5}",
    ]
    whole, parts = (train("history", tmp_path / str(steps), *line, f"steps={steps}") for steps in (4, 2))
    command("run", f"resume={parts}", "steps=4")
    assert_same_weights(whole, parts)
    assert [len(bank[0]) for bank in RunDir(parts).checkpoint()["error_banks"].values()] == [3, 3]


def test_recycled_errors_reach_present_frames_alone():
    recycling, window = (
        o.Recycling(bins=1, clean=0, noise=0, latent=1, history=1, frames=2),
        o.HistoryWindow(chunk=3, long=4),
    )
    banks, zeros, one = {}, torch.zeros(2, 1, 3, 2, 2), torch.ones(1, 1, 3, 2, 2)
    recycling.store(banks, Errors(one, one, *torch.zeros(3, 1).long()), random.Random(0))
    history = History(torch.zeros(2, 1, 8, 2, 2), torch.tensor([[True] * 8, [False] * 5 + [True] * 3]))
    result = recycling.inject(banks, zeros, zeros, history, torch.zeros(2), window, Draws((0,), [0, 1]))
    hit = result.history.frames[:, 0, :, 0, 0]
    assert [part.sum(1).tolist() for part in hit.split([1, 1, 3, 3], 1)] == [[1, 0], [1, 0], [2, 0], [2, 2]]
    assert (result.latents == 1).all()
    assert not (result.noise.any() or zeros.any() or history.frames.any())


def test_input_corruption_leaves_the_target_alone():
    pyramid, clean, noise, u = o.Pyramid(), randn(2, 1, 3, 8, 8), randn(2, 1, 3, 8, 8, seed=1), torch.tensor([0.5, 0.9])
    corrupt = o.InputCorruption(probability=1, blur=o.Blur(probability=0.5, min_ratio=0.5, max_ratio=0.5))
    plain, damaged = (pyramid.item(clean, noise, 2, u, f) for f in (None, lambda x: corrupt(x, Draws((0,), [0, 1]))))
    assert torch.equal(plain.velocity, damaged.velocity)
    assert (plain.noisy != damaged.noisy).flatten(1).any(1).all()


@torch.no_grad()
def test_a_helios_checkpoint_gives_what_stock_makes_of_it(micro, tmp_path):
    partial = {
        "patch_mid.bias": randn(18),
        "patch_short.lora_A.default.weight": randn(2),
        "gan_heads.0.weight": randn(1),
    }
    folder = files.checkpoint(tmp_path / "checkpoint-5", 18, partial)
    run = train(
        "history",
        tmp_path / "run",
        f"weights={micro}",
        f"+regime.transformer.checkpoint_path={folder}",
        "steps=0",
        "lora={rank:2}",
    )
    stock = DiffusionPipeline.from_pretrained(lv.load(micro).export(tmp_path / "base")).transformer
    tensors = load_file(folder / "pytorch_lora_weights.safetensors")
    stock.blocks[0].attn1.norm_q.weight.copy_(tensors.pop("transformer.transformer.blocks.0.attn1.norm_q.weight"))
    stock.patch_mid.bias.copy_(partial["patch_mid.bias"])
    stock.load_lora_adapter(tensors)
    stock.fuse_lora(lora_scale=3)
    stock.unload_lora()
    torch.testing.assert_close(lv.load(run).result.stock_network().state_dict(), stock.state_dict())


def test_files_that_could_run_code_are_never_opened(tmp_path):
    torch.save({"vae_latent": datetime.date(2020, 1, 1)}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="could run code"):
        read_pickle(tmp_path / "a.pt")


@pytest.mark.slow
def test_helios_s_cache_trains_with_smaller_targets_and_names_what_it_skips(micro, tmp_path, caplog, monkeypatch):
    folder, seen = files.cached_clips(tmp_path / "clips", count=2), set()
    files.cached_clips(folder / "mid", count=1, size=(32, 32))
    files.cached_clips(folder, count=1, seed=5, vae_latent=torch.zeros(8, 5, 8, 8))
    losses = HistoryRegime.losses

    def spy(self, batch, *rest):
        seen.add((batch.chunks[0].latents.shape[-1], batch.chunks[0].history.frames.shape[-1]))
        return losses(self, batch, *rest)

    monkeypatch.setattr(HistoryRegime, "losses", spy)
    line = [
        "+experiment=history",
        "data=helios_cache",
        f"data.path={folder}",
        f"weights={micro}",
        "steps=3",
        "text.length=6",
    ]
    command("run", *line, "regime.sampler.steps=1", "+data.smaller=[mid]", f"output_dir={tmp_path}/run")
    assert seen == {(8, 8), (4, 8)}
    assert "my_clip_5_0-121_121_64_64.pt: it was encoded as one clip" in caplog.text


@pytest.mark.slow
def test_ode_pairs_are_made_once_and_foreign_times_are_refused(micro, tmp_path, refusal, monkeypatch):
    line = [f"weights={staged(micro)}", f"data.cache={tmp_path}/cache", "steps=1"]
    first = train("ode", tmp_path / "first", *line)
    monkeypatch.setattr(o.Pairs, "sample", None)
    assert_same_weights(train("ode", tmp_path / "second", *line), first)
    foreign = [
        "regime.ode.pairs=null",
        "regime.ode_teacher=null",
        f"regime.ode.pairs_path={files.ode_pairs(tmp_path / 'p')}",
    ]
    line = [setting for setting in overrides("ode") if "pairs" not in setting]
    assert "give a pyramid run" in refusal("run", *overrides("ode", f"weights={micro}", "dry_run=true"))
    assert "which the student does not" in refusal("run", *line, *foreign, "dry_run=true")


def test_a_teacher_s_trajectory_visits_the_student_s_times_and_follows_its_velocity():
    sampler, window = o.FewStepSampler(shift=o.DynamicShift(), amplify=True), o.HistoryWindow(chunk=2, long=2)
    like, texts = torch.zeros(1, 1, 2, 8, 8), (Text(torch.ones(1, 1, 1), 1), Text(torch.zeros(1, 1, 1), 0))
    pairs = o.Pairs(chunks=2, steps=5, guidance=3)
    (trajectory,) = pairs.sample(
        lambda text, history: lambda x, t: 0 * x + text.rows[..., None, None],
        sampler,
        window,
        like,
        texts,
        Draws((0,), [0]),
    )
    for chunk, own in zip(trajectory, (sampler.opening(), sampler), strict=True):
        for k, leg in enumerate(chunk):
            times, sigmas = own.levels(k, like.shape, own.indices(k))
            assert torch.equal(leg.times, times)
            expected = leg.latents[-1] + 3 * sigmas.float().view(-1, 1, 1, 1, 1)
            torch.testing.assert_close(leg.latents[:-1], expected, atol=1e-4, rtol=0)


def test_prompts_alone_distil_with_a_step_list_a_reward_and_a_regulariser(micro, tmp_path, refusal):
    (tmp_path / "prompts.txt").write_text("a red ball\na blue ball\n")
    line = [
        "+experiment=dmd",
        "data=prompts",
        f"data.path={tmp_path}/prompts.txt",
        f"weights={micro}",
        f"teacher={micro}",
    ]
    line += [
        "regime.gan=null",
        "regime/sampler=step_list",
        "regime/reward=motion",
        "+regime/regularizers=[consistency]",
    ]
    line += ["regime.teacher_sampler.steps=1", "data.batch_size=2", "steps=1", "trainer.log_every_n_steps=1"]
    assert "prompts alone give no real history" in refusal("run", *line, "dry_run=true")
    command("run", *line, "regime.self_rollout={chunks:2}", f"output_dir={tmp_path}/run")
    assert summary(tmp_path / "run")["val/calls"] == 4
    logged = RunDir(tmp_path / "run").checkpoint()[RECORD]["latest"]
    assert logged["train/loss"] == pytest.approx(logged["train/dmd"] + logged["train/consistency"])
    assert logged["train/reward_weight"] != 1
    command("export", f"run={tmp_path}/run")
    assert "FlowMatchEulerDiscreteScheduler" in (tmp_path / "run" / "export" / "model_index.json").read_text()


def test_the_motion_reward_ranks_a_moving_video_above_a_frozen_one():
    videos = torch.stack([torch.zeros(4, 3, 2, 2), 20 * torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, 2, 2)]).byte()
    frozen, moving = o.Reward(model=o.MotionReward(typical=20 / 255), scores={"motion": 1})(videos, ["", ""])
    assert (frozen, moving) == pytest.approx((torch.e**-5, 1), rel=1e-4)


@pytest.mark.parametrize("kind", ["linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_rate_schedules_are_diffusers(kind):
    extra = {"cosine_with_restarts": {"cycles": 2}, "polynomial": {"power": 2}}.get(kind, {})
    ours, optimizer = (
        o.Optim(lr=4e-7, warmup=3, schedule=o.Schedule(kind=kind, steps=9, **extra)),
        torch.optim.SGD([torch.zeros(1)], 4e-7),
    )
    stock = get_scheduler(kind, optimizer, num_warmup_steps=3, num_training_steps=9, num_cycles=2, power=2)
    for updates in range(9):
        assert ours.rate(updates) == pytest.approx(stock.get_last_lr()[0], rel=1e-9, abs=0)
        optimizer.step()
        stock.step()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adam", "prodigy", "adamw_8bit"])
def test_other_optimizers_resume_exactly(kind, tmp_path):
    line = [f"regime.transformer.optim.kind={kind}", *["regime.transformer.optim.lr=1"] * (kind == "prodigy")]
    whole, parts = (train("history", tmp_path / str(steps), *line, f"steps={steps}") for steps in (4, 2))
    early = {name: value.clone() for name, value in state(parts).items()}
    command("run", f"resume={parts}", "steps=4")
    assert_same_weights(whole, parts)
    assert any(not torch.equal(value, early[name]) for name, value in state(parts).items())


@pytest.mark.slow
def test_the_profiler_and_an_attention_backend(micro, tmp_path, refusal):
    line = [f"weights={micro}", "steps=6", "profile=true"]
    run = train("history", tmp_path, *line, "+regime.transformer.attention_backend=_native_math")
    assert any("_scaled_dot_product_attention_math" in path.read_text() for path in (run / "profile").glob("*.json"))
    assert "did you mean 'flash'" in refusal("run", *overrides("history", "+regime.transformer.attention_backend=flsh"))


@pytest.mark.slow
def test_the_chain_runs_from_history_to_dmd(micro, tmp_path):
    weights = micro
    for experiment in ("history", "pyramid", "ode", "dmd"):
        teacher = [f"teacher={tmp_path}/history", "regime.gan.blocks=[0]"] * (experiment == "dmd")
        weights = train(experiment, tmp_path / experiment, f"weights={weights}", "lora={rank:2}", *teacher)
    assert len(lv.load(weights).result.stored().adapted.adapters) == 4
