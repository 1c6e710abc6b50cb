"""Identities of the token transformer, and its row files."""

import json
import pickle

import numpy as np
import pytest
import torch

from lightning_video.core.errors import UserError
from lightning_video.methods.tokens.layout import Specials, inputs_of
from lightning_video.methods.tokens.row_file import RowFile, RowFormat, write_rows
from lightning_video.methods.tokens.sampling import Decoder, doubled, kmeans
from lightning_video.methods.tokens.transformer import TokenTransformerModel
from lightning_video.options import Clusters, TokenSampler
from tests.methods.tokens.tiny import greedy, scrambled, without_cache

CODES, IDS, TEXTS = 7, Specials(7, 8, 9), [[10, 8, 11, 12], [11, 8]]
# The stage, grid, frames and window.
LAYOUTS = [(1, (2, 3), 3, None), (1, (4, 2), 2, 2), (2, (4, 4), 5, 2), (2, (3, 6), 3, 3), (2, (2, 2), 7, None)]


def model(stage, grid, frames, window):
    return scrambled(TokenTransformerModel(3, 8, 2, CODES, 13, 9, 9, grid, frames, stage, window)).requires_grad_(False)


def codes_for(network):
    shape = len(TEXTS), network.layout.frames, network.layout.area
    return torch.randint(CODES, shape, generator=torch.Generator().manual_seed(1))


def logits_of(network, codes, texts=TEXTS, length=0, **settings):
    inputs = inputs_of(texts, codes, range(network.layout.frames), network.layout, IDS, length)
    return network(**inputs._asdict(), **settings).unflatten(1, codes.shape[1:])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_cached_and_uncached_decoding_agree(layout):
    network, cached, plain = model(*layout), [], []
    truth = codes_for(network)
    given, wanted = truth[:, network.layout.given], truth[:, network.layout.predicted]

    def forced(seen):  # a random model's own choice is one code throughout
        return lambda logits, step: seen.append(logits.float()) or wanted.flatten(1)[:, step]

    assert torch.equal(Decoder(network, network.layout, IDS).frames(TEXTS, given, forced(cached)), wanted)
    without_cache(network, IDS, TEXTS, given, forced(plain))
    torch.testing.assert_close(cached, plain)
    in_training = logits_of(network, truth)[:, network.layout.predicted].flatten(1, 2)
    torch.testing.assert_close(torch.stack(cached, 1), in_training.float())


def test_guidance_in_interpolation_gives_the_guide_its_own_length():
    network, seen, guides = model(2, (2, 2), 3, 2), [], [[12], [12, 10, 10, 11, 8]]
    codes = codes_for(network)
    decoder = Decoder(network, network.layout, IDS)
    codes[:, 1:2] = decoder.frames(TEXTS, codes[:, ::2], greedy(seen), guides=guides, guidance=3.0)
    own, generic = (logits_of(network, codes, texts)[:, 1].float() for texts in (TEXTS, guides))
    torch.testing.assert_close(torch.stack(seen, 1), generic + 3 * (own - generic), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [(0, (2, 2), 2, None), *LAYOUTS], ids=str)
def test_no_trained_slot_sees_its_label(layout):
    network = model(*layout)
    codes, area = codes_for(network), network.layout.area
    before, trained = logits_of(network, codes).flatten(1, 2), network.layout.slots(network.layout.predicted)
    for slot in trained.tolist():
        changed = codes.flatten(1).clone()
        changed[:, slot] = (changed[:, slot] + 1) % CODES
        moved = (logits_of(network, changed.view_as(codes)).flatten(1, 2) != before).any(2).any(0)
        assert not moved[trained[trained <= slot]].any()
        assert moved[slot + 1] if (slot + 1) % area else not moved.any()  # a frame's last code is never an input


@pytest.mark.parametrize("layout", LAYOUTS[::2], ids=str)
def test_padding_changes_nothing(layout):
    network = model(*layout)
    codes = codes_for(network)
    padded = logits_of(network, codes, length=9, text_boost=1.4)
    for index, text in enumerate(TEXTS):
        torch.testing.assert_close(logits_of(network, codes[index, None], [text], text_boost=1.4)[0], padded[index])
    with pytest.raises(UserError, match="no token"):
        logits_of(network, codes, [[10], []])


