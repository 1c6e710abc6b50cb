from collections import ChainMap
from types import SimpleNamespace

import pytest
import torch

from lightning_video import options as o
from lightning_video.core.batches import Chunk, LatentBatch
from lightning_video.diffusion.distill import score_sigma
from lightning_video.diffusion.flow import add_noise, shift_factor, to_clean, token_count
from lightning_video.methods.distill.discriminator import Discriminator
from lightning_video.methods.distill.gan_heads import head
from lightning_video.methods.distill.regression import StageTrajectory
from lightning_video.methods.distill.simulation import Sample
from lightning_video.regimes import DMDRegime
from tests import stand_ins
from tests.reference import loading
from tests.reference.loading import Replay, as_text, history_of, tensor, window_of
from tests.stand_ins import mean


def close(actual, expected):
    loading.close(actual, expected, atol=1e-6, rtol=1e-4)


def network(p, y, t, text, history):
    tiers = {"short": 1, "mid": 0.5, "long": 0.25} if history else {}
    h = sum(weight * mean(history[f"latents_history_{tier}"]) for tier, weight in tiers.items())
    return p[0] * y + p[1] * y.sin() + p[2] * t / 1000 + p[3] * mean(text) + p[4] * h


class StandInDMD(DMDRegime):
    """The real regime, with the reference's formula in place of the convolutional heads."""

    def heads(self):
        return {}

    global_step = 0


class StandInDiscriminator(Discriminator):
    def velocity_and_logits(self, noisy, time, text, history, heads_only=False):
        velocity = self.regime.denoiser("critic")(noisy, time, text, history)
        v = velocity.detach() if heads_only else velocity
        logits = [(a * mean(v * noisy) + b * mean(v) + c).view(-1, 1) for a, b, c in self.regime.head_weights]
        return velocity, torch.cat(logits, 1)

    def logits(self, *arguments, **named):
        return self.velocity_and_logits(*arguments, **named)[1]


class StandInCodec:
    def __init__(self, latents_mean, latents_std):
        self.mean, self.std = (torch.tensor(each).double().view(-1, 1, 1, 1) for each in (latents_mean, latents_std))

    def pixel_frames(self, latent_frames):
        return 4 * latent_frames - 3

    def decode(self, latents):
        return (latents.detach() * self.std + self.mean).tanh().repeat_interleave(4, 2)[:, :, 3:]

    def encode(self, pixels, draws):
        return (1.5 * pixels[:, :, ::4] - self.mean) / self.std


@pytest.fixture
def make(values, tmp_path):
    common = values["common"]

    def regime(**settings):
        dmd = StandInDMD(
            student=stand_ins.trained(network, common["generator"], o.Optim()),
            critic=stand_ins.trained(network, common["fake"], o.Optim()),
            teacher=stand_ins.frozen(network, common["real"], tmp_path),
            codec=o.Codec(),
            text=o.TextEncoder(),
            window=window_of(common["history_sizes"], common["window"]),
            **settings,
        )
        dmd.configure_model()
        dmd.discriminator = dmd.discriminator and StandInDiscriminator(dmd, dmd.discriminator.gan)
        dmd.codec = StandInCodec(**common["vae"])
        dmd.head_weights = torch.tensor(common["heads"], dtype=torch.float64, requires_grad=True)
        return dmd

    return regime


def given_history(given):
    history = given.get("history")
    return history and history["frames"] and history_of(tensor(history["anchor"]), tensor(history["frames"]))


def batch_of(given, chunks=()):
    text = tensor(given["prompt"])
    return LatentBatch(chunks, as_text(text), as_text(tensor(given["negative"]).expand_as(text)), [], None, None)


