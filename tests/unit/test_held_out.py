"""Which frames of which files are trained on, held out and left out, at a run's start and when it goes on."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_video.core.batches import DataSpec, Encoding
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.errors import UserError
from lightning_video.data import Clips, Prompts, VideoFolder
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.clips import Samples, digest_of
from lightning_video.datasets.ranks import Ranks
from lightning_video.datasets.report import check_folder, write_report
from lightning_video.methods.tokens.data import RowBatchBuilder, TokenRows
from lightning_video.methods.tokens.row_file import RowFormat, write_rows
from lightning_video.options import HistoryWindow
from tests.made_footage import captioned, counter, patterns

CODEC = SimpleNamespace(fingerprint="f", channels=3, stride=8, encode=lambda pixels, draws: pixels)
TEXT = SimpleNamespace(
    fingerprint="f", length=4, negative="", prefix="", is_rounded=False, encode=lambda _: (torch.ones(2, 3), 2)
)


def regime(history=True):
    """It takes chunks of 9 frames, whose latents are their pixels."""
    needs = DataSpec(9, Encoding(CODEC, TEXT, HistoryWindow(chunk=9), 1), allows_short_clips=True, history=history)
    return SimpleNamespace(needs=lambda data: needs, check=lambda data: None, seed=0)


def filled(data, history=True, checkpoint=None):
    data.follow(regime(history), checkpoint)
    data.fill(data.settle(regime(history), Ranks(), lambda data: None), Ranks())
    return data


def videos(path, **settings):
    return VideoFolder(path, size=(48, 64), **settings)


def as_checkpoint(clip_format, kind, state):
    return {RECORD: {"clip_format": clip_format, "scores": {"clips": {}}}, "global_step": 1, kind: state}


def saved(data, released=False):
    """The first release recorded only a digest of what it trained on."""
    data.datasets, data.trainer = lambda regime: ((), ()), SimpleNamespace()
    data.trainer.lightning_module = SimpleNamespace(check_once=id, accumulate=1, trainer=data.trainer)
    data.epoch_steps, data.trainer.world_size, data.trainer.state = id, 1, SimpleNamespace(fn=None)
    data.setup("fit")
    state = {"clips": digest_of(data.splits.training)} if released else data.state_dict()
    return as_checkpoint(list(data.check()), type(data).__name__, state)


def shown(items, history=False):
    """The numbers on the frames of these chunks, as the cache has them."""
    chunks = [item.entry.read(n) for item in items for n in (range(item.chunks.stop) if history else item.chunks)]
    return {counter((frame + 1) * 127.5) for chunk in chunks for frame in chunk.permute(1, 2, 3, 0)}


def manifest(path, *rows):
    """A caption that names a split is also the row's split."""
    splits = {name: {"split": name} for name in ("train", "validation", "test")}
    path.write_text(json.dumps([{"path": n, "caption": c, "cut": cut, **splits.get(c, {})} for n, c, cut in rows]))
    return path


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize(
    "cuts",
    [
        [[0, 27], [9, 36], [18, 45], [27, 54]],
        [[first, first + 9] for first in range(0, 50, 4)],
        [[0, 60], [0, 18], [20, 40]],
    ],
)
def test_no_held_out_frame_is_trained_on_through_another_cut_link_or_copy(cuts, history, tmp_path):
    shutil.copy(captioned(tmp_path / "a.mp4", 60), tmp_path / "copy.mp4")
    (tmp_path / "link.mp4").symlink_to(tmp_path / "a.mp4")
    rows = [(("a.mp4", "copy.mp4", "link.mp4")[n % 3], "c", cut) for n, cut in enumerate(cuts)]
    sources = {str(n): {"path": manifest(tmp_path / f"{n}.json", *rows[n::2])} for n in range(2)}
    training, validation = filled(videos(None, sources=sources, validation=0.15), history).splits
    assert len(shown(validation)) >= 9
    assert not shown(training, history) & shown(validation)
    assert len(shown(training)) >= 25
    assert {item.source for item in training} == {0, 1}


def test_a_frame_that_a_higher_rate_repeats_is_on_one_side(tmp_path):
    training, validation = filled(videos(captioned(tmp_path / "a.mp4", 18, rate=8), fps=16)).splits
    assert (shown(training), shown(validation)) == (set(range(9)), set(range(13, 18)))


def test_marked_clips_take_the_place_of_the_share(tmp_path):
    captioned(tmp_path / "a.mp4", 60)
    path = manifest(tmp_path / "m.json", ("a.mp4", "train", [0, 54]), ("a.mp4", "validation", [20, 38]))
    training, validation = filled(videos(path)).splits
    assert (shown(training), shown(validation)) == (set(range(18)), set(range(20, 38)))
    assert shown(filled(videos(path), history=False).splits.training) == {*range(18), *range(45, 54)}
    assert not filled(videos(manifest(path, ("a.mp4", "train", [0, 54])))).splits.validation
    with pytest.raises(UserError, match="every clip is held out"):
        filled(videos(manifest(path, ("a.mp4", "validation", [0, 54]))))


