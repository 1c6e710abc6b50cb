"""Image removal from the outside: what it promises of pixels, and the weights and files that it takes."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import options as o
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.still_codec import StillCodec
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.data import ImageScenes, read_video
from lightning_video.media.video_out import to_frames
from lightning_video.methods.removal.image.diffusion import cosine_loss
from lightning_video.methods.removal.video.scenes import scene
from lightning_video.regimes import ImageRemovalRegime
from tests.made_footage import pattern
from tests.profiles.removal_image import PICTURES, SMALL, STOCK
from tests.tiny import command, overrides, state, summary, train
from tests.unit.test_batch_norm import SIZE
from tests.unit.test_batch_norm import STOCK as STOCK_SIZE

STARTER = "starter:removal_image"
PLAIN = {"input": PICTURES / "images" / "plain.png", "mask": PICTURES / "masks" / "plain.png"}


@pytest.fixture(scope="module")
def starter():
    return lv.load(STARTER)


@pytest.fixture(scope="module")
def kl(tmp_path_factory):
    """A random AutoencoderKL with the published stride and channels, saved as a .bin file."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=2, scaling_factor=0.13025)
    vae.save_pretrained((folder := tmp_path_factory.mktemp("kl")) / "vae", safe_serialization=False)
    return folder


def save(path, array):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(array).save(path)
    return path


def removed(regime, folder, picture, mask, **request):
    files = {"input": save(folder / "in.png", picture), "mask": save(folder / "mask.png", mask)}
    regime.result.write(regime.request(**files, **request), folder / "out.png")
    return np.array(Image.open(folder / "out.png"))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    kind=st.sampled_from(["box", "specks"]),
    dilation=st.integers(0, 9),
    compensate=st.booleans(),
    seed=st.integers(0, 999),
)
@example(size=(64, 64), kind="box", dilation=0, compensate=False, seed=1)
@example(size=(33, 70), kind="empty", dilation=8, compensate=True, seed=0)
@example(size=(70, 33), kind="full", dilation=8, compensate=True, seed=0)
@example(size=(1, 400), kind="specks", dilation=1, compensate=False, seed=0)
@example(size=(300, 411), kind="box", dilation=0, compensate=True, seed=2)
def test_the_outside_is_kept_and_the_inside_is_not_read(
    starter, tmp_path_factory, size, kind, dilation, compensate, seed
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("property")
    picture, mask = rng.integers(0, 256, (*size, 3), np.uint8), np.full(size, kind == "full")
    if kind == "box":
        mask[tuple(slice(a, b + 1) for a, b in (sorted(rng.integers(0, n, 2)) for n in size))] = True
    elif kind == "specks":
        mask[rng.integers(0, size[0], 3), rng.integers(0, size[1], 3)] = True
    request = {"dilation": dilation, "compensate": compensate, "steps": 2, "guidance": 1 + seed % 2}
    result = removed(starter, folder, picture, mask, **request)
    outside = ~np.lib.stride_tricks.sliding_window_view(np.pad(mask, dilation), (2 * dilation + 1,) * 2).any((2, 3))
    assert np.array_equal(result[outside], picture[outside])
    assert np.array_equal(result, picture) == (kind == "empty")
    other = np.where(mask[..., None], 255 - picture, picture)
    assert np.array_equal(removed(starter, folder, other, mask, **request), result)


@pytest.mark.parametrize("zoom", [1, 3])
def test_the_starter_removes_an_object_at_any_size(starter, tmp_path, zoom):
    gains = []
    for number in range(8):
        source, target, mask = scene("validation", number, world="discs")
        parts = to_frames(source)[0], to_frames(target)[0], mask[0]
        source, target, mask = (x[:, :56].numpy().repeat(zoom, 0).repeat(zoom, 1) for x in parts)
        fills = removed(starter, tmp_path, source, mask, dilation=zoom)[mask], source[~mask].mean(0)
        ours, mean = (np.square(fill - target[mask].astype(float)).mean() for fill in fills)
        gains.append(10 * np.log10(mean / ours))
    assert np.mean(gains) > 3


def test_each_setting_of_generate_has_an_effect(starter):
    changes = [
        {},
        {"seed": 1},
        {"steps": 3},
        {"guidance": 2},
        {"strength": 0.5},
        {"paste": "blur"},
        {"compensate": True},
    ]
    results = [starter.generate(**PLAIN | {"steps": 2} | change).frames.numpy().tobytes() for change in changes]
    assert len(set(results)) == len(changes)
    with pytest.raises(UserError, match="leaves none"):
        starter.generate(**PLAIN, steps=1, strength=0.99)


def test_pictures_of_several_sizes_keep_their_names_and_sizes(tmp_path, refusal):
    for name, size in (("b.png", (20, 30)), ("a.1.jpg", (41, 17))):
        save(tmp_path / "in" / name, np.zeros((*size, 3), np.uint8))
        save((tmp_path / "masks" / name).with_suffix(".png"), np.eye(*size, dtype=bool))
    line = ["generate", f"run={STARTER}", f"input={tmp_path}/in", f"mask={tmp_path}/masks", "steps=1"]
    command(*line, f"output={tmp_path}/out")
    sizes = {path.name: read_video(path).frames.shape[1:3] for path in (tmp_path / "out").iterdir()}
    assert sizes == {"b.png": (20, 30), "a.1.png": (41, 17)}
    (tmp_path / "masks" / "b.png").unlink()
    assert "in/b.png" in refusal(*line, f"output={tmp_path}/other")


def test_the_codecs_agree_with_their_stock_classes(kl):
    pixels, draws = scene("test", 0).source.movedim(1, 0), lambda: Draws(("codec",), [0])
    ours, wan = StillCodec(o.Codec()), FrozenCodec(o.Codec())
    torch.testing.assert_close(
        latents := ours.encode(pixels, draws()), wan.encode(pixels[:, :, None], draws())[:, :, 0]
    )
    torch.testing.assert_close(ours.decode(latents), wan.decode(latents[:, :, None])[:, :, 0])
    ours, stock = StillCodec(o.Codec(weights=kl)), AutoencoderKL.from_pretrained(kl / "vae").requires_grad_(False)
    posterior = stock.encode(pixels).latent_dist
    latents = posterior.mean + posterior.std * draws().like(posterior.mean)
    torch.testing.assert_close(ours.encode(pixels, draws()), 0.13025 * latents)
    torch.testing.assert_close(ours.decode(0.13025 * latents), stock.decode(latents).sample, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="not finite"):
        ours.encode(pixels * torch.nan, draws())


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
def test_sampling_agrees_with_diffusers(prediction):
    kind = {"noise": "epsilon", "velocity": "v_prediction"}[prediction]
    stock = DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, prediction_type=kind)
    stock.set_timesteps(5)
    schedule, x = o.NoiseSchedule(prediction=prediction), torch.randn(2, 4, 3, 3)
    ours = o.Ddim(steps=5, guidance=1)(lambda x, t, _: schedule.to_noise(x.sin(), x, t), x, None)
    clean, noise, times = torch.randn_like(x), x, torch.tensor([3, 800])
    for time in stock.timesteps:
        x = stock.step(x.sin(), time, x).prev_sample
    torch.testing.assert_close(ours, x, atol=1e-3, rtol=1e-3)
    expected = noise if prediction == "noise" else stock.get_velocity(clean, noise, times)
    torch.testing.assert_close(schedule.target(clean, noise, times), expected, atol=1e-4, rtol=0)


