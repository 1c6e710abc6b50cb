"""The consistency regimes from prompts, in stock diffusers, and as the start of DMD."""

import json
import math
from contextlib import contextmanager
from unittest import mock

import diffusers
import pytest
import torch

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.core.run_dir import RunDir
from lightning_video.methods.distill.teacher_samples import KIND, TeacherSamples
from lightning_video.scoring.ball import judge
from tests import layouts, variants
from tests.contracts.stock_sampling import run_card
from tests.distributed.launching import logged
from tests.lean import assert_close
from tests.profiles.helios import DEMO_DATA
from tests.reference.loading import Replay
from tests.tiny import UNSCORED, assert_same_weights, command, overrides, state, summary, train

PROMPTS = list(CAPTIONS)[:3]
LORA = "lora={rank:4,alpha:8}"
MOVED = [UNSCORED, "regime.student.optim.lr=3e-3", "regime.student.optim.warmup=0"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def on_prompts(experiment, folder, *extra):
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    own = [each for each in overrides(experiment, UNSCORED, *extra) if each not in DEMO_DATA]
    return [*own, "data=prompts", f"data.path={folder / 'prompts.txt'}", f"data.cache={folder / 'cache'}"]


@contextmanager
def counting(most=None):
    """Lists the samples that the teacher makes, and fails in the one after `most`."""
    made, sample = [], TeacherSamples._sample

    def counted(self, one, name):
        if len(made) == most:
            raise MemoryError
        made.append((name, sample(self, one, name)))
        return made[-1][1]

    with mock.patch.object(TeacherSamples, "_sample", counted):
        yield made


@pytest.mark.parametrize(
    ("experiment", "weights"), [("dcm", "wan"), slow("dcm", "history"), slow("rcm", "history"), slow("anyflow", "wan")]
)
def test_the_teacher_s_samples_are_made_once_and_survive_a_crash(experiment, weights, tmp_path):
    def line(name, *extra):
        (tmp_path / name).mkdir(exist_ok=True)
        return on_prompts(
            experiment, tmp_path / name, f"weights=starter:{weights}", "regime.samples_per_prompt=2", "steps=4", *extra
        )

    with counting() as made:
        command("run", *line("whole"), f"output_dir={tmp_path / 'whole/run'}")
        command("run", *line("whole", "seed=1"), f"output_dir={tmp_path / 'whole/other'}")
    assert sorted(name for name, _ in made) == [(prompt, 0, n) for prompt in sorted(PROMPTS) for n in range(2)]
    assert len({float(latents.sum()) for _, latents in made}) == 6

    with counting(3) as before, pytest.raises((MemoryError, SystemExit)):
        command("run", *line("parts", "checkpoint_every=1"), f"output_dir={tmp_path / 'parts/run'}")
    with counting() as after:
        command("run", f"resume={tmp_path / 'parts/run'}")
    assert len(before) == len(after) == 3
    assert_same_weights(tmp_path / "parts/run", tmp_path / "whole/run")


def test_the_student_is_given_samples_that_follow_their_prompts(tmp_path, caplog):
    seen, clean = [], regimes.DCMRegime.clean

    def noted(self, batch, draws):
        chunk = clean(self, batch, draws)
        seen.append(judge(self.codec.decode(chunk.latents), batch.captions).follows)
        return chunk

    with mock.patch.object(regimes.DCMRegime, "clean", noted):
        for steps in (1, 12):  # the poor samples of one step must not be taken for the others
            line = on_prompts("dcm", tmp_path, "steps=1", f"regime.teacher_sampler.steps={steps}")
            command("run", *line, f"output_dir={tmp_path / str(steps)}")
    assert not seen[0].any() and seen[1].all()
    assert len(list((tmp_path / "cache").glob(f"*/{KIND}/*"))) == 4
    assert "makes up to 2 samples, of 24 calls each" in caplog.text


@pytest.mark.slow
def test_a_dry_run_on_prompts_makes_no_samples(tmp_path, caplog):
    command("run", *on_prompts("dcm", tmp_path, "dry_run=true"))
    assert "Predicted peak memory" in caplog.text
    assert not (tmp_path / "cache").exists()


def ours(run, stock):
    regime = lv.load(run).cpu()
    with torch.no_grad():
        latents = next(regime.result.latents([stock["prompt"]], Replay(**stock["drawn"])))
        return (regime.codec.decode(latents)[0].movedim(0, -1) + 1) / 2


@pytest.mark.parametrize(
    ("experiment", "settings", "format"),
    [
        ("anyflow", [LORA], "lora"),
        slow("scm", ["regime/sampler=rcm", "regime.sampler.timesteps=[987.65,933.78,852.9,608.98]"], "diffusers"),
        slow("anyflow", [], "diffusers"),
        slow("anyflow", [LORA, "regime.sampler.steps=7", "regime.sampler.shift=2"], "diffusers"),
        slow("dcm", [], "diffusers"),
        slow("dcm", ["weights=starter:history"], "diffusers"),
        slow("rcm", [LORA], "lora"),
    ],
    ids=str,
)
def test_the_card_s_program_samples_as_we_do(experiment, settings, format, tmp_path):
    run = train(experiment, tmp_path / "run", *MOVED, *settings)
    stock = run_card(lv.load(run).export(format=format))
    assert_close(ours(run, stock), stock["pixels"][:9], 1e-3)


@pytest.mark.slow
def test_anyflow_s_lora_carries_a_fine_tune_of_the_time_embedder(tmp_path):
    fast = ["regime.transformer.optim.lr=0.01", "regime.transformer.optim.warmup=0"]
    tuned = train("wan_starter", tmp_path / "tuned", "weights=starter:wan", LORA, UNSCORED, *fast)
    run = train("anyflow", tmp_path / "run", *MOVED, LORA, f"weights={tuned}")
    stock = run_card(lv.load(run).export(format="lora"))
    assert_close(ours(run, stock), stock["pixels"], 1e-3)
    with pytest.raises(lv.UserError, match="no second time embedding"):
        lv.load(run).export(format="comfyui")


@pytest.mark.slow
def test_anyflow_takes_any_number_of_steps_here_and_in_its_stock_pipeline(tmp_path, refusal):
    regime = lv.load(train("anyflow", tmp_path / "run", *MOVED)).cpu()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder := regime.export())
    assert type(pipeline) is diffusers.AnyFlowPipeline
    settings, noise = (
        json.loads((folder / "sampling.json").read_text()),
        Draws((0, "generate"), [0]).normal(*regime.shape),
    )
    for steps in (1, 3, 16):
        stock = pipeline(PROMPTS[0], **settings | {"num_inference_steps": steps}, latents=noise).frames[0]
        frames = regime.generate(PROMPTS[0], steps=steps, seed=0).frames
        assert (frames - 255 * torch.from_numpy(stock)).abs().max() < 1
    again = train("anyflow", tmp_path / "again", f"weights={folder}", "teacher=starter:wan", "steps=0", UNSCORED)
    assert torch.equal(lv.load(again).generate(PROMPTS[0]).frames, regime.generate(PROMPTS[0]).frames)
    for experiment in ("dcm", "dmd"):  # their runs could not be exported
        line = overrides(experiment, f"weights={folder}", f"output_dir={tmp_path / experiment}")
        assert "only +experiment=anyflow" in refusal("run", *line)