def test_frames_that_are_marked_test_are_neither_trained_on_nor_chosen(tmp_path):
    shutil.copy(captioned(tmp_path / "a.mp4", 60), tmp_path / "copy.mp4")
    rows = ("a.mp4", "train", [0, 27]), ("a.mp4", "c", [30, 48]), ("copy.mp4", "test", [9, 60])
    training, validation = filled(videos(manifest(tmp_path / "m.json", *rows))).splits
    assert (shown(training), validation) == (set(range(9)), [])


def test_a_run_heeds_frames_that_are_marked_test_later(tmp_path):
    captioned(tmp_path / "a.mp4", 60)
    train, path = ("a.mp4", "train", [0, 27]), tmp_path / "m.json"
    checkpoint = saved(filled(videos(manifest(path, train, ("a.mp4", "validation", [30, 48])))))
    data = filled(videos(manifest(path, train, ("a.mp4", "test", [30, 48]))), checkpoint=checkpoint)
    assert (shown(data.splits.training), data.splits.validation, data.comparable) == (set(range(27)), [], False)
    checkpoint = saved(filled(videos(manifest(path, train))))
    data = filled(videos(manifest(path, train, ("a.mp4", "test", [9, 27]))), checkpoint=checkpoint)
    assert shown(data.splits.training) == set(range(9))
    assert data.changes(regime()).startswith("1 added")


def test_without_history_clips_are_used_to_their_end(tmp_path, caplog):
    caplog.set_level("INFO")
    path = captioned(tmp_path / "clips" / "a.mp4", 26)
    data = filled(videos(path, validation=0, cache=tmp_path / "cache"))
    assert shown(data.splits.training) == set(range(18))
    assert "8 of 26 frames are left out" in caplog.text
    write_report(tmp_path / "report", data)
    assert json.loads((tmp_path / "report" / "report.json").read_text())["kept"][0]["left_out"] == 8
    data = filled(videos(path, validation=0, cache=tmp_path / "cache"), history=False)
    assert shown(data.splits.training) == set(range(26))
    assert data.cache.made["latents"] == 1
    given = filled(Clips([(np.stack(patterns(26)), "a")], validation=0), history=False)
    assert shown(given.splits.training) == set(range(26))


@pytest.mark.parametrize("frames", [6, 8])
def test_both_chunks_of_a_short_clip_are_served_whole(frames, tmp_path):
    data = filled(videos(captioned(tmp_path / "a.mp4", frames), validation=0), history=False)
    (item,) = data.splits.training
    samples = Samples([item], data.needs.encoding, {}, None)
    assert item.chunks == range(2)
    assert all(samples._chunk(item, index).latents.equal(item.entry.read(index)) for index in item.chunks)


def test_clips_that_are_all_shorter_than_a_chunk_are_reported(tmp_path, caplog):
    captioned(tmp_path / "a.mp4", 7)
    filled(videos(tmp_path))
    assert "No clip has the 9 frames of a chunk at 16 fps, so the model trains on 5 at most" in caplog.text
    captioned(tmp_path / "b.mp4", 9)
    assert not filled(videos(tmp_path)).notes


@pytest.fixture
def clips(tmp_path):
    """Four clips of two chunks and a little, whose frames have the numbers 0 to 31."""
    for n in range(4):
        os.utime(captioned(tmp_path / "clips" / f"old{n}.mp4", 20, first=4 * n), (0, 0))
    return tmp_path / "clips"


def add_slow_clips(clips):
    for n in range(5):
        captioned(clips / f"new{n}.mp4", 14, first=40 + n, rate=8)


def held(data):
    return [(item.clip.key, item.clip.caption, item.chunks) for item in data.splits.validation]


@pytest.mark.parametrize("released", [False, True])
def test_a_run_keeps_its_rate_and_what_it_holds_out(clips, released):
    checkpoint = saved(first := filled(videos(clips, validation=0.3)), released)
    add_slow_clips(clips := clips.rename(clips.with_name("moved")))
    assert filled(videos(clips)).check().fps == 8
    for _ in range(2):
        data = filled(videos(clips, validation=0.3), checkpoint=checkpoint)
        assert (data.check().fps, held(data), data.comparable) == (16, held(first), True)
        assert sum(len(item.chunks) for item in data.splits.training) == 6 + 5 * 3
        checkpoint = saved(data)


def test_a_new_cut_of_held_out_frames_is_not_trained_on(tmp_path):
    captioned(tmp_path / "a.mp4", 60)
    checkpoint = saved(filled(videos(path := manifest(tmp_path / "m.json", ("a.mp4", "old", [0, 27])))))
    manifest(path, ("a.mp4", "edited", [0, 27]), ("a.mp4", "new", [20, 29]), ("a.mp4", "new", [30, 48]))
    training, validation = filled(videos(path), checkpoint=checkpoint).splits
    assert (shown(training), shown(validation)) == ({*range(18), *range(30, 48)}, set(range(18, 27)))
    assert (training[0].clip.caption, validation[0].clip.caption) == ("edited", "old")


