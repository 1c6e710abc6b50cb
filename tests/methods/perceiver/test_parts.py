"""The understanding encoder: what each token may see, experts, prompts, and how it starts."""

import random

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.methods.perceiver import joint, views
from lightning_video.methods.perceiver.encoder import sincos
from lightning_video.methods.perceiver.packing import Tokens
from lightning_video.methods.perceiver.reader import Reader
from lightning_video.methods.perceiver.routing import routing_stats
from lightning_video.methods.perceiver.vocabulary import Vocabulary

SIZES = {"layers": 2, "width": 8, "heads": 2, "size": 8, "patch": 4, "frames": 2, "layer_scale": 1.0}
TIGHT = o.Capacity(training=0.5, evaluation=0.5, least=1)
MIXTURES = {
    "dense": None,
    **{routing: o.Experts(count=3, routing=routing, location="all") for routing in ("attribute", "modality", "task")},
    "token": o.Experts(count=3, top_k=1, routing="token", capacity=TIGHT, noise="gumbel"),
    "context": o.Experts(count=3, routing="context", location="all", share_mlp_choice=False, noise="jitter"),
}
PROMPTS = {"deep": 2, "deep_target": 1, "input": 2, "target": 1, "spe_bias": True}


def reader_of(experts=None, prompts=None, **sizes):
    torch.manual_seed(0)
    config = o.Perceiver(**SIZES | sizes, experts=experts).config() | {"prompts": prompts}
    model = Stock(config, "perceiver").build()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return Reader(model, config, lambda: torch.device("cpu"))


def clips(count=2):
    return torch.randn(count, 3, 2, 8, 8, generator=torch.Generator().manual_seed(1))


def queries(reader, rows):
    return reader.features(reader.captioned("video_caption", clips(len(rows)), rows)[0])


@pytest.mark.parametrize("prompts", [None, PROMPTS])
@pytest.mark.parametrize("name", MIXTURES)
def test_a_query_sees_the_words_before_its_own_and_no_other(name, prompts):
    reader, words = reader_of(MIXTURES[name], prompts), [5, 0, 7, 9]
    before = queries(reader, [words])
    for index in range(len(words)):
        moved = (queries(reader, [[*words[:index], 99, *words[index + 1 :]]]) - before).abs().amax(1)
        assert (moved > 1e-5).tolist() == [query > index for query in range(len(words))]


@pytest.mark.parametrize("name", MIXTURES)
def test_cached_decoding_scores_a_caption_as_training_does(name):
    reader = reader_of(MIXTURES[name], PROMPTS)
    words = reader.encoded_set(reader.words, reader.vocabulary.size)
    ids, sums = reader.decoded(Tokens("video_caption", clips()), words, "caption", o.BeamSearch(beam=3, steps=4))
    rows = [row[: row.index(eot) + 1] if (eot := reader.vocabulary.eot) in row else row for row in ids.tolist()]
    tokens, labels = reader.captioned("video_caption", clips(), rows)
    encoded = reader.call(batches=[tokens])
    each = -F.cross_entropy(encoded.logits(encoded.features[0], words, "caption"), labels, reduction="none")
    torch.testing.assert_close(torch.stack([part.sum() for part in each.split(list(map(len, rows)))]), sums)


@pytest.mark.parametrize("name", ["dense", "attribute", "context"])
def test_padding_changes_nothing_and_id_0_is_a_word(name):
    reader = reader_of(MIXTURES[name], PROMPTS)
    alone = reader.features(reader.templates("video_vqa", [[3, 257]], pixels=clips(1)))
    pixels = clips(1).repeat(2, 1, 1, 1, 1)
    padded = reader.features(reader.templates("video_vqa", [[3, 257], [3, 257, 0, 0]], pixels=pixels))
    torch.testing.assert_close(padded[:1], alone)
    assert not torch.allclose(padded[1:], alone, atol=1e-3)


