import itertools

import pytest
import torch

from lightning_video.methods.tokens.attention import FullAttention
from lightning_video.methods.tokens.layout import Layout, Specials, frame_losses, inputs_of, slot_losses, split_rows
from lightning_video.methods.tokens.sampling import Decoder, doubled, draw, halvings
from lightning_video.methods.tokens.tokenizers import duration_text
from lightning_video.methods.tokens.transformer import TokenTransformerModel, is_temporal
from lightning_video.options import Clusters, TokenSampler
from tests.methods.tokens.tiny import greedy
from tests.reference.loading import close

ATOL = 1e-4


def window_of(case):
    return None if case.get("window", -1) < 0 else case["window"]


def model_of(values, stage, window):
    config, weights = values["model"]["config"], values["model"]["weights"]
    network = TokenTransformerModel(
        **{name: config[name] for name in ("layers", "width", "heads", "position_offset", "frames")},
        codes=config["codebook"],
        vocabulary=config["vocab"],
        text_length=config["text_len"],
        grid=[config["grid"]] * 2,
        stage=stage,
        window=window,
    )
    network.load_state_dict({"blocks." * name[0].isdigit() + name: torch.tensor(v) for name, v in weights.items()})
    return network.requires_grad_(False), Specials(config["pad_id"], -1, config["boi_id"])


def sequence(rows, layout, ids):
    texts, codes = split_rows(torch.as_tensor(rows), layout, ids)
    return inputs_of(texts, codes, range(layout.frames), layout, ids, layout.text_length), codes


def loss_mask(layout):
    trained = set(layout.slots(layout.predicted).tolist())
    return [int(slot in trained) for slot in range(-layout.text_length, layout.frames * layout.area)]


@pytest.mark.cases("tokens", "batches")
def test_batches(case):
    layout = Layout(case["text_len"], (1, case["frame_tokens"]), case["frames"], case["position_offset"], case["stage"])
    inputs, codes = sequence(case["rows"], layout, Specials(case["pad_id"], -1, case["boi_id"]))
    for name in ("input_ids", "position_ids", "text_mask"):
        assert getattr(inputs, name).long().tolist() == case[name]
    assert codes.flatten(1).tolist() == [labels[layout.text_length :] for labels in case["labels"]]
    assert [loss_mask(layout)] * len(codes) == case["loss_mask"]


@pytest.mark.cases("tokens", "published_layout")
def test_published_layout(case):
    layout, ids = Layout(64, (20, 20), 5, 512, case["stage"]), Specials(20000, 20001, 20002)
    row = [20005] * case["text_tokens"] + [ids.pad] * (64 - case["text_tokens"]) + [7] * 2000
    inputs, _ = sequence([row], layout, ids)
    assert [[value, len(list(run))] for value, run in itertools.groupby(loss_mask(layout))] == case["loss_mask_runs"]
    assert (inputs.input_ids[0] == ids.boi).nonzero()[:, 0].tolist() == case["boi_indices"]
    assert {at: inputs.position_ids[0, int(at)] for at in case["position_ids_at"]} == case["position_ids_at"]


@pytest.mark.cases("tokens", "visibility")
def test_visibility(case):
    """With equal scores and one-hot values, a slot's output is non-zero just where it looks."""
    length, frames = case["text_len"], case["frames"]
    layout = Layout(length, (case["grid"],) * 2, frames, length, case["stage"], window_of(case))
    v = torch.eye(length + frames * layout.area)[None, :, None]
    attention = FullAttention(layout, tuple(range(frames)), torch.arange(length)[None] >= case["n_pad"])
    seen = attention.slots(case["layer"], case["channel"], 0 * v, 0 * v, v, lambda x: x)[0] > 0
    assert ["".join(map(str, row)) for row in seen.long().tolist()] == case["rows"]


@pytest.mark.cases("tokens", "forward")
def test_forward(case, values):
    network, ids = model_of(values, case["stage"], window_of(case))
    inputs, codes = sequence(values["model"]["rows"], network.layout, ids)
    logits = network(**inputs._asdict())
    losses = slot_losses(logits, codes)
    close(logits[0, case["slots"]], case["logits"], ATOL)
    close(losses, case["token_losses"], ATOL)
    close(losses[:, network.layout.predicted].mean(), case["loss"], ATOL)
    logged = {name: float(value.mean()) for name, value in frame_losses(losses, network.layout).items()}
    leaking = {f"ITP_f{frame}_loss" for frame in network.layout.given}
    assert logged == pytest.approx({k: v for k, v in case["frame_losses"].items() if k not in leaking}, abs=ATOL)


def test_trainable(values):
    names = [name.removeprefix("blocks.") for name, _ in model_of(values, 1, None)[0].named_parameters()]
    assert sorted(filter(is_temporal, names)) == sorted(values["trainable"]["names"])


@pytest.mark.cases("tokens", "decode")
def test_decode(case, values):
    (network, ids), seen = model_of(values, 1, None), []
    given = torch.tensor(case["given"], dtype=torch.long).view(1, -1, network.layout.area)
    assert case["spatial_only"] == (not case["given"])
    settings = {"guides": [case["guide_text"]], "guidance": case["guidance"], "text_boost": case["text_boost"]}
    codes = Decoder(network, network.layout, ids).frames([case["text"]], given, greedy(seen), **settings)
    assert codes.flatten().tolist() == case["tokens"]
    close(torch.cat(seen)[case["steps"]], case["logits"], ATOL)


def test_interpolation_decode(values):
    case = values["interpolation_decode"]
    network, ids = model_of(values, 2, window_of(case))
    codes = Decoder(network, network.layout, ids).frames([case["text"]], torch.tensor([case["given"]]), greedy([]))
    assert codes[0].tolist() == case["tokens"]


def test_interpolation_positions(values):
    case, fed = values["interpolation_positions"], []
    layout = Layout(case["text_tokens"], (1, case["frame_tokens"]), 5, case["position_offset"], 2)

    def network(input_ids, position_ids, **others):
        fed.extend(position_ids[0].tolist())
        return torch.zeros(1, 1, 2)

    given = torch.zeros(1, 3, layout.area, dtype=torch.long)
    Decoder(network, layout, Specials(2, 3, 4)).frames([[5] * case["text_tokens"]], given, greedy([]))
    assert fed == case["position_ids"]


@pytest.mark.cases("tokens", "cluster_sampling")
def test_cluster_sampling(case):
    clusters = Clusters(temperature=case["temperature2"])
    sampler = TokenSampler(top_k=case["top_k"], temperature=case["temperature"], clusters=clusters)
    probabilities = sampler.probabilities(torch.tensor([case["logits"]]), torch.tensor(case["clusters"]))
    close(probabilities, case["probabilities"], ATOL)
    count = 20000
    drawn = draw(probabilities.expand(count, -1), torch.arange(count) / count)
    close(drawn.bincount(minlength=len(case["logits"])) / count, case["probabilities"], 2e-4)


def test_recursion(values):
    case, rounds = values["recursion"], []
    clip, gaps = torch.tensor([case["key_times"]]), len(case["rounds"][0]["given_times"][0]) - 1
    for duration in halvings(case["first_duration"], case["min_duration"]):

        def fill(groups, duration=duration):
            rounds.append({"duration_text": duration_text(duration, "秒"), "given_times": groups[0].tolist()})
            return (groups[..., 1:] + groups[..., :-1]) // 2

        clip = doubled(clip, gaps, fill)
    assert rounds == case["rounds"]
    assert clip[0].tolist() == case["final_times"]
