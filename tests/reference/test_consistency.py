"""The consistency regimes' own `losses` and samplers, on the reference's stand-in network, in float64."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from lightning_video import options as o
from lightning_video import regimes
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.core.batches import Chunk, LatentBatch, Text, slice_batch
from lightning_video.diffusion.angles import sigma_of
from lightning_video.diffusion.distill import ScoreTime
from lightning_video.diffusion.flow import per_sample
from tests.reference import loading
from tests.reference.loading import Replay

SOURCE = "starter:wan"  # constructors read no weights


def close(actual, expected):
    scale = torch.tensor(expected).abs().max()
    loading.close(actual, expected, atol=1e-7 * float(scale), rtol=1e-6)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def stand_in(w, y, sigma, given):
    s, c = per_sample(sigma), per_sample(given.text.rows.flatten())
    r = 0 if given.end is None else per_sample(given.end)
    terms = y, (3 * s + y.roll(1, -1)).sin(), c * y.tanh() * (1 + s**2), c * (5 * s).cos(), y * (2 * r + s).sin()
    return sum(weight * term for weight, term in zip(w, terms, strict=True))


class World:
    def __init__(self, common):
        self.weights = {role: double(w).requires_grad_() for role, w in common["weights"].items()}
        self.x = double(common["x"]).view(common["shape"])
        self.noise = [double(each).view(common["shape"]) for each in common["noise"]]
        texts = (Text(double(common[name]).view(-1, 1, 1), 1) for name in ("prompt", "negative"))
        chunk, self.size = Chunk(self.x, o.HistoryWindow().empty(self.x)), len(self.x)
        self.batch = LatentBatch([chunk], *texts, [""] * self.size, torch.arange(self.size), torch.ones(self.size) > 0)
        self.is_averaged = False

    def denoiser(self, role):
        def velocity(call, *inputs):
            return stand_in(self.weights["average" if self.is_averaged else role], *inputs)

        backbone = SimpleNamespace(velocity=velocity, takes={"text", "end"}, experts={})
        return Denoiser(backbone, None, torch.nn.Identity(), None)

    @contextmanager
    def averaged(self):
        self.is_averaged = True
        yield
        self.is_averaged = False

    def regime(self, kind, n=0, **settings):
        trained = o.Role(weights=SOURCE, optim=o.Optim())
        roles = {"student": trained, "teacher": o.Role(weights=SOURCE)}
        roles |= {"critic": trained} if kind is regimes.RCMRegime or "dmd_start" in settings else {}
        regime = kind(**roles, codec=o.Codec(weights=SOURCE), text=o.TextEncoder(weights=SOURCE), **settings)
        regime.denoiser = self.denoiser
        regime.networks = SimpleNamespace(network=lambda role: torch.nn.Identity(), averaged=self.averaged)
        regime._trainer = SimpleNamespace(global_step=n, strategy=SimpleNamespace(reduce=lambda x, **_: x))
        return regime

    def part(self, rows, shared=(), **recorded):
        """Some rows of the batch, with their draws."""
        own = {kind: [torch.as_tensor(x, dtype=torch.float64)[rows] for x in each] for kind, each in recorded.items()}
        draws = Replay(**own, shared=shared)
        draws.samples = range(self.size)[rows]
        return slice_batch(self.batch, rows), draws

    def each_loss(self, regime, role, name, **recorded):
        """A regime gives batch means, so each sample is a batch of its own."""
        found = []
        for row in range(self.size):
            batch, draws = self.part(slice(row, row + 1), **recorded)
            parts = regime.losses(batch, role, draws)
            found += [part[name] for part in ([parts] if isinstance(parts, dict) else parts) if name in part]
            assert draws.used_up()
        return torch.stack(found)

    def check(self, loss, expected, role="student"):
        close(loss, expected["loss"])
        self.check_gradient(loss.sum(), expected, role)

    def check_gradient(self, total, expected, role="student"):
        total.backward()
        close(self.weights[role].grad, expected["grad"])
        assert [name for name, w in self.weights.items() if w.grad is not None] == [role]


@pytest.fixture
def world(values):
    return World(values["common"])


@pytest.mark.cases("consistency", "dcm_flow")
def test_discrete_loss_on_flow_time(world, case):
    given = case["in"]
    settings = {"levels": given["N"], "shift": given["shift"], "teacher_guidance": given["guidance"] - 1}
    regime = world.regime(regimes.DCMRegime, form="flow", **settings)
    loss = world.each_loss(regime, "student", "dcm", normal=world.noise[:1], shared=[given["j"]])
    world.check(loss.mean(), case["out"])


@pytest.mark.cases("consistency", "dcm_trig")
def test_discrete_loss_on_angles(world, case):
    given = case["in"]
    settings = {"levels": given["N"], "shift": given["shift"], "teacher_guidance": given["guidance"] - 1}
    regime = world.regime(regimes.DCMRegime, form="angle", teacher_steps=given["K"], **settings)
    loss = world.each_loss(regime, "student", "dcm", normal=world.noise[:1], uniform=[given["uniform"]])
    world.check(loss, case["out"])


@pytest.mark.cases("consistency", "scm")
def test_scm(world, case):
    given = case["in"]
    step = {} if given["derivative"] == "exact" else {"step": given["h"]}
    scm = o.Scm(**{name: given[name] for name in ("mean", "std", "warmup", "derivative")}, **step)
    regime = world.regime(regimes.SCMRegime, given["n"], scm=scm, teacher_guidance=given["guidance"] - 1)
    world.check(world.each_loss(regime, "student", "scm", normal=[given["normal"], world.noise[0]]), case["out"])


def test_a_sample_with_a_nan_tangent_has_no_loss(world):
    world.weights["teacher"].data[0] = math.nan
    regime, normal = world.regime(regimes.SCMRegime), [torch.zeros(world.size), world.noise[0]]
    loss = world.each_loss(regime, "student", "scm", normal=normal)
    loss.sum().backward()
    assert not loss.any() and not world.weights["student"].grad.any()


def rcm_of(world, given):
    settings = {"scm": o.Scm(warmup=given["warmup"]), "ratio": given["ratio"], "dmd_weight": 1.0}
    settings |= {"shift": given["shift"], "teacher_guidance": given["guidance"] - 1}
    angles = (1.5, 1.4, 1.0) if given["fixed_times"] else None
    regime = world.regime(regimes.RCMRegime, given["n"], simulation_angles=angles, **settings)
    role = "student" if regime.is_due("student", given["n"]) else "critic"
    steps = regime.updates(role, given["n"]) % 4 + 1
    uniform = given["step_uniforms"][: steps - 1]
    return regime, role, {"normal": world.noise[:steps], "uniform": uniform}


@pytest.mark.cases("consistency", "rcm_dmd")
def test_rcm_student(world, case):
    regime, role, simulation = rcm_of(world, case["in"])
    batch, draws = world.part(slice(None), **simulation)
    close(regime.simulate(role, batch, world.x, None, draws), case["out"]["sample"])
    of_scm = [torch.zeros(world.size), world.x]
    normal, uniform = [*of_scm, *simulation["normal"], world.noise[4]], simulation["uniform"]
    loss = world.each_loss(regime, "student", "dmd", normal=normal, uniform=[*uniform, case["in"]["score_uniform"]])
    world.check(loss, case["out"])


@pytest.mark.cases("consistency", "rcm_critic")
def test_rcm_critic(world, case):
    regime, _, simulation = rcm_of(world, case["in"])
    normal, uniform = [*simulation["normal"], world.noise[4]], [*simulation["uniform"], case["in"]["score_uniform"]]
    world.check(world.each_loss(regime, "critic", "flow", normal=normal, uniform=uniform), case["out"], "critic")


@pytest.mark.cases("consistency", "rcm_phases")
def test_rcm_phases(world, case):
    given, calls = case["in"], []
    for n, is_student, steps in zip(given["n"], case["out"]["student"], case["out"]["simulation_steps"], strict=True):
        regime = world.regime(regimes.RCMRegime, n, scm=o.Scm(warmup=given["warmup"]), ratio=given["ratio"])
        (role,) = (name for name in ("student", "critic") if regime.is_due(name, n))
        assert (role == "student") == is_student
        regime.scm = SimpleNamespace(warmup=given["warmup"], terms=lambda *_: {})
        regime.student = lambda *_: lambda noisy, sigma: calls.append(sigma) or noisy
        batch, draws = world.part(slice(None), normal=world.noise, uniform=[torch.full((world.size,), 0.5)] * 4)
        calls.clear()
        list(regime.losses(batch, role, draws))
        assert len(calls) == steps


@pytest.mark.cases("consistency", "power_ema")
def test_power_ema(case):
    ema = o.PowerEma(width=case["in"]["width"])
    close(ema.exponent, case["out"]["gamma"])
    close([ema.rate(i) for i in case["in"]["i"]], case["out"]["decay"])


@pytest.mark.cases("consistency", "rcm_sampler")
def test_rcm_sampler(world, case):
    """The original starts at z = noise. Ours, like a stock pipeline, gives the network its noise unscaled."""
    taus = double([math.atan(case["in"]["sigma_max"]), 1.5, 1.4, 1.0][: case["in"]["steps"]])
    sampler = o.StepListSampler(timesteps=tuple((1000 * sigma_of(taus)).tolist()), shift=None)
    draws = Replay(normal=[world.noise[0] / (taus[0].cos() + taus[0].sin()), *world.noise[1:]])
    student = world.denoiser("student").bind(world.batch.text, None)
    close(sampler.sample(student, world.x.shape[1:], draws), case["out"]["sample"])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.cases("consistency", "anyflow")
def test_anyflow(world, case, accumulate):
    given = case["in"]
    settings = {"sampler": o.FlowMapSampler(shift=given["shift"]), "guidance": given["guidance"], "step": given["h"]}
    regime = world.regime(regimes.AnyFlowRegime, **settings)
    recorded = {"normal": world.noise[:1], "uniform": [double(given["uniforms"]).T, torch.ones(world.size)]}
    slices = [slice(row, row + 1) for row in range(world.size)] if accumulate else [slice(None)]
    regime.begin_update("student", [world.part(rows, **recorded) for rows in slices])
    parts = [world.part(rows, **recorded) for rows in slices]
    losses = [each["flow_map"] for batch, draws in parts for each in regime.losses(batch, "student", draws)]
    world.check(torch.stack(losses).mean(), case["out"])


@pytest.mark.cases("consistency", "anyflow_rollout")
def test_anyflow_rollout(world, case):
    given = case["in"]
    regime = world.regime(regimes.AnyFlowRegime, sampler=o.FlowMapSampler(shift=given["shift"]))
    batch, draws = world.part(slice(None), normal=world.noise[:1], shared=[given["j"]])
    draws.shared.choice = lambda among: given["steps"]
    close(sample := regime.rollout(batch, draws), case["out"]["sample"])
    world.check_gradient((sample * world.noise[4]).sum(), case["out"])


def test_anyflow_s_second_stage_takes_whole_mean_squares(world, monkeypatch):
    """The reference has no case of this, so the formulas are written out."""
    regime, sigma = world.regime(regimes.AnyFlowRegime, dmd_start=0), double([0.2, 0.4, 0.6, 0.8])
    regime.flow_map_losses, regime.rollout = lambda *_: {}, lambda *_: world.x
    monkeypatch.setattr(ScoreTime, "draw", lambda *_: sigma)
    found = {}
    for role in ("student", "critic"):
        batch, draws = world.part(slice(None), normal=world.noise[:1])
        found |= list(regime.losses(batch, role, draws))[-1]

    noisy = torch.lerp(world.x, world.noise[0], per_sample(sigma))
    plain, prompted = (world.denoiser("teacher")(noisy, sigma, text, None) for text in (batch.negative, batch.text))
    teacher, critic = plain + 4 * (prompted - plain), world.denoiser("critic")(noisy, sigma, batch.text, None)
    distance = (world.x - noisy + per_sample(sigma) * teacher).abs().flatten(1).mean(1)
    close(found["dmd"], (per_sample(sigma / distance) * (teacher - critic)).square().mean().item())
    close(found["flow"], (critic - world.noise[0] + world.x).square().mean().item())