@pytest.mark.parametrize("routing", ["attribute", "modality", "task"])
def test_merged_experts_equal_routed_ones(routing):
    merged, routed, kept = (
        reader_of(o.Experts(count=4, routing=routing, merge=m), PROMPTS) for m in (True, False, True)
    )
    kept.call.keep_merged_experts()
    batches = [merged.captioned("video_caption", clips(), [[1, 2], [3]])[0], merged.words(range(4))]
    for batch in (batches, [Tokens("video_retrieval", clips())], batches):
        results = [torch.cat(reader.call(batches=batch).features) for reader in (routed, merged, kept)]
        for result in results[1:]:
            torch.testing.assert_close(result, results[0])
    assert kept.call.blocks[0].fc2.merged
    for result in results[:2]:
        result.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in r.call.parameters()] for r in (merged, routed)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_every_task_uses_every_weight_in_one_order(name):
    """Sharding strategies send gradients as they come, so ranks on different tasks would mix them up."""
    reader, orders = reader_of(MIXTURES[name], PROMPTS), []
    for key, parameter in reader.call.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, key=key: orders[-1].append(key))
    draws = Draws((0,), [0, 1])
    for tokens in (
        Tokens("video_classification", clips()),
        reader.captioned("video_caption", clips(), [[1, 2], [3]])[0],
        reader.text("masked_lm", [[1], [2]], read=torch.zeros(2, 1, dtype=torch.bool)),
    ):
        orders.append([])
        encoded = reader.call(batches=[tokens._replace(draws=draws), reader.words(range(4), draws=draws)])
        labels = torch.zeros(len(encoded.features[0]), dtype=torch.long)
        (loss := joint.cross_entropy(encoded.logits(*encoded.features, "caption"), labels)).backward()
    assert loss == 0
    assert orders[0] == orders[1] == orders[2]
    assert sorted(orders[0]) == sorted(dict(reader.call.named_parameters()))


def test_a_top_1_gate_learns_and_a_shared_choice_has_no_gate():
    reader = reader_of(o.Experts(count=3, top_k=1, replaces="mlp"))
    reader.features(Tokens("video_retrieval", clips())).square().sum().backward()
    routers = {name: p for name, p in reader.call.named_parameters() if "router" in name}
    assert list(routers) == ["blocks.0.fc1_gate.router.weight"]
    assert all(p.grad.abs().sum() > 0 for p in routers.values())


def test_capacity_keeps_the_highest_weights_of_real_tokens():
    weights, real = torch.tensor([[0.6, 0], [0.9, 0], [1.0, 0], [0.7, 0], [0, 0.5]]), torch.arange(5) != 2
    capacity = o.Capacity(training=1, evaluation=1.5, least=0)
    assert capacity.kept(weights, real, 1, training=True).sum(1).tolist() == pytest.approx([0, 0.9, 0, 0.7, 0.5])
    assert capacity.kept(weights, real, 1, training=False).count_nonzero() == 4
    first = o.Capacity(training=1, least=0, priority=False)
    assert first.kept(weights, real, 1, training=True).sum(1).tolist() == pytest.approx([0.6, 0.9, 0, 0, 0.5])


def test_load_figures_by_hand():
    probabilities = torch.tensor([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9]])
    figures = routing_stats(probabilities * (probabilities > 0.5), probabilities, torch.tensor([1.0, 1.0, 0.0]))
    assert figures.tolist() == pytest.approx([2 * 0.7, (0.2 / 0.5) ** 2, 1, 0])


def test_gate_noise_has_its_distribution():
    uniform = (torch.arange(20000) + 0.5) / 20000
    assert o.Experts(count=8, noise_std=2).noise_from(uniform).std() == pytest.approx(0.25, rel=0.01)
    assert o.Experts(noise="gumbel", noise_std=2).noise_from(uniform).mean() == pytest.approx(2 * 0.5772, rel=0.01)