def test_a_held_out_clip_that_is_gone_is_scored_while_the_cache_has_it(clips, tmp_path):
    checkpoint = saved(first := filled(videos(clips, validation=0.3)))
    first.splits.validation[0].clip.sample.path.unlink()
    data = filled(videos(clips, validation=0.3), checkpoint=checkpoint)
    assert (held(data), data.comparable) == (held(first), True)
    data = filled(videos(clips, validation=0.3, cache=tmp_path / "other"), checkpoint=checkpoint)
    assert (held(data), data.comparable) == (held(first)[1:], False)


def test_a_released_run_goes_on_with_the_chunks_that_it_had(tmp_path):
    """It dropped the ends of clips, and held out by clip."""
    captioned(tmp_path / "a.mp4", 60)
    path = manifest(tmp_path / "m.json", ("a.mp4", "c", [0, 20]), ("a.mp4", "c", [4, 24]))
    data = filled(videos(path, validation=0))
    first, second = sorted(data.splits.training, key=lambda item: item.clip.key)
    data.splits.training[:] = expected = [first._replace(chunks=range(1)), second]
    checkpoint = saved(data, released=True)
    for _ in range(2):
        data = filled(videos(path), history=False, checkpoint=checkpoint)
        assert digest_of(data.splits.training) == digest_of(expected)
        assert held(data) == [(first.clip.key, "c", range(1, 2))]
        checkpoint = saved(data)


def test_changes_are_told_without_encoding_wherever_the_folder_is(clips, monkeypatch):
    data = filled(videos(clips))
    checkpoint, released = saved(data), saved(data, released=True)
    monkeypatch.setattr(Cache, "_entry", None)
    data = videos(clips := clips.rename(clips.with_name("moved")))

    def changes(checkpoint):
        data.follow(regime(), checkpoint)
        return data.changes(regime())

    assert changes(checkpoint) == changes(released) == ""
    captioned(clips / "new.mp4", 9)
    assert changes(checkpoint) == changes(released) == "1 added (new.mp4)"
    (clips / "old0.txt").write_text("edited")
    captioned(clips / "old1.mp4", 9, first=50)
    (clips / "old2.mp4").unlink()
    (clips / "old3.mp4").rename(clips / "old3.mov")
    assert changes(checkpoint) == (
        "1 with another caption (old0.mp4); 1 replaced (old1.mp4); 1 added (new.mp4); 1 removed (old2.mp4)"
    )
    assert "differ" in changes(released)


def test_a_run_keeps_its_validation_prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("a\nb")
    checkpoint = saved(filled(Prompts(path)))
    path.write_text("new\nb\nc")
    data = filled(Prompts(path), checkpoint=checkpoint)
    assert [item.clip.caption for item in data.splits.validation] == ["a", "b"]
    assert data.changes(regime()) == "2 added ('new', 'c'); 1 removed ('a')"


FORM = RowFormat(1, 1, [1, 1], 100, 200, 199, 198, 197, "codec", "text")


def test_rows_that_are_added_do_not_move_the_held_out_ones(tmp_path):
    def opened(count, checkpoint):
        write_rows(tmp_path / "rows.bin", [torch.tensor([[100, n] for n in range(count)])], FORM, 2)
        (data := TokenRows(tmp_path / "rows.bin")).open(FORM, {})
        data.follow(regime(), checkpoint)
        return data, [list(part.numbers) for part in data.datasets(regime())]

    state = opened(5, None)[0].state_dict()
    data, numbers = opened(7, as_checkpoint([8, 8, 4], "TokenRows", state))
    assert (numbers, data.changes(regime())) == ([[0, 1, 2, 5, 6], [3, 4]], "2 rows added")


def test_prepare_replaces_only_what_it_wrote(clips, tmp_path):
    data, out = filled(videos(clips)), tmp_path / "out"
    write_report(out, data)
    for name in (mine := ["contact_sheet_annotated.png", "contact_sheet_2.png"]):
        shutil.copy(out / "contact_sheet.png", out / name)
    check_folder(out)
    write_report(out, data)
    assert {path.name for path in out.iterdir()} == {*mine, "contact_sheet.png", "report.json"}
    report = json.loads((out / "report.json").read_text())
    (out / "report.json").write_text(json.dumps({key: report[key] for key in report.keys() - {"sheets"}}))
    write_report(out, data)  # over a report of the first release
    (out / "contact_sheet.png").write_bytes(b"drawn on")
    with pytest.raises(UserError, match=r"contact_sheet\.png is not as prepare wrote it"):
        write_report(out, data)
    assert (out / "contact_sheet.png").read_bytes() == b"drawn on"
    (out / "report.json").write_text('{"kept": ["my own list"]}')
    with pytest.raises(UserError, match="give a new folder"):
        check_folder(out)


@pytest.mark.parametrize("name", ["rows.bin", "rows.json"])
def test_prepare_replaces_only_its_own_rows(name, tmp_path):
    write_rows(tmp_path / "rows.bin", [torch.tensor([[100, 1]])], FORM, 0)
    (builder := RowBatchBuilder(*[None] * 6)).check(tmp_path)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="is not as prepare wrote it"):
        builder.check(tmp_path)