def gan_of(config):
    if not config.get("is_use_gan"):
        return None
    penalties = {
        name: o.Penalty(
            weight=config[f"{name}_weight"], sigma=config[f"{name}_sigma"], slope=not config[f"aprox_{name}"]
        )
        for name in ("r1", "r2")
        if config.get(f"{name}_weight")
    }
    weights = {"generator_weight": config.get("gan_g_weight", 1), "critic_weight": config.get("gan_d_weight", 1)}
    return o.Gan(
        crop=config.get("is_gan_low_vram_mode", False),
        heads_only=config.get("is_separate_gan_grad", False),
        **weights,
        **penalties,
    )


def loss_draws(given):
    noise = [n for name in ("score", "ca", "gan", "r1", "r2") for n in given.get(f"{name}_noise", [])]
    corners = [crop[side] for crop in given.get("crops", []) for side in ("top", "left")]
    uniform = [given[name] for name in ("u", "u_ca") if name in given]
    return Replay(
        uniform=uniform, normal=noise, integers=corners, shared=[given["take"] == "tail"] if "take" in given else []
    )


def sample_of(x, given):
    exit_time = torch.full((len(x),), given.get("exit_t", 0) / 1000, dtype=torch.float64)
    return Sample(x, given_history(given), exit_time, None, reencode="take" in given)


@pytest.mark.cases("dmd", "noising")
def test_noising(case):
    given, expected = case["in"], case["out"]
    sigma = score_sigma(torch.tensor(given["t"]).double() / 1000, given["shift"])
    noisy = add_noise(tensor(given["x"]), tensor(given["noise"]), sigma).noisy
    close(sigma, expected["sigma"])
    close(noisy, expected["x_t"])
    close(to_clean(noisy, tensor(given["v"]), sigma), expected["x0"])


@pytest.mark.cases("dmd", "score_timestep")
def test_score_time(case):
    given = case["in"]
    time = o.ScoreTime(highest=given["t_max"] / 1000).draw(Replay(uniform=[given["u"]]), 0, given["shift"])
    close(1000 * time, case["out"]["t"])


@pytest.mark.cases("dmd", "beta_anneal")
def test_beta_anneal(case):
    given, expected = case["in"], case["out"]
    beta = o.AnnealedBeta(alpha=given["alpha"], beta=given["beta"], steps=given["dynamic_step"])
    close(beta.parameters(given["step"]), [expected["alpha"], expected["beta"]])
    close(
        1000 * o.ScoreTime(beta=beta).draw(Replay(beta=[[given["draw"]]]), given["step"], given["shift"]), expected["t"]
    )


@pytest.mark.cases("dmd", "section_count")
def test_chunk_count(case):
    chunks = o.ChunkRange(low=case["in"]["min"], high=case["in"]["max"])
    stream = SimpleNamespace(random=iter(case["in"]["u"]).__next__)
    assert [chunks.draw(stream, 0) for _ in case["in"]["u"]] == case["out"]["sections"]


@pytest.mark.cases("dmd", "ema")
def test_ema(case):
    ema = o.Ema(decay=case["in"]["ema_decay"], start=case["in"]["ema_start_step"])
    close([ema.rate(count - ema.start - 1) for count in case["in"]["count"]], case["out"]["decay"])


@pytest.mark.cases("dmd", "grid")
def test_grid(case):
    given, expected = case["in"], case["out"]
    shift = o.DynamicShift(kind=given["time_shift_type"]) if given["use_dynamic_shifting"] else None
    sampler = o.FewStepSampler(steps=[given["steps"]] * 3, shift=shift, count="stage" if shift else "stock")
    steps = [step for k in range(3) for step in sampler.grid(k, given["latent"], training=True)]
    close([1000 * step.time for step in steps], expected["t"])
    close([step.sigma for step in steps], expected["sigma"])
    if shift is not None:
        close(shift_factor(shift, token_count(given["latent"])), expected["score_shift"])


@pytest.mark.cases("dmd", "gan_head")
def test_gan_head_size(case):
    with torch.device("meta"):
        module = head(case["in"]["channels"], case["in"]["width"], (9, 24, 40))
    assert sum(p.numel() for p in module.parameters()) == case["out"]["parameters"]