def test_drop_path_drops_whole_branches_by_place_and_keeps_the_mean():
    reader, pixels = reader_of(layers=1), clips(1).expand(400, -1, -1, -1, -1)
    reader.call.blocks[0].gamma2.data.zero_()
    reader.call.ln_out = reader.call.proj = torch.nn.Identity()

    def features(places, **rates):
        tokens = Tokens("video_retrieval", pixels[: len(places)], draws=Draws((0,), places))
        return reader.call(batches=[tokens], **rates).features[0]

    plain, dropped = features([0]), features(range(400), drop_path=[0.25])
    skipped = features([0], drop_path=[0.999999])
    gone = (dropped - skipped).abs().amax(1) < 1e-6
    assert gone.float().mean() == pytest.approx(0.25, abs=0.06)
    torch.testing.assert_close(dropped[~gone], (skipped + (plain - skipped) / 0.75).expand(int((~gone).sum()), -1))
    torch.testing.assert_close(features(range(7, 20), drop_path=[0.25]), dropped[7:20])
    assert ((features(range(400), dropout=0.25) - skipped).abs() < 1e-6).float().mean() == pytest.approx(0.25, abs=0.03)


def test_a_part_of_a_target_set_is_encoded_as_in_the_whole():
    reader, draws = reader_of(prompts={"deep": 0, "label": 2, "classes": 4}), Draws((0,), [])
    whole, part = (
        reader.call(
            batches=[reader.targets("video_vqa", "aaaa"[n:], classes=True, first=n, draws=draws)], drop_path=[0.3, 0.3]
        )
        for n in (0, 2)
    )
    torch.testing.assert_close(part.features[0], whole.features[0][2:])


def test_the_spe_bias_is_added_wherever_spe_is_used():
    biased, plain = reader_of(prompts={"deep": 0, "spe_bias": True}), reader_of()
    state = biased.call.state_dict()
    state["embedding.token_table"] = state["embedding.token_table"].clone()
    state["embedding.token_table"][-1] += state.pop("embedding.spe_prompt")
    plain.call.load_state_dict(state)
    torch.testing.assert_close(queries(biased, [[1, 2]]), queries(plain, [[1, 2]]))


def test_mixup_and_cutmix_give_the_share_that_they_kept():
    pixels = torch.arange(2.0).view(2, 1, 1, 1, 1).expand(2, 3, 4, 9, 7)
    for seed in range(20):
        for mixup, is_cut in ((o.Mixup(mixup_alpha=0), True), (o.Mixup(cutmix_alpha=0), False)):
            mixed, share = mixup(pixels, random.Random(seed))
            assert mixed.mean((1, 2, 3, 4)).tolist() == pytest.approx([1 - share, share], abs=1e-5)
            assert torch.equal(mixed, mixed[:, :1, :1].expand_as(mixed))
            assert torch.equal(mixed, mixed.round()) == is_cut
    assert o.Mixup(probability=0)(pixels, random.Random(0))[1] == 1


def test_masking_takes_whole_words_in_the_published_shares():
    ids, labels = o.Masking()([[1, 2], [8]] * 20000, random.Random(0), eot=8, spe=999, vocabulary=1000)
    ids, labels = torch.tensor(ids).view(-1, 3), torch.tensor(labels).view(-1, 3)
    chosen = labels[:, 0] == 1
    assert torch.equal(labels[:, 1] == 2, chosen) and (labels[:, 2] == -1).all()
    assert (ids[~chosen] == torch.tensor([1, 2, 8])).all()
    shares = [chosen, (ids[chosen, :2] == 999).all(1), (ids[chosen, :2] == torch.tensor([1, 2])).all(1)]
    assert [share.float().mean() for share in shares] == pytest.approx([0.15, 0.8, 0.1], abs=0.015)


def test_answers_are_drawn_by_score():
    labels = joint.drawn_labels(torch.tensor([[0, 0.3, 0, 0.9]]).expand(100, -1), (torch.arange(100) + 0.5) / 100)
    assert labels.bincount().tolist() == [0, 25, 0, 75]
    assert joint.drawn_labels(torch.zeros(1, 3), torch.tensor([0.5])).item() == joint.UNLABELLED