def test_offset_noise_timestep_range_and_cosine():
    schedule, draws = o.NoiseSchedule(offset=2, min_timestep=3, max_timestep=5), Draws(("noise",), range(200))
    assert set(schedule.timesteps(draws).tolist()) == {3, 4, 5}
    noise = schedule.noise(torch.empty(200, 4, 8, 8), draws)
    assert [noise.mean((2, 3)).var(1).mean().sqrt(), noise.std((2, 3)).mean()] == pytest.approx([2, 1], rel=0.1)
    assert [cosine_loss(scale * noise, noise) for scale in (3, -1)] == pytest.approx([0, 2], abs=1e-6)


def test_a_thin_hole_reaches_the_latent_mask_unless_it_is_read_as_published():
    hole = torch.zeros(1, 16, 16, dtype=torch.bool)
    hole[:, :, 1:8] = True
    for kind, cells in (("max", 2), ("nearest", 0)):
        regime = ImageRemovalRegime(student=o.Role(model=SIZE, optim=o.Optim()), latent_mask=kind)
        assert regime.condition(torch.zeros(1, 3, 16, 16), hole, Draws((0,), [0]))[:, 0].sum() == cells


def test_bare_state_dicts_load_strictly(tmp_path):
    def loaded(tensors):
        torch.save(tensors, tmp_path / "diffusion_pytorch_model.bin")
        (regime := ImageRemovalRegime(student=o.Role(model=SIZE, weights=tmp_path, optim=o.Optim()))).configure_model()
        return regime.networks.network("student").state_dict()

    whole = {name: value + 1 for name, value in SIZE.build().state_dict().items()}
    torch.testing.assert_close(dict(loaded(whole)), whole, atol=0, rtol=0)
    name = "diff_model.conv_in.bn1.running_var"
    for tensors, message in (
        ({key: value for key, value in whole.items() if key != name}, f"lack .*{name}"),
        (whole | {"extra": torch.zeros(1)}, "surplus"),
        (whole | {name: torch.zeros(2)}, r"is \[2\] in the weights"),
        ({"state_dict": whole}, "not a bare state dict"),
        (whole | {"object": tmp_path}, "more than tensors"),
    ):
        with pytest.raises(UserError, match=message):
            loaded(tensors)