def dynamic_shift(common, kind):
    tokens = {"base_tokens": common["base_seq_len"], "max_tokens": common["max_seq_len"]}
    return o.DynamicShift(kind=kind, **tokens, base_shift=common["base_shift"], max_shift=common["max_shift"])


def step_regime(make, common, given):
    shift = dynamic_shift(common, given["time_shift_type"]) if given["use_dynamic_shifting"] else None
    own = o.SelfRollout(
        chunks=given["sections"],
        frames=given["frames"],
        last_chunk_only=given.get("last_section_grad_only", False),
        skip_first=given.get("skip_first", False),
    )
    if given["pyramid"]:
        count, amplify = "stage" if shift else "stock", given.get("amplify", False)
        sampler = o.FewStepSampler(steps=given["steps"], shift=shift, count=count, amplify=amplify)
    else:
        sampler = o.StepListSampler(timesteps=given["steps"], shift=shift or given["dmd_timestep_shift"])
    weight = given.get("consistency_weight")
    return make(
        sampler=sampler,
        score_shift=shift or given["dmd_timestep_shift"],
        teacher_guidance=given["real_guidance_scale"],
        self_rollout=None if "history" in given else own,
        stage_output="output_stage" in given,
        regularizers={"consistency": weight and o.Consistency(weight=weight)},
    )


def step_draws(given):
    """In the order of use: each chunk's start, then what is drawn within it."""
    within, starts = [*given.get("renoise", []), *given.get("stage_noise", [])], given["start_noise"]
    each = len(within) // len(starts)
    noise = [n for k, start in enumerate(starts) for n in (start, *within[k * each : (k + 1) * each])]
    shared = given["exits"] + given.get("exits_first", [0, 0, 0] * given.get("amplify", False))
    shared += [given["output_stage"]] if "output_stage" in given else []
    return Replay(
        shared=shared, normal=noise + given["score_noise"], blocks=given.get("block_noise", []), uniform=[given["u"]]
    )


@pytest.mark.cases("dmd", "generator_step")
def test_student_update(values, make, case):
    given, expected = case["in"], case["out"]
    dmd, draws, batch = step_regime(make, values["common"], given), step_draws(given), batch_of(given)
    like = torch.zeros(given["section_shape"]).double()
    sample = dmd.simulator.simulate(Chunk(like, given_history(given) or dmd.window.empty(like)), batch.text, draws)
    loss = sum(dmd.student_losses(sample, batch, draws).values())
    loss.backward()
    student = dmd.networks.network("student")
    assert draws.used_up()
    assert list(sample.latents.shape) == expected["sample_shape"]
    close(torch.cat(student.times), expected["generator_t"])
    close(sample.latents.flatten()[::5], expected["sample_every_5th"])
    close(dmd.networks.network("teacher").times[0], expected["t"])
    close(loss, expected["loss"])
    close(student.p.grad, expected["grad_generator"])


def regularizers_of(config):
    """With its first-frame term, Helios gives a mean and variance term 0.7 of its weight, and that one 0.3."""
    terms = {}
    for per, prefix in (("sample", ""), ("chunk", "chunk_")):
        if config.get(f"is_{prefix}mean_var_regular"):
            shares = {"": 0.7, "x0_": 0.3} if config.get(f"is_{prefix}x0_mean_var_regular") else {"": 1}
            for x0, share in shares.items():
                terms[prefix + x0 + "moments"] = o.MeanVariance(
                    weight=share * config[f"{prefix}mean_var_regular_{x0}weight"],
                    mean=config[f"{prefix}regular_{x0}mean"],
                    variance=config[f"{prefix}regular_{x0}var"],
                    per=per,
                    frames="first" if x0 else "all",
                )
    if config.get("is_smoothness_loss"):
        terms["smoothness"] = o.Smoothness(weight=config["smoothness_loss_weight"])
    return terms