def test_views():
    assert o.Frames(count=2, stride=4, views=2).evaluated(100, 30) == [[0, 4], [2, 6]]
    assert o.Frames(count=2, stride=4, views=2, split="consecutive").evaluated(100, 30) == [[0, 2], [4, 6]]
    assert o.Frames(count=2, stride=4, clips=2).evaluated(3, 30) == [[0, 1], [0, 1]]
    drawn = {tuple(o.Frames(count=2, stride=8).drawn(8, 15, random.Random(seed))) for seed in range(60)}
    assert drawn == {(start, start + 4) for start in range(4)}
    assert views.spaced_frames(9, 3, None) == [[0, 4, 8]]
    assert views.spaced_frames(14, 3, 12) == [[0, 3, 6], [7, 10, 13]]
    assert views.spaced_frames(1, 3, 12) == [[0]]


def test_the_built_in_vocabulary_takes_any_text():
    words = Vocabulary(o.Perceiver(words=["red", "ball"]).config())
    assert words.encode("Red  BALL") == [256, 257, words.eot]
    assert words.decode(words.encode("Ein Bär's red balls, 海辺 🎈 {0}")) == "ein bär's red balls, 海辺 🎈 {0}"
    assert words.encode("red " * 9, 3) == [256, 256, words.eot]
    assert words.filled("{0} {answer} ball", ["red " * 9], 5) == [256, 256, words.spe, 257, words.eot]
    assert words.lines(["red", "ball ball ball"], 4) == [[256], [words.eot], [257], [words.eot]]


def test_starting_from_a_masked_autoencoder(tmp_path):
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    names = {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_proj": "attn.proj", "linear": "mlp.fc"}
    patch, state = torch.nn.Conv2d(3, 8, 4, 4), {"norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)}
    for name, value in block.state_dict().items():
        for old, new in names.items():
            name = name.replace(old, new)
        state[f"blocks.0.{name}"] = value
    save_file(state | patch.state_dict(prefix="patch_embed.proj."), file := tmp_path / "mae.safetensors")
    sizes = SIZES | {"layers": 1, "layer_scale": 1e-3, "projection": False}
    role = o.PerceiverRole(model=o.Perceiver(**sizes, experts=o.Experts(count=3)), mae_path=file, optim=o.Optim())
    model = role.architecture("perceiver").build()
    table = model.embedding
    patches = patch(clips()[:, :, 0]).flatten(2).transpose(1, 2) + table.spatial_table + table.temporal_table[0]
    tokens = F.layer_norm(torch.cat([table.token_table[-1].expand(2, 1, -1), patches], 1), [8])
    found = model([Tokens("image_retrieval", clips()[:, :, :1])]).features[0]
    torch.testing.assert_close(found, F.layer_norm(block(tokens)[:, 0], [8]))
    with pytest.raises(UserError, match=r"lacks blocks\.1"):
        o.PerceiverRole(model=o.Perceiver(**SIZES), mae_path=file, optim=o.Optim()).architecture("perceiver").build()


def test_weights_are_adapted_to_another_size_and_length(tmp_path):
    (old := reader_of().call).save_pretrained(tmp_path)

    def started(**changes):
        stored = o.PerceiverRole(weights=tmp_path, optim=o.Optim(), **changes).start("perceiver")
        return Stock(stored.config, "perceiver").filled(stored.tensors)

    new = started(size=16, frames=4, reset_temperatures=True, prompts=o.PromptTuning(label=1, fc="added", classes=3))
    torch.testing.assert_close(new.embedding.spatial_table, sincos(4, 8, 0.5))
    mix = torch.tensor([[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]])
    torch.testing.assert_close(new.embedding.temporal_table, mix @ old.embedding.temporal_table)
    assert (-new.log_scale).exp().tolist() == pytest.approx([0.07] * 6)
    assert not new.embedding.label_prompt.any() and not new.fc_prompt.weight.any() and new.similarity_prompt == 1
    resized = started(size=16, positions="bilinear")
    torch.testing.assert_close(resized.embedding.spatial_table[:4], mix @ old.embedding.spatial_table[:2])
    torch.testing.assert_close(resized.log_scale, old.log_scale)


def test_multi_step_rates():
    optim = o.LayerwiseOptim(lr=1.0, milestones=[2, 4], min_lr=0.05)
    assert [optim.rate(n) for n in range(5)] == pytest.approx([1, 1, 0.1, 0.1, 0.05])
