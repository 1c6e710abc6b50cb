"""LDR's network and distances, against closed forms and a plain formulation that shares no work."""

import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from lightning_video import options as o
from lightning_video.core.errors import UserError
from lightning_video.engine.stepping import Figure
from lightning_video.methods.ldr.image_distance import Distance, VggFeatures
from lightning_video.methods.ldr.keypoints import Motion, roll_out
from lightning_video.methods.ldr.phyworld import resized, to_pixels
from lightning_video.methods.ldr.simulator import draw_scene, paint, simulate
from tests.methods.ldr.tiny import VGG_CONVOLUTIONS, batch_of, built, sized, vgg_tensors

MEAN, STD = torch.tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], dtype=torch.float64)[..., None, None]


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vgg")
    save_file(tensors := vgg_tensors(), folder / "model.safetensors")
    return folder, tensors


def plain_vgg(tensors, x):
    found = []
    for index in VGG_CONVOLUTIONS:
        x = F.max_pool2d(x, 2) if index in (5, 10, 19, 28) else x
        x = F.conv2d(x, *(tensors[f"features.{index}.{name}"].to(x) for name in ("weight", "bias")), padding=1).relu()
        found += [x] if index in (0, 5, 10, 19, 28) else []
        if index == 28:
            return found


def plain_distance(a, b, levels, features):
    """Of `[N, 3, S, S]`, with a full 2-D blur of both."""
    total = 0
    for n in (2**level for level in range(levels)):
        pair = [(x.clamp(-1, 1) + 1) / 2 for x in (a, b)]
        if n > 1:
            taps = torch.exp(-((torch.arange(4 * n - 3).to(a) - 2 * (n - 1)) ** 2) / (2 * ((n - 1) / 2) ** 2))
            kernel = (torch.outer(taps, taps) / taps.sum() ** 2).expand(3, 1, -1, -1)
            pair = [F.conv2d(x, kernel, padding="same", groups=3)[..., ::n, ::n] for x in pair]
        total += sum((x - y).abs().mean() for x, y in zip(*map(features, pair), strict=True))
    return total


def plain_render(network, frame, pose, target):
    """One frame, from nothing but the source picture `[1, 3, S, S]` and two poses."""
    source, cells, generator = (frame + 1) / 2, network.config.grid, network.generator
    motion = Motion(pose[None], target[None, None], cells)
    flows, visible = motion.flows()[0, 0], motion.visible()

    def warp(x, flow):
        flow = F.interpolate(flow, x.shape[-2:], mode="bilinear").movedim(1, -1)
        return F.grid_sample(x, flow, padding_mode="border", align_corners=True)

    small = F.interpolate(source, cells, mode="bilinear")
    channels = [x for k, flow in enumerate(flows) for x in (motion.heat()[0, :, k], warp(small, flow[None]))]
    flow = (network.blend(torch.cat(channels, 1)).softmax(1)[0, :, None] * flows).sum(0)[None]

    def mix(f, h):
        seen = F.interpolate(visible, f.shape[-2:], mode="bilinear")
        return seen * warp(f, flow) + (1 - seen) * h

    f2 = generator.down[2](f1 := generator.down[1](f0 := generator.down[0](source)))
    h = generator.up[1](mix(f1, generator.up[0](mix(f2, generator.residuals(mix(f2, 0))))))
    return 2 * mix(source, generator.head(mix(f0, h)).sigmoid()) - 1


def total(losses):
    return sum(loss for loss in losses.values() if not isinstance(loss, Figure))


def plain_loss(network, clip, horizon, distance):
    """Of one clip `[T, 3, S, S]`."""
    encoded, rolled, *_ = network(clip.transpose(0, 1)[None], horizon)
    encoded, rolled = encoded[0], rolled[0]
    ahead, rebuilt = (
        torch.cat([plain_render(network, clip[2:3], encoded[2], pose) for pose in poses]) for poses in (rolled, encoded)
    )
    latent = (rolled - encoded[3 : 3 + horizon].detach()).square().mean()
    return distance(ahead, clip[3 : 3 + horizon]) + distance(rebuilt, clip) + 0.5 * latent


