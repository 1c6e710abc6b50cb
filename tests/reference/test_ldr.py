"""LDR against values computed by its original implementation."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from lightning_video.methods.ldr.image_distance import Distance, pyramid
from lightning_video.methods.ldr.keypoints import Motion, horizon_at, soft_argmax
from lightning_video.methods.ldr.metrics import tracks
from lightning_video.methods.ldr.phyworld import resized, to_pixels, truth_of
from lightning_video.methods.ldr.phyworld_file import PhyWorldFile, read_split
from lightning_video.methods.ldr.views import error_map
from lightning_video.metrics import PositionError, RadiusError
from lightning_video.options import LDR, PixelPyramid
from tests.methods.ldr.tiny import PHYWORLD, batch_of, built, discs
from tests.reference.loading import close


def pattern(shape, a):
    n = torch.arange(math.prod(shape))
    return (2 * ((a * n * n + 7 * n) % 1009).double() / 1008 - 1).float().view(shape)


def motion_of(case):
    return Motion(torch.tensor([case["source"]]), torch.tensor([[case["target"]]]), case["R"])


class Fixed(nn.Module):
    """Stands in for a part of the network: keeps its inputs, and returns `result` of them."""

    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, *inputs):
        self.inputs = inputs
        return self.result(*inputs)


def test_soft_argmax(values):
    close(soft_argmax(torch.tensor(values["soft_argmax"]["heatmaps"])), values["soft_argmax"]["latent"])


@pytest.mark.cases("ldr", "rollout")
def test_rollout(case, monkeypatch):
    given, width = torch.tensor(case["cond"]), len(case["layers"][0]["bias"])
    sizes = {"keypoints": given.shape[1], "grid": 16, "correction_width": width}
    network = LDR(**sizes, bound=case["bound"], kappa=case["kappa"]).build()
    for layer, weights in zip(network.correction[::2], case["layers"], strict=True):
        layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    monkeypatch.setattr("lightning_video.methods.ldr.network.soft_argmax", lambda logits: given)
    close(network(torch.zeros(1, 3, 3, 16, 16), case["steps"]).rolled, case["latents"])


def test_flow(values):
    case = values["flow"]
    motion = motion_of(case)
    close(motion.flows().movedim(3, -1), case["sparse"])
    close(motion.heat(), case["heat"])

    network = LDR(keypoints=len(case["source"]), grid=case["R"], blend_down=[8], blend_up=[8]).build()
    network.blend = Fixed(lambda x: torch.tensor([case["logits"]]))
    generator = network.generator
    network.generator = Fixed(lambda source, flow, visible: generator(source, flow, torch.ones_like(visible)))
    image = pattern(case["image"]["shape"], case["image"]["pattern"])[None]
    pixels, _ = network.render(image, torch.tensor([case["source"]]), torch.tensor([[case["target"]]]))
    close(network.blend.inputs[0], case["mask_input"])
    close(network.generator.inputs[1].movedim(1, -1), case["dense"])
    close((pixels + 1) / 2, case["warped_image"])


@pytest.mark.cases("ldr", "occlusion")
def test_occlusion(case):
    close(motion_of(case).mass(), case["mass"])
    close(motion_of(case).visible(), case["visible"])


def test_pyramid(values):
    case = values["pyramid"]
    truth, guess = pattern(case["shape"], case["pattern"]), 1.2 * pattern(case["shape"], case["pattern"] + 1)
    levels = list(pyramid((truth + 1) / 2, 4))
    for scale, expected in case["levels"].items():
        close(levels[round(-math.log2(float(scale)))], expected)
    (loss,) = Distance(PixelPyramid())(truth[None, :, None], (guess[None, :, None], slice(None)))
    close(loss, case["pixel_loss"])


@pytest.mark.cases("ldr", "curriculum")
def test_curriculum(case):
    assert [horizon_at(step, case["full_at"], case["n_pred"]) for step in case["steps"]] == case["horizon"]


@torch.no_grad()
def test_model(values):
    case = values["model"]
    size = LDR(
        keypoints=case["K"],
        grid=case["R"],
        correction_width=case["mlp_width"],
        bound=case["bound"],
        kappa=case["kappa"],
    )
    frames = discs(case["discs"], case["size"])[None]
    regime = built(size, frames=frames.shape[1], latent_weight=1)
    network = regime.networks.network("predictor")
    assert sum(p.numel() for p in network.parameters()) == case["parameters"]
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.copy_(pattern(layer.weight.shape, case["pattern"]) * math.sqrt(3 / layer.weight[0].numel()))
            layer.bias.copy_(0.1 * pattern(layer.bias.shape, case["pattern"]))
    result = network(to_pixels(frames), case["horizon"])
    close(result.encoded, case["encoded"], atol=1e-3)
    close(result.rolled, case["rolled"], atol=1e-3)
    close(result.pixels[0, 1, -1], case["last_frame_green"], atol=1e-3)
    losses = regime.losses(batch_of(frames), "predictor", None)
    for ours, theirs in {"rollout": "loss_roll", "reconstruction": "loss_ae", "latent": "loss_latent"}.items():
        close(losses[ours], case[theirs], atol=1e-3)


def scores(video, truth, inside):
    return {k: float(v) for kind in (PositionError, RadiusError) for k, v in kind()(video, truth, inside).items()}


@pytest.mark.cases("ldr", "metric")
def test_metric(case):
    task = {2: "uniform", 3: "looming", 4: "collision"}[len(case["init"])]
    truth = default_collate([truth_of(task, case["init"], case["positions"], case.get("radii"))])
    video = to_pixels(discs(case["discs"], case["size"]))[None]
    found, (track,) = scores(video, truth, torch.tensor([True])), tracks(video, truth)
    for name in ("pos", "rad", "pos_full", "rad_post"):
        assert found.get(f"id_{name}") == pytest.approx(case.get(name), abs=1e-5), name
    assert (found["id_pos_undefined"], found["id_rad_undefined"]) == (case["pos"] is None, case["rad"] is None)
    assert len(track.scored()) == case["scored_frames"]
    assert task != "collision" or track.contact() == case["contact"]


def test_error_map(values):
    case = values["error_map"]
    close(error_map(*(torch.tensor(case[name]).byte() for name in ("truth", "prediction"))), case["colour"], atol=1)


@pytest.mark.cases("ldr", "sample", "scores")
def test_sample(case, values, request):
    beside = Path(request.config.getoption("--reference-dir")).parent / "samples" / "phyworld"
    folder = beside if beside.is_dir() else PHYWORLD
    file, shard = PhyWorldFile(folder / "sample.hdf5"), case["group"]
    task, entries = (
        values["sample"]["groups"][shard],
        [e for e in read_split(folder / "sample.json") if e.shard == shard],
    )
    file.check(task, 32, [shard])
    frames, truth = default_collate([file.clip(task, shard, entry.row, 32) for entry in entries])
    video = to_pixels(torch.stack([resized(clip, case["size"]) for clip in frames]))
    if case["predictor"] == "copy_last":
        video[:, :, 3:] = video[:, :, 2:3]
    found = scores(video, truth, torch.tensor([entry.in_distribution for entry in entries]))
    for name in case.keys() - {"group", "size", "predictor"}:
        assert found.get(name) == pytest.approx(case[name], abs=0.01), name