def reward_of(given):
    if "reward" not in given:
        return None
    scores = {name: torch.tensor([value]).double() for name, value in given["reward"].items()}
    weights = {name: weight for name in scores if (weight := given["config"][f"reward_weight_{name.lower()}"])}
    return o.Reward(model=lambda videos, prompts: scores, scores=weights)


@pytest.mark.cases("dmd", "generator_loss")
def test_student_loss(make, case):
    given, config, expected = case["in"], case["in"]["config"], case["out"]
    decoupled = config.get("is_decouple_dmd") and o.Decoupled(
        start=config["decouple_ca_start_step"], end=config["decouple_ca_end_step"]
    )
    dmd = make(
        score_shift=given["shift"],
        teacher_guidance=config["real_guidance_scale"],
        critic_guidance=config.get("fake_guidance_scale", 0),
        student_time=o.ScoreTime(highest=0.5 if config.get("generator_is_forcing_low_renoise") else 1),
        self_rollout=o.SelfRollout(chunks=9, frames=config["num_critic_input_frames"]),
        decoupled=decoupled or None,
        gan=gan_of(config),
        regularizers=regularizers_of(config),
        reward=reward_of(given),
    )
    dmd.global_step = given.get("step", 0)
    x, draws = tensor(given["x"]).requires_grad_(), loss_draws(given)
    losses = dmd.student_losses(sample_of(x, given), batch_of(given), draws)
    loss = sum(value for name, value in losses.items() if name != "reward_weight")
    loss.backward()
    assert draws.used_up()
    close(dmd.networks.network("teacher").times[0], expected["t"])
    close(dmd.networks.network("teacher").times[-1], expected.get("t_ca", expected["t"]))
    close(loss, expected["loss"])
    close(x.grad, expected["grad_x"])


@pytest.mark.cases("dmd", "critic_loss")
def test_critic_loss(make, case):
    given, expected = case["in"], case["out"]
    dmd, draws = make(score_shift=given["shift"], gan=gan_of(given["config"])), loss_draws(given)
    sample, real = sample_of(tensor(given["x"]), given), tensor(given.get("real", given["x"]))
    losses = dict(ChainMap(*dmd.critic_losses(sample, real, tensor(given["prompt"]), draws)))
    sum(losses.values()).backward()
    critic = dmd.networks.network("critic")
    assert draws.used_up()
    close(critic.times[0], expected["t"])
    close(sum(losses.values()), expected["loss"])
    close(critic.p.grad, expected["grad_fake"])
    if dmd.discriminator is not None:
        close(dmd.head_weights.grad, expected["grad_heads"])
        for name in ("flow", "gan", "r1", "r2"):
            close(losses.get(name, 0.0), expected[name])


@pytest.mark.cases("dmd", "ode_loss")
def test_ode_loss(values, make, case):
    given = case["in"]
    sampler = o.FewStepSampler(shift=dynamic_shift(values["common"], given["time_shift_type"]), count="stage")
    trajectory = [
        [StageTrajectory(torch.tensor(leg["timesteps"]).double() / 1000, tensor(leg["latents"])[:, 0]) for leg in chunk]
        for chunk in given["ode_latents"]
    ]
    order = [given["selected"].index(n) if n in given["selected"] else 99 for n in range(len(trajectory))]
    picks = [
        [(j + 0.5) / len(trajectory[n][k].times)]
        for n, row in zip(given["selected"], given["picks"], strict=True)
        for k, j in enumerate(row)
    ]
    dmd, draws = make(), Replay(uniform=[[order], *picks])
    ode = o.OdeRegression(weight=given["ode_regression_weight"], chunks=len(given["selected"]))
    loss = sum(
        ode.losses(
            dmd.denoiser("student").bind,
            as_text(tensor(given["prompt"])),
            [trajectory],
            sampler,
            dmd.window,
            False,
            0,
            draws,
        )
    )
    loss.backward()
    assert draws.used_up()
    close(loss, case["out"]["loss"])
    close(dmd.networks.network("student").p.grad, case["out"]["grad_generator"])