def test_a_stock_folder_is_student_and_teacher_on_annotations(kl, tmp_path, refusal):
    base, rows = shutil.copytree(kl, tmp_path / "base"), tmp_path / "rows.jsonl"
    STOCK_SIZE.build().diff_model.save_pretrained(base / "unet")
    lines = [{"image": f"{number}.png", "prompt": "background"} for number in range(3)]
    for number in range(3):
        Image.fromarray(pattern(number)).save(rows.with_name(f"{number}.png"))
    rows.write_text("\n".join(map(json.dumps, lines)))
    line = ["+experiment=removal_image_226m", f"weights={base}", f"teacher={base}", f"codec.weights={base}"]
    line += [f"data.path={rows}", "data.size=32", "data.workers=0", "regime.sampler.steps=1", "trainer.accelerator=cpu"]
    command("run", *line, "steps=1", f"output_dir={(run := tmp_path / 'run')}")
    log = (run / "run.log").read_text()
    assert "no trained tokens" in log
    assert "1 is used" in log
    assert summary(run)["val/hole_psnr_teacher"] == summary(run)["val/hole_psnr_before"]
    assert (run / "train_jsons" / "rows.jsonl").read_bytes() == rows.read_bytes()
    rows.write_text(json.dumps(lines[0]))
    assert f"{len(lines) - 1} removed" in refusal("run", f"resume={run}")

    command("export", f"run={run}")
    stock = UNet2DConditionModel.from_pretrained(run / "export" / "stock_unet")
    tokens, sample = load_file(run / "export" / "tokens.safetensors")["weight"], torch.randn(1, 9, 4, 4)
    (ours,) = (
        lv.load(run).cpu().networks.call("student", sample=sample, timestep=torch.ones(1), foreground=torch.ones(1) < 0)
    )
    torch.testing.assert_close(stock(sample, 1, tokens[None, :10]).sample, ours)


def test_an_export_generates_what_its_run_does(starter, tmp_path):
    folder = starter.export(tmp_path / "export")
    opened = ImageRemovalRegime.from_pretrained(folder, folder, size=64)
    request = PLAIN | {"steps": 2, "guidance": 2, "dilation": 1}
    assert torch.equal(opened.generate(**request).frames, starter.generate(**request).frames)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([f"teacher={STARTER}", "regime.distillation.features.teacher=[0]"], "The teacher has 0: 32x4x4, 1: 64x4x4"),
        ([f"teacher={STARTER}", "regime.schedule.prediction=noise"], "set it to velocity"),
        (["regime.distillation.weight=1"], "without a teacher"),
        (["model.latent_channels=4"], "needs 17 to 8"),
        (["strategy=deepspeed"], "muon_moebius"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(extra, message, refusal):
    assert message in refusal("run", *overrides("removal_image", "dry_run=true", *extra))


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        [f"weights={STARTER}", "lora={rank:2}", f"teacher={STARTER}", "trainer.precision=bf16-mixed"],
        [f"weights={STARTER}", "regime.reset_unet=true", "regime.cosine=true", "regime.student.ema={decay:0.5}"],
        [*SMALL, f"teacher={STARTER}", "regime.distillation.features=null", "regime.accumulate=2"],
        [*STOCK, "regime.perceptual={weight:1}"],
    ],
)
def test_variants_train_and_generate(extra, tmp_path):
    run = train("removal_image", tmp_path, *extra)
    assert all(value.isfinite().all() for value in state(run).values())
    assert summary(run)["val/hole_psnr"] != summary(run)["val/hole_psnr_before"]
    assert lv.load(run).generate(**PLAIN).frames.shape == (1, 48, 64, 3)


@pytest.mark.slow
def test_a_file_of_the_published_size_loads_and_fills_a_hole(kl, tmp_path):
    torch.save(o.Moebius().build().state_dict(), tmp_path / "diffusion_pytorch_model.bin")
    regime = ImageRemovalRegime.from_pretrained(tmp_path, kl, size=64)
    assert regime.task == {"prediction": "noise", "latent_mask": "nearest", "foreground": True}
    assert not torch.equal(regime.generate(**PLAIN, steps=1).frames, read_video(PLAIN["input"]).frames)


def test_scenes_differ_by_seed_and_from_the_held_out_ones():
    data = ImageScenes(foreground=0)
    first, second = (data.datasets(type("Seeded", (), {"seed": seed}))[0][0].target for seed in (0, 1))
    assert not torch.equal(first, second)
    assert not torch.equal(first, data.validation_sample(0).target)
