"""The small Wan model follows prompts in the stock pipeline, and learns to use a picture and to split into experts."""

import json

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from torch.nn import functional as F
from torch.utils.data import default_collate

import lightning_video as lv
from lightning_video import data
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.metrics import FollowsPrompt
from lightning_video.scoring.ball import FollowsPicture
from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
PROMPTS = list(CAPTIONS) * 8


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return lv.load("starter:wan").export(tmp_path_factory.mktemp("wan"))


def share_in_stock(pipeline, folder):
    settings, generator = json.loads((folder / "sampling.json").read_text()), torch.Generator().manual_seed(0)
    pipeline.set_progress_bar_config(disable=True)
    frames = pipeline(PROMPTS, **settings, generator=generator, output_type="pt").frames
    return float(FollowsPrompt()(2 * frames.transpose(1, 2) - 1, PROMPTS))


def tuned(pipeline, folder, steps):
    """All weights train, from those of the starter, which has never been shown a picture."""
    pipeline.save_pretrained(folder / "base")
    settings = [f"weights={folder / 'base'}", f"steps={steps}", "data.clips=480", "text.length=16", "text.negative=''"]
    settings += ["regime.window.chunk=3", f"regime.transformer.optim.decay={{start:{steps // 3},end:{steps}}}"]
    command("run", "+experiment=wan_starter", *settings, f"output_dir={folder / 'run'}")
    return folder / "run"


def test_the_starter_follows_prompts_in_the_stock_pipeline(exported):
    share = share_in_stock(WanPipeline.from_pretrained(exported), exported)
    print(f"starter:wan follows {share:.1%} of {len(PROMPTS)} prompts in WanPipeline")
    assert share >= 0.95


@torch.no_grad()
@pytest.mark.parametrize("kind", ["channels", "first_frame"])
def test_a_picture_is_learnt(kind, exported, tmp_path):
    pipeline = WanPipeline.from_pretrained(exported, expand_timesteps=kind == "first_frame")
    if kind == "channels":
        state = pipeline.transformer.state_dict()
        state["patch_embedding.weight"] = F.pad(state["patch_embedding.weight"], (0, 0) * 3 + (0, 12))
        pipeline.transformer = WanTransformer3DModel.from_config(pipeline.transformer.config, in_channels=20)
        pipeline.transformer.load_state_dict(state)
    with torch.enable_grad():
        run = tuned(pipeline, tmp_path, steps=600)

    regime, world = lv.load(run).cpu(), data.DemoWorld()
    truth = torch.stack([clip.render(9) for clip in world.validation])
    captions, shares = [clip.caption for clip in world.validation], {}
    text, negative = (
        default_collate([regime.result.embedded(c).sliced(0) for c in each]) for each in (captions, [""] * 96)
    )
    shown = regime.pictures.encode(truth[:, :, 0], None, 9)
    hidden = shown._replace(latents=0 * shown.latents, present=~shown.present)
    for name, picture in (("with", shown), ("without", hidden)):
        (latents,) = regime.chunks("transformer", regime.sampler, picture, text, negative, Draws((0,), range(96)))
        video = regime.codec.decode(latents)
        shares[name] = float(FollowsPicture()(video, captions, truth))
    print(f"{kind}: follows the picture {shares}, and in validation {summary(run)['val/follows_picture']}")
    assert shares["with"] >= 0.9 and shares["without"] <= 0.1
    if kind == "first_frame":
        print(f"from text alone it follows {(share := FollowsPrompt()(video, captions)):.1%} of prompts")
        assert share >= 0.8


def test_two_experts_follow_prompts_together_and_not_when_swapped(tmp_path):
    """From random weights: experts that begin as one trained model can each stand in for the other."""
    settings = ["model.boundary_ratio=0.875", "steps=1800", "regime.transformer.optim.decay={start:600,end:1800}"]
    command("run", "+experiment=wan_starter", *settings, f"output_dir={(run := tmp_path / 'run')}")
    pipeline = WanPipeline.from_pretrained(folder := lv.load(run).export())
    together = share_in_stock(pipeline, folder)
    pipeline.transformer, pipeline.transformer_2 = pipeline.transformer_2, pipeline.transformer
    swapped = share_in_stock(pipeline, folder)
    print(f"two experts follow {together:.1%} of prompts, and {swapped:.1%} when swapped")
    assert together >= 0.9 and swapped <= 0.5