@pytest.mark.parametrize(
    "case",
    [("ldr_tiny", 32, 8, 2, 0), ("ldr_tiny", 16, 5, 1, 1), pytest.param(("ldr", 128, 4, 1, 4), marks=pytest.mark.slow)],
    ids=["pixel", "vgg", "published"],
)
def test_shared_work_changes_no_gradient(case, vgg, monkeypatch):
    """In float64, where no rounding flips a ReLU or the sign of a difference."""
    (name, size, frames, clips, vgg_levels), (folder, tensors) = case, vgg
    kind = o.VggPyramid(weights=folder, levels=vgg_levels) if vgg_levels else o.PixelPyramid()
    regime = built(sized(name, grid=size // 2), kind, frames=frames, full_horizon_at=100)
    network = regime.networks.network("predictor").double()
    torch.manual_seed(0)
    for parameter in network.parameters():  # so that nothing is hidden behind a layer of zeros
        parameter.data += 0.02 * torch.randn_like(parameter)
    network.encoder[-1].weight.data *= 8  # narrow keypoints that move, and so leave holes
    if vgg_levels:
        regime.distance.network.double()
    monkeypatch.setattr("lightning_video.methods.ldr.regime.to_pixels", lambda x: to_pixels(x).double())
    video = torch.randint(256, (clips, frames, size, size, 3), dtype=torch.uint8)

    def features(x):
        return plain_vgg(tensors, (x - MEAN) / STD) if vgg_levels else [x]

    ours = total(regime.losses(batch_of(video), "predictor", None))
    plain = sum(
        plain_loss(network, clip, min(4, frames - 3), lambda a, b: plain_distance(a, b, kind.levels, features)) / clips
        for clip in to_pixels(video).double().transpose(1, 2)
    )
    assert ours.item() == pytest.approx(plain.item(), rel=1e-12)
    found, expected = (torch.autograd.grad(loss, list(network.parameters())) for loss in (ours, plain))
    assert all(gradient.any() for gradient in expected)
    difference = torch.cat([(a - b).flatten() for a, b in zip(found, expected, strict=True)]).norm()
    print(f"gradients differ by {difference / torch.nn.utils.get_total_norm(expected):.1e} of their norm")
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def test_the_published_size_and_its_cost(monkeypatch):
    monkeypatch.setattr("torch.autocast", lambda *_, enabled: nullcontext())  # it knows no meta device
    assert sized("ldr") == o.LDR()
    regime = built(o.LDR(), o.VggPyramid()).to("meta")
    assert sum(p.numel() for p in regime.parameters()) == 4_093_337
    with torch.device("meta"):
        regime.distance.network = VggFeatures().requires_grad_(False)
    frames = torch.empty(1, 32, 128, 128, 3, dtype=torch.uint8, device="meta")
    with FlopCounterMode(display=False) as training:
        sum(filter(torch.is_tensor, regime.losses(batch_of(frames), "predictor", None).values())).backward()
    with FlopCounterMode(display=False) as inference:
        regime.networks.call("predictor", pixels=to_pixels(frames[:, :3]), horizon=29)
    counts = [counter.get_total_flops() / 1e9 for counter in (training, inference)]
    print("GFLOP for a clip: {:.0f} to train, {:.0f} to predict".format(*counts))
    assert 3500 < counts[0] <= 3550
    assert counts[1] < 166


def test_the_correction_is_not_added_to_the_acceleration():
    given = torch.tensor([0.0, 0.1, 0.5]).view(1, 3, 1, 1).expand(-1, -1, 1, 3)
    rolled = roll_out(given, 6, torch.tensor(0.4), lambda state: torch.tensor(0.01))
    n, acceleration = torch.arange(1, 7), 0.3**3 / (0.3**2 + 0.4**2)
    torch.testing.assert_close(rolled[0, :, 0, 0], 0.5 + 0.4 * n + (acceleration + 0.01) * n * (n + 1) / 2)


def test_without_motion_the_source_comes_back():
    network, frame = sized("ldr_tiny").build(), torch.rand(1, 3, 16, 16) * 2 - 1
    pose = torch.rand(1, 4, 3)
    pixels, background = network.render(frame, pose, pose[:, None])
    torch.testing.assert_close(pixels[:, :, 0], frame, atol=1e-5, rtol=0)
    torch.testing.assert_close(background, torch.full_like(background, 1 / 5))
    with pytest.raises(UserError, match="3 frames, but 2"):
        network(torch.zeros(1, 3, 2, 16, 16), 1)


def test_mixed_precision_keeps_the_geometry_in_fp32():
    regime = built(sized("ldr_tiny"), frames=6)
    frames = resized(paint(simulate(draw_scene("uniform", True, 6, 0), 6)), 32)[None]
    exact = regime.losses(batch_of(frames), "predictor", None)
    with torch.autocast("cpu", torch.bfloat16):
        losses = regime.losses(batch_of(frames), "predictor", None)
        result = regime.networks.call("predictor", pixels=to_pixels(frames), horizon=2)
    total(losses).backward()
    assert {x.dtype for x in result} == {torch.float32}
    assert losses["rollout"].item() == pytest.approx(exact["rollout"].item(), rel=0.05)


def test_vgg_loads_from_each_kind_of_place(vgg, tmp_path, monkeypatch):
    (folder, tensors), x = vgg, torch.randn(1, 3, 16, 16)
    torch.save(tensors, tmp_path / "vgg19.pth", _use_new_zipfile_serialization=False)
    cached, commit = tmp_path / "models--timm--vgg19.tv_in1k", "0" * 40
    for part in ("refs", "snapshots"):
        (cached / part).mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    (cached / "snapshots" / commit).symlink_to(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    kinds = [o.VggPyramid(weights=at) for at in (folder, folder / "model.safetensors", tmp_path / "vgg19.pth")]
    for kind in (*kinds, o.VggPyramid()):
        torch.testing.assert_close(Distance(kind).network(x), plain_vgg(tensors, x))


def test_weights_that_are_not_vgg_are_refused(vgg, tmp_path):
    save_file({"features.0.weight": vgg[1]["features.0.weight"]}, tmp_path / "part.safetensors")
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pth")
    (tmp_path / "page.pth").write_text("<html>")
    (tmp_path / "empty.safetensors").touch()
    for name, cause in {
        "part.safetensors": "no features.0.bias",
        "pickled.pth": "no file of tensors",
        "page.pth": "damaged",
        "empty.safetensors": "damaged",
        "absent.pth": "does not exist",
        "": "model.safetensors is missing",
    }.items():
        with pytest.raises(UserError, match=cause):
            o.VggPyramid(weights=tmp_path / name).load()


def test_resnet_compares_the_stem_and_every_stage(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    stock = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)).eval()
    stock.save_pretrained(tmp_path)
    a, b = (torch.rand(2, 1, 3, 2, 32, 32) * 2 - 1).unbind()

    def features(x):
        found = [stock.resnet.embedder(((x - MEAN) / STD).float())]
        for stage in stock.resnet.encoder.stages:
            found.append(stage(found[-1]))
        return found

    (ours,) = Distance(o.ResNetPyramid(weights=tmp_path, levels=2))(b, (a, slice(None)))
    torch.testing.assert_close(ours, plain_distance(a[0].transpose(0, 1), b[0].transpose(0, 1), 2, features))

    config = json.loads((tmp_path / "config.json").read_text())
    for change, cause in (({"depths": [2] * 4}, "lacks encoder"), ({"model_type": "vit"}, "another model")):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=cause):
            o.ResNetPyramid(weights=tmp_path).load()
