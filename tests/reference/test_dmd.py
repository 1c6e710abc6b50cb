import dataclasses

import pytest
import torch

from lightning_video import options as o
from lightning_video.core.batches import Chunk, LatentBatch
from lightning_video.models.gan_heads import head
from lightning_video.ops.distill import score_sigma
from lightning_video.ops.flow import add_noise, shift_factor, to_clean, token_count
from lightning_video.regimes import DMDRegime
from lightning_video.regimes.dmd import Sample
from tests import stand_ins
from tests.reference import loading
from tests.reference.loading import Replay, history_of, tensor, window_of
from tests.stand_ins import mean

# Cases with any other key belong to features that are not built.
STEP_KEYS = {
    *("pyramid", "steps", "sections", "frames", "exits", "section_shape", "history", "prompt", "negative", "u"),
    *("use_dynamic_shifting", "time_shift_type", "dmd_timestep_shift", "real_guidance_scale"),
    *("start_noise", "block_noise", "score_noise", "last_section_grad_only"),
}
LOSS_KEYS = {
    *("real_guidance_scale", "fake_guidance_scale", "num_critic_input_frames", "generator_is_forcing_low_renoise"),
    *("is_use_gan", "is_gan_low_vram_mode", "gan_g_weight", "gan_d_weight"),
    *("aprox_r1", "aprox_r2", "r1_weight", "r2_weight", "r1_sigma", "r2_sigma"),
}


def built_loss(case):
    return set(case["in"]["config"]) <= LOSS_KEYS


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

    def judge(self, noisy, time, text, history):
        v = self.denoiser("critic")(noisy, time, text, history)
        return v, torch.cat([(a * mean(v * noisy) + b * mean(v) + c).view(-1, 1) for a, b, c in self.head_weights], 1)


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
        dmd.head_weights = torch.tensor(common["heads"], dtype=torch.float64, requires_grad=True)
        return dmd

    return regime


def given_history(given):
    history = given.get("history")
    return history and history_of(tensor(history["anchor"]), tensor(history["frames"]))


def batch_of(given, chunks=()):
    text = tensor(given["prompt"])
    return LatentBatch(chunks, text, tensor(given["negative"]).expand_as(text), [], None, None)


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
    return o.Gan(crop=config.get("is_gan_low_vram_mode", False), **weights, **penalties)


def loss_draws(given):
    noise = [n for name in ("score", "gan", "r1", "r2") for n in given.get(f"{name}_noise", [])]
    corners = [crop[side] for crop in given.get("crops", []) for side in ("top", "left")]
    return Replay(uniform=[given["u"]], normal=noise, integers=corners)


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


def step_regime(make, common, given):
    shift = None
    if given["use_dynamic_shifting"]:
        shift = o.DynamicShift(
            kind=given["time_shift_type"],
            base_tokens=common["base_seq_len"],
            max_tokens=common["max_seq_len"],
            base_shift=common["base_shift"],
            max_shift=common["max_shift"],
        )
    own = o.SelfRollout(
        chunks=given["sections"], frames=given["frames"], last_chunk_only=given.get("last_section_grad_only", False)
    )
    return make(
        sampler=o.FewStepSampler(steps=given["steps"], shift=shift, count="stage" if shift else "stock"),
        score_shift=shift or given["dmd_timestep_shift"],
        teacher_guidance=given["real_guidance_scale"],
        self_rollout=None if "history" in given else own,
    )


def check_student_update(dmd, sample, batch, draws, expected):
    (loss,) = dmd.student_losses(sample, batch, draws).values()
    loss.backward()
    student = dmd.networks.network("student")
    assert draws.used_up()
    assert list(sample.latents.shape) == expected["sample_shape"]
    close(torch.cat(student.times), expected["generator_t"])
    close(sample.latents.flatten()[::5], expected["sample_every_5th"])
    close(dmd.networks.network("teacher").times[0], expected["t"])
    close(loss, expected["loss"])
    close(student.p.grad, expected["grad_generator"])


def step_draws(given, exits):
    noise = given["start_noise"] + given["score_noise"]
    return Replay(shared=exits, normal=noise, blocks=given["block_noise"], uniform=[given["u"]])


def one_step_count(case):
    """Amplification is not built, but it changes nothing where there is history."""
    given = case["in"]
    idle = {"amplify"} if (given.get("history") or {}).get("frames") else set()
    return given["pyramid"] and set(given) <= STEP_KEYS | idle


@pytest.mark.cases("dmd", "generator_step", where=one_step_count)
def test_student_update(values, make, case):
    given = case["in"]
    dmd, draws, batch = step_regime(make, values["common"], given), step_draws(given, given["exits"]), batch_of(given)
    real = Chunk(torch.zeros(given["section_shape"]).double(), given_history(given))
    check_student_update(dmd, dmd.simulate(real, batch.text, draws), batch, draws, case["out"])


@pytest.mark.cases(
    "dmd", "generator_step", where=lambda case: "exits_first" in case["in"] and "history" not in case["in"]
)
def test_gradient_through_several_chunks(values, make, case):
    """The reference doubles the first chunk's steps, which the test does by hand."""
    given = case["in"]
    dmd, draws, batch = step_regime(make, values["common"], given), step_draws(given, []), batch_of(given)
    doubled = dataclasses.replace(dmd.sampler, steps=[2 * steps for steps in given["steps"]])

    def chunk(history):
        sampler, exits = (dmd.sampler, given["exits"]) if history.present.any() else (doubled, given["exits_first"])
        return sampler.simulate(
            lambda y, t: dmd.denoiser("student")(y, t, batch.text, history), given["section_shape"][1:], draws, exits
        )

    sample = Sample(dmd.self_rollout(chunk, dmd.window, torch.zeros(given["section_shape"]).double()), None)
    check_student_update(dmd, sample, batch, draws, case["out"])


@pytest.mark.cases("dmd", "generator_loss", where=built_loss)
def test_student_loss(make, case):
    given, config, expected = case["in"], case["in"]["config"], case["out"]
    dmd = make(
        score_shift=given["shift"],
        teacher_guidance=config["real_guidance_scale"],
        critic_guidance=config.get("fake_guidance_scale", 0),
        student_time=o.ScoreTime(highest=0.5 if config.get("generator_is_forcing_low_renoise") else 1),
        gan=gan_of(config),
    )
    x, draws = tensor(given["x"]).requires_grad_(), loss_draws(given)
    loss = sum(dmd.student_losses(Sample(x, given_history(given)), batch_of(given), draws).values())
    loss.backward()
    assert draws.used_up()
    close(dmd.networks.network("teacher").times[0], expected["t"])
    close(loss, expected["loss"])
    close(x.grad, expected["grad_x"])


@pytest.mark.cases("dmd", "critic_loss", where=built_loss)
def test_critic_loss(make, case):
    given, expected = case["in"], case["out"]
    dmd, draws = make(score_shift=given["shift"], gan=gan_of(given["config"])), loss_draws(given)
    sample, real = Sample(tensor(given["x"]), given_history(given)), tensor(given.get("real", given["x"]))
    losses = dmd.critic_losses(sample, real, tensor(given["prompt"]), draws)
    sum(losses.values()).backward()
    critic = dmd.networks.network("critic")
    assert draws.used_up()
    close(critic.times[0], expected["t"])
    close(sum(losses.values()), expected["loss"])
    close(critic.p.grad, expected["grad_fake"])
    if dmd.gan is not None:
        close(dmd.head_weights.grad, expected["grad_heads"])
        for name in ("flow", "gan", "r1", "r2"):
            close(losses.get(name, 0.0), expected[name])
