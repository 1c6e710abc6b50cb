"""What is LTX-2's own. test_backbones.py compares its maths with stock's, and test_variants.py runs its commands."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lightning_video as lv
from lightning_video import data
from lightning_video import options as o
from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.backbones.text import FrozenText
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.buckets import chunking
from lightning_video.media.video_out import write_video
from lightning_video.methods.prompt_request import Sampling
from lightning_video.regimes import HistoryRegime
from tests import layouts, variants
from tests.contracts.stock_sampling import run_card
from tests.lean import assert_close
from tests.reference.loading import Replay
from tests.tiny import assert_same_weights, command

NO_SCORES = "data.validation=0"
FAST = ["regime.transformer.optim.lr=0.05", "regime.transformer.optim.warmup=0"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return layouts.ltx2(tmp_path_factory.mktemp("ltx2") / "base")


def tuned(base, folder, *extra):
    command("run", *variants.tuning("ltx2", base.parent, NO_SCORES, *FAST, *extra, f"output_dir={folder}"))
    return folder


def changed(base, weights):
    before, after = (open_weights(str(each), "transformer").tensors for each in (base, weights))
    assert before.keys() == after.keys()
    return {name for name in before if not before[name]().equal(after[name]())}


def read_by_the_video(base):
    """The tensors that get a gradient from the video of the stock network, when it is cut off from the sound."""
    regime = HistoryRegime.from_pretrained(base)
    network = regime.roles["transformer"].architecture("transformer").build()
    sound = {"audio_hidden_states": torch.randn(1, 1, 4), "audio_encoder_hidden_states": torch.randn(1, 4, 32)}
    shape = {"num_frames": 2, "height": 1, "width": 2, "audio_num_frames": 1, "isolate_modalities": True}
    video = {"hidden_states": torch.randn(1, 4, 8), "encoder_hidden_states": torch.randn(1, 4, 32)}
    network(**video, **sound, **shape, timestep=torch.ones(1)).sample.sum().backward()
    return {name for name, parameter in network.named_parameters() if parameter.grad is not None}


def test_full_training_changes_all_of_the_video_and_none_of_the_sound(base, tmp_path):
    decay = ["regime.transformer.optim.weight_decay=0.1", "regime.transformer.ema={decay:0.5}"]
    run = tuned(base, tmp_path / "run", "lora=null", *decay)
    assert changed(base, lv.load(run).export()) == read_by_the_video(base)


@pytest.mark.slow
def test_a_lora_whose_names_also_fit_the_sound_leaves_it_alone(base, tmp_path):
    run = tuned(base, tmp_path, "lora.targets=[to_q]", "+lora.full=[norm_k]", "regime.transformer.optim.weight_decay=1")
    layers = [f"transformer_blocks.{block}.attn{number}" for block in (0, 1) for number in (1, 2)]
    assert changed(base, run) == {f"{layer}.{name}.weight" for layer in layers for name in ("to_q", "norm_k")}


def test_the_default_lora_is_on_the_ten_linear_layers_of_each_block_s_video(base):
    role = HistoryRegime.from_pretrained(base).roles["transformer"]
    backbone, network = backbone_of(read_config(str(base), "transformer")), role.architecture("transformer").build()
    layers = backbone.adapted(o.Lora(), network)
    assert len(layers) == 20 and {layer.split(".")[2] for layer in layers} == {"attn1", "attn2", "ff"}


@pytest.mark.slow
def test_the_wan_experiment_takes_its_settings_from_the_weights(base, tmp_path):
    """A clip of 22 frames is shorter than a chunk, and is cut to 17."""
    write_video(tmp_path / "a.mp4", torch.zeros(22, 32, 64, 3, dtype=torch.uint8), 24)
    (tmp_path / "a.txt").write_text("a cat")
    line = [f"weights={base}", f"data.path={tmp_path}", "data.size=[32,64]", "steps=1", NO_SCORES, *variants.ON_CPU]
    command(
        "run", "+experiment=wan", *line, "samples=null", f"data.cache={tmp_path}/cache", f"output_dir={tmp_path}/run"
    )
    config = RunDir(tmp_path / "run").read_config()
    regime, sampler = config["regime"], config["regime"]["sampler"]
    assert (config["data"]["fps"], regime["text"]["length"], regime["window"]["chunk"]) == (24, 1024, 16)
    assert (sampler["steps"], sampler["guidance"], sampler["solver_settings"]) == (30, 3, {"shift_terminal": 0.1})
    assert "lip sync" in regime["text"]["negative"] and sampler["shift"] == regime["schedule"]["shift"]
    shapes = {value.shape[2] for file in tmp_path.glob("cache/*/latents/*") for value in load_file(file).values()}
    assert shapes == {1, 3} and chunking(22, 49, True, 24, 8) == (1, 17)


def test_the_shift_counts_every_latent_and_has_no_cap(base):
    """121 frames of 512x768 are 6144 tokens."""
    sigma = HistoryRegime.from_pretrained(base).schedule.sigma(torch.tensor([0.5]), (8, 16, 16, 24))
    assert float(sigma.logit()) == pytest.approx(0.95 + 1.1 * (6144 - 1024) / 3072)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["diffusers", "lora", "comfyui"])
def test_the_card_s_program_samples_as_we_do(format, base, tmp_path):
    exact = ["regime.transformer.frozen_dtype=float32", "data.fps=23.976", "lora.targets=[all-linear]"]
    regime = lv.load(tuned(base, tmp_path / "run", *exact))
    folder = regime.export(tmp_path / format, format)
    (folder / "base").symlink_to(base)
    stock, card = run_card(folder), (folder / "README.md").read_text()
    noise = torch.randn(1, *regime.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        pixels = regime.codec.decode(next(regime.result.latents([stock["prompt"]], Replay(normal=[noise]))))
    assert_close((pixels[0].permute(1, 2, 3, 0) / 2 + 0.5).clamp(0, 1), stock["pixels"], tolerance=1e-4)
    assert "image_crf=0" in card and "ModelSamplingSD3" not in card
    if format == "comfyui":
        names = load_file(folder / "lora_comfyui.safetensors").keys()
        assert {
            f"diffusion_model.{name}.lora_A.weight" for name in ("patchify_proj", "transformer_blocks.0.attn1.to_q")
        } < names
    if format == "diffusers":
        for part in ("connectors", "audio_vae", "vocoder"):
            assert all(
                file.read_bytes() == (folder / part / file.name).read_bytes() for file in (base / part).iterdir()
            )
        assert HistoryRegime.from_pretrained(folder).window.chunk == 2


@pytest.mark.slow
def test_offloading_changes_no_value_in_float8_either(base, tmp_path):
    narrow = ["regime.transformer.frozen_dtype=float8", "data.validation=0.3"]
    runs = [tuned(base, tmp_path / each, *narrow, f"regime.transformer.offload={each}") for each in ("true", "false")]
    assert_same_weights(*runs)
    assert changed(base, runs[0])


@pytest.mark.slow
def test_a_discriminator_reads_its_blocks(base, tmp_path):
    line = [f"weights={base}", f"data.path={variants.clips(base.parent, 'ltx2')}", "data=folder", "text.length=16"]
    line += ["regime.teacher_sampler.steps=2", "regime.ratio=1", "regime.gan={blocks:[1],start:0,width:32}", NO_SCORES]
    command("run", "+experiment=wan_dmd", *variants.SMALL, *variants.ON_CPU, *line, f"output_dir={tmp_path}")
    assert "sigmas" in json.loads((lv.load(tmp_path).export(format="lora") / "sampling.json").read_text())


@pytest.mark.parametrize("text", ["", " a ball "])
@pytest.mark.parametrize("layout", [layouts.ltx2, pytest.param(layouts.ltx25, marks=pytest.mark.slow)])
def test_the_rows_are_stock_s_although_gemma_sees_no_padding(layout, text, base, tmp_path):
    folder = base if layout is layouts.ltx2 else layout(tmp_path)
    stock = layouts.d.LTX2Pipeline.from_pretrained(folder)
    with torch.no_grad():
        expected = stock.connectors(*stock.encode_prompt(text, None, False, max_sequence_length=64)[:2])[0][0]
    assert_close(FrozenText(o.TextEncoder(weights=folder, length=64)).encode(text)[0], expected)


def test_a_decoder_that_reflects_gets_no_side_of_one_latent(base, tmp_path):
    layouts.ltx2_vae().save_pretrained(tmp_path)
    regime = HistoryRegime.from_pretrained(base, codec=o.Codec(weights=tmp_path))
    with pytest.raises(UserError, match="32x64 is too small for this VAE; use sides of 64 or more"):
        regime.check(data.VideoFolder(variants.clips(tmp_path, "ltx2"), size=(32, 64)))
    regime.check(data.VideoFolder(tmp_path / "clips", size=(64, 64)))
    Image.new("RGB", (160, 40)).save(tmp_path / "wide.png")
    assert regime.result.picture(tmp_path / "wide.png", None, 9, Sampling()).latents.shape[-2:] == (2, 4)


@pytest.mark.slow
def test_a_decoder_that_reflects_and_takes_a_noise_level_works_in_tiles(tmp_path):
    """Tiles that start every three latents would leave a last one of a single latent."""
    layouts.ltx2_vae(timestep_conditioning=True).save_pretrained(tmp_path)
    codec = FrozenCodec(o.Codec(weights=tmp_path, tile=128))
    assert codec.tiling(320, 192) and codec.decode(torch.randn(1, 8, 1, 10, 6)).shape == (1, 3, 1, 320, 192)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("text.length=18", "multiple of 4"),
        ("lora.targets=[audio_attn1]", "audio_attn1"),
        ("regime.sampler.solver=unipc", "solver=euler"),
        ("regime.sampler.steps=1", "shift_terminal"),
        ("regime.history=true", "cannot be given history"),
        ("+regime.transformer.compile=true", "lean pass"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(base, setting, words, refusal, tmp_path):
    assert words in refusal("run", *variants.tuning("ltx2", base.parent, setting, f"output_dir={tmp_path}"))


@pytest.mark.slow
@pytest.mark.parametrize(("experiment", "words"), [("autoencoder", "cannot train"), ("removal", "removal needs")])
def test_the_regimes_that_are_built_on_wan_refuse_it(base, experiment, words, refusal, tmp_path):
    assert words in refusal("run", f"+experiment={experiment}", f"weights={base}", f"output_dir={tmp_path}")