@pytest.mark.parametrize("weights", ["wan", slow("history")])
def test_a_dcm_run_is_the_weights_of_dmd(weights, tmp_path):
    start = train("dcm", tmp_path / "dcm", *MOVED, f"weights=starter:{weights}")
    run = train("dmd", tmp_path / "dmd", f"weights={start}", UNSCORED)
    regime, before = (RunDir(each).read_config()["regime"] for each in (run, start))
    assert regime["teacher"]["weights"] == regime["critic"]["weights"] == f"starter:{weights}"
    assert (regime["sampler"], regime["history"]) == (before["sampler"], weights == "history")
    from_python = regimes.DMDRegime.from_pretrained(start, teacher=f"starter:{weights}")
    assert (from_python.sampler.timesteps, from_python.history) == ((1000, 500), weights == "history")


@pytest.mark.slow
def test_validation_at_other_steps_equals_that_of_a_run_with_those(tmp_path):
    line = ["steps=0", "regime.sampler.timesteps=[1000,750,500,250]", "regime.validation_steps=[4,1]"]
    scores = summary(train("dcm", tmp_path, *line))
    for name in ("follows_prompt", "diversity_ratio", "sharpness_ratio"):
        assert scores[f"val/{name}_at_4_before"] == scores[f"val/{name}_before"]
    assert scores["val/sharpness_ratio_at_1_before"] < scores["val/sharpness_ratio_before"]
    assert o.StepListSampler().with_steps(2).timesteps == (1000, 500)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [regimes.DCMRegime, regimes.SCMRegime, regimes.RCMRegime, regimes.AnyFlowRegime])
def test_from_pretrained_needs_only_the_weights(kind, tmp_path):
    regime = kind.from_pretrained("starter:wan", lora=o.Lora(rank=2))
    run = lv.fit(regime, data.DemoWorld(clips=2, validation_clips=2, batch_size=2), steps=1, output_dir=tmp_path)
    assert not regime.history and summary(run)["val/calls_teacher"] == 40
    assert any(value.any() for name, value in state(run).items() if "lora_B.student" in name)


def test_what_cannot_work_is_refused(tmp_path, refusal):
    for experiment, setting, expected in (
        ("dcm", ["weights=starter:pyramid"], "denoise in stages"),
        ("rcm", ["teacher=starter:pyramid", "weights=starter:history"], "denoise in stages"),
        ("dcm", ["weights=starter:history", "teacher=starter:wan"], "has not learnt history"),
        ("scm", ["regime.history=true"], "has not learnt history"),
        ("dcm", ["regime.samples_per_prompt=2"], "no effect on clips"),
        ("dcm", ["regime.teacher_steps=12"], "fewer than levels"),
        ("scm", [LORA, "+regime.student.frozen_dtype=bfloat16", "regime.scm.derivative=difference"], "rounding"),
        ("anyflow", ["weights=starter:history"], "without history"),
        ("anyflow", ["data.batch_size=1"], "only one"),
        ("anyflow", ["regime.critic=null"], "without a critic"),
    ):
        assert expected in refusal("run", *overrides(experiment, *setting), f"output_dir={tmp_path / experiment}")


@pytest.mark.slow
@pytest.mark.parametrize("name", variants.LAYOUTS)
def test_rcm_distils_each_published_layout_from_captioned_pictures(name, tmp_path):
    line = variants.distilling(name, getattr(layouts, name)(tmp_path / "base"))
    own = [
        "+experiment=rcm_1_3b",
        LORA,
        "regime.scm.warmup=0",
        "regime.ratio=2",
        *["text.length=16"] * (name == "ltx2"),
    ]
    command("run", *(each for each in line if not each.startswith(("+experiment", "lora", "regime.ratio"))), *own)
    run = tmp_path / "student"
    assert all(0 < row["train/tangent_norm"] < math.inf for row in logged(run))
    for role in ("student", "critic"):
        assert any(value.any() for key, value in state(run).items() if f"lora_B.{role}" in key)
    assert lv.load(run).generate("a cat", **variants.pictures(name, tmp_path)).frames.shape[1:] == (32, 64, 3)