def test_a_clip_of_any_length_is_doubled():
    for count in range(4, 11):
        clip = doubled(2 * torch.arange(count)[None], 3, lambda groups: groups[..., 1:] - 1)
        assert clip[0].tolist() == list(range(2 * count - 1))


def test_clusters():
    noise = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
    labels = kmeans(noise + 50 * (torch.arange(40) % 2)[:, None], 2)
    assert torch.equal(labels == labels[0], torch.arange(40) % 2 == 0)
    logits, plain = noise.T, TokenSampler(top_k=5)
    singles = TokenSampler(top_k=5, clusters=Clusters(count=99)).probabilities(logits, kmeans(noise, 99))
    torch.testing.assert_close(singles, plain.probabilities(logits, None))
    assert (singles > 0).sum(1).tolist() == [5, 5]
    torch.testing.assert_close(
        TokenSampler(top_k=99, temperature=1).probabilities(logits, None).float(), logits.softmax(1)
    )


FORM = RowFormat(3, 2, [1, 2], CODES, 13, *IDS, "frames", "words")
ROWS = [[10, 8, 7, 0, 1, 2, 6], [7, 12, 7, 3, 4, 5, 0]]


@pytest.fixture
def path(tmp_path):
    write_rows(tmp_path / "rows.bin", [torch.tensor(ROWS)], FORM, 1)
    return tmp_path / "rows.bin"


def opened(path, form=FORM):
    (file := RowFile(path)).open(form)
    return file


def test_rows_are_plain_int32_and_memory_mapped(path):
    assert path.read_bytes() == np.array(ROWS, "<i4").tobytes()
    path.with_suffix(".json").unlink()  # as the original's files are
    file = pickle.loads(pickle.dumps(opened(path)))
    assert file.read(np.array([1, 0])).tolist() == ROWS[::-1]
    assert isinstance(file._map, np.memmap)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([*ROWS[0], *ROWS[1][:-1]], "52 bytes"),
        ([], "0 bytes"),
        (ROWS[0], "has 1 rows"),
        ([*ROWS[0], *ROWS[1][:-1], CODES], "frame id 7 in row 1"),
        ([*ROWS[0], *ROWS[1][:-1], -1], "frame id -1 in row 1"),
        ([13, *ROWS[0][1:], *ROWS[1]], "text id 13 in row 0"),
        ([6, *ROWS[0][1:], *ROWS[1]], "text id 6 in row 0"),
        ([*ROWS[0], 7, 7, 7, *ROWS[1][3:]], "only padding as the text of row 1"),
    ],
)
def test_bad_rows_are_refused_by_name(path, values, cause):
    path.write_bytes(np.array(values, "<i4").tobytes())
    with pytest.raises(UserError, match=f"rows.bin .*{cause}"):
        opened(path)


def test_a_row_that_the_first_scan_passed_over_is_refused_when_it_is_read(path, monkeypatch):
    monkeypatch.setattr("lightning_video.methods.tokens.row_file.MAX_SCANNED", FORM.width)
    path.write_bytes(np.array([*ROWS[0], *ROWS[1][:-1], 99], "<i4").tobytes())
    file = opened(path)
    with pytest.raises(UserError, match="frame id 99 in row 1"):
        file.read(np.array([1]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grid": [2, 1]}, "model.grid"),
        ({"codec": "other"}, "codec.weights"),
        ({"boi": 11}, "text.specials"),
        ({"format": 2}, "upgrade"),
        ({"format": "1"}, "whole number"),
        ({"frame": 2}, "did you mean 'frames'"),
        ({"held_out": "1"}, "whole number"),
        ({"grid": 2}, "rows, columns"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(path, change, cause):
    file = path.with_suffix(".json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=f"rows.json .*{cause}"):
        opened(path)
