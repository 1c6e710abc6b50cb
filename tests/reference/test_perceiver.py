"""The understanding encoder against values from the original code."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from lightning_video import options as o
from lightning_video.methods.perceiver import joint, views
from lightning_video.methods.perceiver.batches import TEMPERATURES, VOCABULARY, attributes
from lightning_video.methods.perceiver.encoder import PerceiverModel, sincos
from lightning_video.methods.perceiver.metrics import Recall
from lightning_video.methods.perceiver.packing import Tokens, caption_mask
from lightning_video.methods.perceiver.reader import Reader
from tests.reference import loading


@pytest.fixture(scope="module")
def values(pytestconfig):
    return loading.load(pytestconfig, "perceiver")


def close(actual, expected):
    loading.close(actual, expected, atol=1e-4)


def our_name(name):
    name = re.sub(r"(qkv|fc1)\.gate", r"\1_gate", re.sub(r"\.expert\d+", "", name))
    name = re.sub(r"(deep_\w+)", r"\1_prompt", re.sub(r"log_scale.*", "log_scale", name))
    if name[0].isdigit():
        return f"blocks.{name}"
    in_head = name.startswith(("log_scale", "ln_out", "proj", "fc_prompt", "similarity"))
    return name.replace("similarity_weight", "similarity_prompt") if in_head else f"embedding.{name}"


def model_of(values, variant):
    config, parts = values["model"]["config"], variant.split("+")
    given = {name: torch.tensor(value) for name, value in values["model"]["weights"].items()}
    prompts = {"deep": 0}
    if "deep" in parts:
        prompts = {"deep": len(given["0.deep_input"]), "deep_target": len(given["0.deep_target"])}
    if "shallow" in parts:
        classes, length, _ = given["label_prompt"].shape
        prompts |= {"input": len(given["input_prompt"]), "label": length, "fc": "added", "classes": classes}
    mixed = config["moe_layers"] if "moe" in parts else []
    gap = mixed[1] - mixed[0] if mixed[1:] else 1
    experts = mixed and {
        "count": config["experts"],
        "top_k": config["top_k"],
        "location": {1: "all", 2: "odd", 4: "four"}[gap],
        "start": mixed[0],
        "end": mixed[-1] + 1,
    }
    model = PerceiverModel(
        **{key: config[key] for key in ("layers", "width", "heads", "mlp", "patch")},
        size=len(values["inputs"]["videos"][0][0][0]),
        frames=len(given["temporal_table"]),
        text_positions=len(given["text_position_table"]),
        vocabulary=config["vocab"],
        spe=config["spe_id"],
        experts=experts or None,
        prompts=prompts,
    )
    state = {our_name(name): value for name, value in given.items() if ".expert" not in name}
    for name in (name for name in given if ".expert0." in name and mixed):
        state[our_name(name)] = torch.cat(
            [given[name.replace("expert0", f"expert{e}")] for e in range(config["experts"])]
        )
    state["log_scale"] = torch.stack([given[f"log_scale.{name}"] for name in TEMPERATURES])
    model.load_state_dict({name: state[name].reshape(like.shape) for name, like in model.state_dict().items()})
    model.embedding.spatial_table = given["spatial_table"]
    reader = Reader(model, model.config, lambda: torch.device("cpu"))
    reader.vocabulary.eot = config["eot_id"]
    return reader


def videos_of(values):
    return torch.tensor(values["inputs"]["videos"]).transpose(1, 2)


def task_of(reader, values, task):
    """The input, the targets and the labels."""
    given, videos, route = values["inputs"], videos_of(values), {"vqa": "image_vqa"}.get(task, task)
    words = reader.words(range(reader.vocabulary.size))
    if task == "text_mlm":
        labels = torch.tensor(given["mlm_labels"])
        return reader.text("masked_lm", given["mlm_ids"], read=labels >= 0), words, labels[labels >= 0]
    if task == "video_caption":
        tokens, labels = reader.captioned(route, videos, given["captions"])
        return tokens, words, labels
    if task == "video_retrieval":
        return Tokens(route, videos), reader.text(route, given["captions"], target=True), None
    names = reader.text(route, given["class_names"], target=True, classes=True, first=0)
    if task == "video_classification":
        return Tokens(route, videos, classes=True), names, torch.tensor(given["labels"])
    still = Tokens(route, videos[:, :, :1])
    tokens = reader.templates(route, given["questions"], pixels=still.pixels) if task == "vqa" else still
    return tokens, names, torch.tensor(given["soft_labels"])


@pytest.mark.cases("perceiver", "forward")
def test_logits_and_loss(values, case):
    reader, smoothing = model_of(values, case["variant"]), values["model"]["config"]["label_smoothing"]
    tokens, targets, labels = task_of(reader, values, case["task"])
    encoded = reader.call(batches=[tokens, targets])
    close(logits := encoded.logits(*encoded.features, case["temperature"]), case["logits"])
    if labels is None:
        loss = joint.contrastive(logits, smoothing)
    elif case["loss_type"] == "bce":
        loss = F.binary_cross_entropy_with_logits(logits, labels)
    else:
        loss = joint.cross_entropy(logits, labels, smoothing * (case["loss_type"] == "smoothed_ce"))
    close(case["loss_weight"] * loss, case["loss"])


def test_features(values):
    reader = model_of(values, "dense")
    for tokens, name in zip(task_of(reader, values, "video_retrieval"), ("video", "text"), strict=False):
        close(F.normalize(reader.features(tokens)), values["features"][name])


@pytest.mark.cases("perceiver", "beam")
def test_beam_search(values, case):
    reader = model_of(values, case["variant"])
    search = o.BeamSearch(beam=case["beam"], length_penalty=case["length_penalty"], steps=case["max_len"])
    words = reader.encoded_set(reader.words, reader.vocabulary.size)
    ids, sums = reader.decoded(Tokens("video_caption", videos_of(values)), words, "caption", search)
    assert ids.tolist() == case["ids"]
    close(sums, case["log_prob"])


def test_caption_mask(values):
    case = values["caption_mask"]
    mask = caption_mask(1 + case["visual_tokens"], torch.arange(case["text_tokens"]).repeat(2), case["text_tokens"])
    assert ["".join(map(str, row)) for row in mask.int().tolist()] == case["rows"]


def test_attributes(values):
    for name, expected in values["attributes"].items():
        route, _, side = name.partition(".")
        route = {"text_mlm": "masked_lm", "class_names": "video_classification"}.get(route, route)
        if side != "input":
            found = [attributes(route, visual=False, target=True)]
        else:
            found = [attributes(route, visual=route.startswith(("image", "video")))]
            found += [attributes(route, visual=False, causal=True)] * route.endswith("caption")
        assert [list(map(int, bits)) for bits in found] == expected, name
    assert attributes("text_classification", visual=False, target=True) == attributes(
        VOCABULARY, visual=False, target=True
    )


@pytest.mark.cases("perceiver", "gates")
def test_gates(case):
    logits = torch.tensor(case["logits"])
    experts = o.Experts(count=logits.shape[1], top_k=case["top_k"], noise=case["noise_type"])
    weights, _ = experts.choose(logits, case["noise"] and torch.tensor(case["noise"]))
    close(
        weights,
        torch.zeros_like(logits).scatter(1, torch.tensor(case["experts"]), torch.tensor(case["weights"])).tolist(),
    )


@pytest.mark.cases("perceiver", "placement")
def test_placement(case):
    experts = o.Experts(location=case["location"], start=max(case["start"], 0), end=case["end"])
    assert experts.blocks(case["layers"]) == case["moe_layers"]


@pytest.mark.cases("perceiver", "contrastive")
def test_contrastive_loss_and_gradients(case):
    visual, log_scale = (torch.tensor(case[key], requires_grad=True) for key in ("visual", "log_scale"))
    logits = joint.scale_of(log_scale) * joint.cosines(visual, torch.tensor(case["text"]))
    (loss := case["loss_weight"] * joint.contrastive(logits, case["label_smoothing"])).backward()
    one_way = joint.cross_entropy(logits, torch.arange(len(logits)), case["label_smoothing"])
    close(case["loss_weight"] * one_way, case["visual_to_text"])
    close(loss, case["loss"])
    close(visual.grad, case["grad_visual"])
    close(log_scale.grad, case["grad_log_scale"])


def test_parameter_groups(values):
    case = SimpleNamespace(**values["param_groups"])
    same = ("layer_decay", "min_lr", "weight_decay", "bias_lr_factor", "gate_lr_factor")
    decays = {f"{kind}_decay": getattr(case, f"weight_decay_{kind}") for kind in ("norm", "bias", "embedding", "gate")}
    optim = o.LayerwiseOptim(lr=case.base_lr, **decays, **{key: getattr(case, key) for key in same})
    parameters = dict(model_of(values, "moe").call.named_parameters())
    found = {id(p): (group["lr"], group["weight_decay"]) for group in optim.groups(parameters) for p in group["params"]}
    for name, expected in case.lr_and_decay.items():
        assert found[id(parameters[our_name(name)])] == pytest.approx(tuple(expected)), name


@pytest.mark.parametrize("kind", ["cosine", "linear"])
def test_schedule(values, kind):
    case = values["schedule"]
    schedule = o.Schedule(kind=kind, steps=case["total"])
    optim = o.LayerwiseOptim(lr=1.0, min_lr=case["min_ratio"], warmup=case["warmup"], schedule=schedule)
    close([optim.rate(step) for step in range(len(case[kind]))], case[kind])


def test_spatial_table(values):
    case = values["sincos"]
    close(sincos(case["grid"], case["width"], case["scale"]), case["table"])


@pytest.mark.cases("perceiver", "clips")
def test_clips(case):
    frames = o.Frames(count=case["frames"], stride=case["stride"], clips=case["clips"])
    assert frames.evaluated(case["total_frames"], case["fps"]) == case["indices"]


@pytest.mark.cases("perceiver", "crops")
def test_crops(case):
    assert list(map(list, views.crop_corners(case["height"], case["width"], case["size"], 3))) == case["top_left"]


def test_recall(values):
    case, recall = values["recall"], Recall()
    for item, visual in enumerate(case["visual"]):
        own = [n for n, owner in enumerate(case["text_owner"]) if owner == item]
        recall.update(torch.tensor([visual]), torch.tensor(case["text"])[own], [list(map(str, own))])
    found = recall.compute()
    for ours, theirs in (("to_text", "visual_to_text"), ("from_text", "text_to_visual")):
        close([found[f"{ours}_{key}"] for key in case[theirs]], list(case[theirs].values()))


def test_mixup_targets(values):
    case = values["mixup"]
    one_hot = F.one_hot(torch.tensor(case["labels"]), case["classes"])
    close(joint.mixed_targets(one_hot, case["lam"], case["label_smoothing"]), case["targets"])
