import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from lightning_video.core.errors import UserError
from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.core.sweep_dir import Job, SweepDir
from lightning_video.data import scan
from lightning_video.datasets.listing import files_under, listed
from lightning_video.datasets.own_output import GENERATED
from lightning_video.media import limits
from tests.profiles import FOOTAGE
from tests.unit.test_video import EXPECTED


@pytest.mark.parametrize("folder", ["clips", "broken", "captions", "stills", "frames"])
def test_every_sample_is_kept_skipped_with_its_cause_or_ignored(folder, caplog):
    samples, skipped = scan(FOOTAGE / folder)
    captions, reasons = {sample.path: sample.caption for sample in samples}, dict(skipped)
    expected = {FOOTAGE / name: e for name, e in EXPECTED.items() if name.startswith(folder) and e["kind"] != "clutter"}
    assert {*captions, *reasons} == set(expected)
    for path, entry in expected.items():
        if entry["outcome"] == "error" or not entry["caption"]:
            assert any(word in reasons[path] for word in entry["cause_words"])
        else:
            assert captions[path] == entry["caption"]
            assert path.name in caplog.text or not entry.get("must_warn")
    assert folder != "broken" or "3 frames and needs at least 5" in reasons[FOOTAGE / "broken" / "too_short.mp4"]


@pytest.mark.parametrize("name", [name for name, entry in EXPECTED.items() if entry["kind"] == "manifest"])
def test_the_sample_manifests(name):
    found, rows = scan(FOOTAGE / name), EXPECTED[name]["rows"]
    assert found == scan((FOOTAGE / name).parent)
    assert [(s.path, s.caption) for s in found.samples] == [
        (FOOTAGE / row["file"], row["caption"]) for row in rows if "caption" in row
    ]
    for (path, reason), row in zip(found.skipped, [row for row in rows if "cause" in row], strict=True):
        assert path == FOOTAGE / row["file"]
        assert any(word in reason for word in row["cause_words"])


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def captions_in(folder):
    return {sample.path.relative_to(folder).as_posix(): sample.caption for sample in listed(folder).samples}


def reasons_in(folder):
    return {path.relative_to(folder).as_posix(): reason for path, reason in listed(folder).skipped}


A, B = 'A "red" café, at dusk', "Rain; then sun"
QUOTED = '"A ""red"" café, at dusk"'
CLIPS = {"videos/a.mp4": "", "videos/b.mp4": ""}
RECORDS = [{"Video Path": "videos/a.mp4", "Prompt": A}, {"id": 7, "path": "b.mp4", "captions": [B, "other"]}]
FORMS = {
    "excel": {"m.csv": f'sep=;\r\nFile Name;Text\r\na.mp4;{QUOTED}\r\n;\r\nb.mp4;"{B}"\r\n'.encode("cp1252")},
    "unicode text": {"m.tsv": f"video\tcaption\r\na.mp4\t{QUOTED}\r\nb.mp4\t{B}\r\n".encode("utf-16")},
    "unmarked utf-16": {"M.CSV": f"video|caption\na.mp4|{A}\nb.mp4|{B}".encode("utf-16-be")},
    "title and index": {"m.csv": f"My clips\n\n,fps,prompt,clip,\n0,24,{QUOTED},a.mp4,\n1,24,{B},b.mp4,\n"},
    "typed": {"m.csv": f'path, caption\ra.mp4, {QUOTED}\rb.mp4 , "Rain;\rthen sun"\r'},
    "no header": {"m.csv": f"videos/a.mp4,{QUOTED}\nvideos/b.mp4,{B}"},
    "no header, no quotes": {"m.csv": f"My clips\n\na.mp4,{A}\nb.mp4,{B}"},
    "no header, path last": {"m.csv": f"{QUOTED},a.mp4\n{B},b.mp4"},
    "several lines": {"m.csv": f'video,prompt,image\na.mp4,"A ""red"" café,\nat dusk",a.png\nb.mp4,{B},b.png'},
    "numpy lists": {"m.tsv": f"path\tcap\na.mp4\t['{A}' 'other']\nb.mp4\t\"['{B}'\n 'b' ... 'z']\""},
    "space after a quote": {"m.csv": f'path,text\n"a.mp4" , {QUOTED} \nb.mp4,{B}'},
    "no quotes, no suffix": {"m.csv": f"videoid;description\na;{A}\nb;{B}"},
    "json lines": {"m.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))},
    "json lines in .json": {"m.json": "\n".join(map(json.dumps, RECORDS))},
    "wrapped": {"m.json": json.dumps({"version": 1, "data": RECORDS}), "settings.json": '{"path": "x"}'},
    "by name": {"m.json": json.dumps({"a.mp4": A, "b.mp4": {"caption": B}})},
    "paired": {"Videos.txt": "videos\\a.mp4\r\nvideos\\b.mp4\r\n\r\n", "prompt.txt": f"{A}\n\n{B}"},
    "sidecars": {"videos/A.TXT": A.encode("utf-16-le"), "videos/b.mp4.caption": B.encode("utf-32")},
    "downloaded": {"videos/a.txt": A, "videos/b.txt": B, "videos/a.info.json": json.dumps(RECORDS[1])},
    "other sidecars": {"videos/a.json": json.dumps({"path": "a.mp4", "caption": A}), "videos/b.txt.txt": B},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_captions(form, tmp_path):
    make(tmp_path / "set", CLIPS | FORMS[form])
    assert captions_in(tmp_path) == {"set/videos/a.mp4": A, "set/videos/b.mp4": B}
    assert not reasons_in(tmp_path)


@pytest.mark.parametrize(
    "written",
    [
        ".\\Videos\\CAFÉ 1.MP4",
        "D:\\Users\\me\\set\\videos\\café 1.mp4",
        "/home/another/set/videos/café 1.mp4",
        "set/videos/café 1.mp4",
        "../set/videos//café 1.mp4",
        '"{folder}/videos/café 1.mp4"',
        "file://{folder}/videos/caf%C3%A9%201.mp4",
    ],
)
def test_styles_of_paths(written, tmp_path):
    name, folder = unicodedata.normalize("NFD", "videos/café 1.mp4"), tmp_path / "set"
    make(folder, {name: "", "m.json": json.dumps([{"path": written.format(folder=folder), "cap": A}])})
    (sample,), skipped = listed(folder)
    assert sample.path.samefile(folder / name)
    assert not skipped


def test_a_caption_never_goes_to_another_file(tmp_path):
    rows = ["other/a.mp4,one", "C:/cats/b.mp4,two", "C:/dogs/b.mp4,three", "c,four"]
    make(tmp_path, dict.fromkeys(["a.mp4", "b.mp4", "c.mp4", "c.mov"], "") | {"m.csv": "\n".join(["path,text", *rows])})
    assert captions_in(tmp_path) == {"b.mp4": "two"}
    assert "c.mov or c.mp4" in reasons_in(tmp_path)["c"]


def test_a_stray_quote_spoils_no_other_row(tmp_path):
    make(tmp_path, CLIPS | {"m.tsv": 'path\ttext\na.mp4\t"Stop, she says\nb.mp4\ta screen of 27"\n'})
    assert list(captions_in(tmp_path).values()) == ['"Stop, she says', 'a screen of 27"']


def test_bad_entries_are_reported_one_by_one(tmp_path, caplog):
    for name in ("a.mp4", "unlisted.mp4"):
        shutil.copy(FOOTAGE / "broken" / "good_neighbour.mp4", tmp_path / name)
    good = {"path": "a.mp4", "cap": ["panels"]}
    changes = [{"path": "gone.mp4"}, {"path": "x" * 300}, {"cut": [9, 2]}, {"cap": []}, {"path": None}]
    changes += [{"cut": [40, 50]}, {"crop": [0, 48, 0, 64]}, {"cut": ["20", "50"]}]
    lines = [json.dumps(good | change) for change in changes]
    found = scan(make(tmp_path, {"m.jsonl": "\n".join(["oops", *lines])}))
    causes = [
        "line 1 of",
        "not found",
        "not found",
        "cut",
        "empty",
        '"path"',
        "not listed",
        "0 frames",
        "leaves the frame",
    ]
    for item, cause in zip(found.skipped, causes, strict=True):
        assert cause in item.reason
    assert [sample.cut for sample in found.samples] == [(20, 50)]
    assert "ends after 33 frames" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m.json": '[{"path": "a.mp4", "cap": ["x"]}'}, "not valid JSON"),
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "one"}, "2 paths, but prompts.txt has 1"),
        ({"m.csv": "path,text\n", "n.csv": "path,text\n"}, "give the one to use"),
        ({"m.csv": "path,text\na.mp4,走る、犬。".encode("shift_jis")}, "save it as UTF-8"),
        ({"m.csv": "path,text,Text\na.mp4,one,two"}, "two columns named 'text'"),
        ({"m.csv": "a.mp4,one,24\nb.mp4,two,30"}, "parts line 1 into 3 cells"),
        ({"m.csv": "a.mp4,a dog\nb.mp4,a cat, asleep,val"}, "parts line 2 into 4 cells"),
        ({"m.csv": "a.mp4,a dog,0,30\nb.mp4,a cat"}, "parts line 1 into 4 cells"),
        ({"m.csv": 'a.mp4,"a dog, running",val\nb.mp4,a cat'}, "parts line 1 into 3 cells"),
        ({"notes.csv": "file,text\nb.mp4,blurry", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"notes.csv": "file,text,start_frame\na.mp4,glitch,5", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"notes.csv": "file,description,split\na.mp4,bad,test", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"rejected.csv": "b.mp4,blurry", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"video_ratings.csv": "file,text\na.mp4,good", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"labels.csv": "a.mp4,good", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"labels.json": '{"a.mp4": "good"}', "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"splits.csv": "path,split\na.mp4,tset", "videos/a.txt": A}, "line 2 of splits.csv: its split is 'tset'"),
        ({"splits.csv": "path,split\na.mp4,test,1", "videos/a.txt": A}, "more cells than there are columns"),
        ({"splits.csv": "path,split\na.mp4,val", "m.csv": "path,text,split\na.mp4,x,train"}, "another file gives"),
        ({"m.csv": 'path,text\na.mp4,"Stop\nb.mp4,a screen of 27"'}, "may be one row or several"),
        ({"m.csv": "path,text,split\na.mp4,one,trian"}, "line 2 of m.csv: its split is 'trian'"),
        ({"notes.csv": "file,text\na.mp4,blurry", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"notes.csv": "file,description\nb.mp4,blurry", "videos/a.txt": A}, "disagree, as for a.mp4"),
        ({"metadata.csv": "file,description\na.mp4,blurry", "videos/a.txt": A}, "disagree, as for a.mp4"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused_and_stops_no_other_folder(files, message, tmp_path):
    make(tmp_path / "bad", CLIPS | files)
    with pytest.raises(UserError, match=message):
        listed(tmp_path / "bad")
    assert captions_in(make(tmp_path, {"good/a.mp4": "", "good/a.txt": A})) == {"good/a.mp4": A}
    assert message in reasons_in(tmp_path)["bad"]


def test_nothing_is_dropped_without_a_word_but_clutter(tmp_path):
    names = ["a.mp4", "a.jpg", "b.braw", "c.mp4", "shots/f1.png", "shots/f2.png", "walk/1.png", "walk/2.png"]
    clutter = ["Thumbs.db", "~$m.csv", "@eaDir/a.mp4", "$RECYCLE.BIN/a.mp4", "__MACOSX/a.mp4", "walk/._1.png"]
    texts = {"a.txt": A, "b.txt": B, "walk/caption.txt": B, "m.csv": "Datei;Beschreibung\nc.mp4;ein Hund"}
    make(tmp_path, dict.fromkeys(names + clutter, "") | texts)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert captions_in(tmp_path) == {"a.mp4": A, "walk": B}
    causes = {
        "a.jpg": "thumbnail",
        "c.mp4": "no caption",
        "b.braw": "known kind",
        "shots": "frames",
        "m.csv": "columns",
    }
    assert {name: causes[name] in reason for name, reason in reasons_in(tmp_path).items()} == dict.fromkeys(
        causes, True
    )


def test_files_that_cannot_be_opened_stop_nothing(tmp_path):
    shutil.copy(FOOTAGE / "broken" / "good_neighbour.mp4", make(tmp_path, {"b.heic": "x"}) / "a.mp4")
    (tmp_path / "c.mp4").symlink_to("gone")
    samples, skipped = scan(make(tmp_path, {f"{name}.txt": A for name in "abc"}))
    assert [sample.path.name for sample in samples] == ["a.mp4"]
    assert "cannot be read as a picture" in skipped[0].reason
    assert "does not exist" in skipped[1].reason


def test_limits_on_text(tmp_path, monkeypatch):
    make(tmp_path, {"a.mp4": "", "a.txt": "x" * (2**20 + 1)})
    assert "limit is 1 MiB" in reasons_in(tmp_path)["a.mp4"]
    make(tmp_path, {"m.csv": "path,text\n" + "a.mp4,x\n" * 3})
    monkeypatch.setattr(limits, "MOST_ROWS", 2)
    with pytest.raises(UserError, match="limit is 2 rows"):
        listed(tmp_path)
    os.truncate(tmp_path / "m.csv", 2**31 + 1)
    monkeypatch.setattr(Path, "read_bytes", None)
    with pytest.raises(UserError, match="limit is 2048 MiB"):
        listed(tmp_path / "m.csv")


OWN = {"a.mp4": "", "a.txt": A, "b.mp4": "", "b.txt": B}


@pytest.mark.parametrize("rows", ["a.mp4,blurry\nb.mp4,keep", "a.mp4,blurry", "song.wav,loud"])
def test_notes_do_not_replace_caption_files(rows, tmp_path):
    make(tmp_path, OWN | {"notes.csv": f"file,description\n{rows}"})
    assert captions_in(tmp_path) == {"a.mp4": A, "b.mp4": B}
    assert "taken for notes" in reasons_in(tmp_path)["notes.csv"]
    assert {sample.caption for sample in listed(tmp_path / "notes.csv").samples} <= {"blurry", "keep"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.csv", "file,description,start_frame,end_frame\na.mp4,glitch here,5,20"),
        ("notes.csv", "file,description,split\na.mp4,reshoot,yes"),
        ("glitches.csv", "file,start_frame,end_frame\na.mp4,5,20"),
        ("clip_001.jsonl", '{"video": "clip_001.mp4", "caption": "lost"}'),
        ("clip_001.info.json", '[{"video": "clip_001.mp4", "caption": "lost"}]'),
        ("metadata.csv", "path,caption\ngone.mp4,lost"),
    ],
)
def test_notes_change_no_sample(name, text, tmp_path):
    before = listed(make(tmp_path, OWN)).samples
    assert listed(make(tmp_path, {name: text})).samples == before
    assert "taken for notes" in reasons_in(tmp_path)[name]


MARKED = [{"path": "a.mp4", "split": "val", "start_frame": 2, "end_frame": 9}, {"path": "c.mp4", "split": "test"}]


@pytest.mark.parametrize(
    "files",
    [
        {"my_sets.csv": "path,split,start_frame,end_frame\na.mp4,val,2,9\nc.mp4,test,,"},
        {"splits.csv": "path,split\na.mp4,val\nc.mp4,test", "metadata.csv": "path,start_frame,end_frame\na.mp4,2,9"},
        {"splits.json": json.dumps(MARKED)},
        {"splits.jsonl": "\n".join(map(json.dumps, MARKED)), "m.tsv": f"a.mp4\t{A}\nb.mp4\t{B}\nc.mp4\tx"},
        {"a.json": json.dumps(MARKED[0]), "c.mp4.json": '{"caption": "x", "Split": "test"}'},
    ],
)
def test_splits_and_cuts_apply_to_captions_from_elsewhere(files, tmp_path):
    make(tmp_path, OWN | {"c.mp4": ""} | files)
    samples, skipped = listed(tmp_path)
    assert [(s.caption, s.cut, s.split) for s in samples] == [(A, (2, 9), "validation"), (B, None, None)]
    assert [(path.name, "split is test" in reason) for path, reason in skipped] == [("c.mp4", True)]


def test_a_table_without_captions_may_be_given(tmp_path):
    make(tmp_path, OWN | {"parts.csv": "path,start_frame,end_frame\na.mp4,0,9\na.mp4,9,20"})
    assert [(s.caption, s.cut) for s in listed(tmp_path / "parts.csv").samples] == [(A, (0, 9)), (A, (9, 20))]


def test_a_manifest_says_when_it_replaces_caption_files(tmp_path, caplog):
    make(tmp_path, OWN | {"metadata.csv": f"file,caption\na.mp4,new\nb.mp4,{B}"})
    assert captions_in(tmp_path) == {"a.mp4": "new", "b.mp4": B}
    assert "replaces the caption files of 1 clips, such as a.mp4" in caplog.text


@pytest.mark.parametrize(
    "orphan",
    [
        '{"path": "train_N.mp4", "caption": "lost"}',
        '{"video": "a.mp4", "caption": "cut from it"}',
        '{"id": "train_N", "description": "lost"}',
        '[{"file": "old/train_N.mp4", "text": "lost"}]',
        '{"train_N.mp4": "lost"}',
        '{"path": "train_N.mp4", "caption": "lo',
    ],
)
@pytest.mark.parametrize("count", [1, 20])
def test_sidecars_whose_clips_are_gone_change_nothing(orphan, count, tmp_path, monkeypatch):
    make(tmp_path, OWN | {f"train_{n}.json": orphan.replace("N", str(n)) for n in range(count)})
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    assert captions_in(tmp_path) == {"a.mp4": A, "b.mp4": B}
    assert len(scans) < 5
    assert not reasons_in(tmp_path)


def test_a_clip_s_name_does_not_make_its_sidecar_a_manifest(tmp_path):
    for stem in ("video", "train_station"):
        make(tmp_path, OWN | {f"{stem}.json": json.dumps({"path": f"{stem}.mp4", "caption": "lost"})})
    assert captions_in(tmp_path) == {"a.mp4": A, "b.mp4": B}


def test_frame_and_split_columns(tmp_path):
    rows = ["0;9;Train", "9.0;1.200; val ", ";20;dev", "5;;", "NaN;-1;eval", "0;9;test", "9;2;", "1,000;2000;"]
    header = "path;text;Start Frame;end_frame;Split"
    make(tmp_path, {"a.mp4": "", "m.csv": "\n".join([header, *(f"a.mp4;x;{row}" for row in rows)])})
    samples, skipped = listed(tmp_path)
    assert [(sample.cut, sample.split) for sample in samples] == [
        ((0, 9), "train"),
        ((9, 1200), "validation"),
        ((0, 20), "validation"),
        ((5, limits.MOST_FRAMES), None),
        (None, "validation"),
    ]
    for (_, reason), cause in zip(skipped, ["split is test in line 7", "rising", "1,000"], strict=True):
        assert cause in reason
    assert len(listed(tmp_path, training=False).samples) == 6


def test_a_cut_must_agree_with_the_frame_columns(tmp_path):
    rows = [{"path": "a.mp4", "cap": "x", "cut": [2, 9], "start_frame": 2, "end_frame": end} for end in (9, 8)]
    (sample,), ((_, reason),) = listed(make(tmp_path, {"a.mp4": "", "m.json": json.dumps(rows)}))
    assert sample.cut == (2, 9)
    assert "remove either" in reason


def test_what_this_package_wrote_is_not_data(tmp_path):
    places = ["run/samples", "run/eval/videos", "run/mine", "sweep/0", "export/demo", "scored/videos", "made"]
    make(tmp_path, OWN | {f"{place}/0001{suffix}": "ours" for place in places for suffix in (".mp4", ".txt")})
    make(tmp_path, {f"made/{GENERATED}": "", "sweep/sweep.csv": "video,prompt\nx,y", "prepared/contact_sheet.png": ""})
    for run in ("run", "sweep/0"):
        RunDir(tmp_path / run).write_config({"regime": {}})
    SweepDir(tmp_path / "sweep").record(Job(0, [], "0"))
    write_json(tmp_path / "export/export.json", {"format": 1, "regime": "HistoryRegime"})
    write_json(tmp_path / "scored/scores.json", {"format": 1, "scores": {}})
    write_json(tmp_path / "prepared/report.json", {"format": 1, "kept": [{"path": "../a.mp4", "caption": "old"}]})
    theirs = {"config.yaml": "format: 1\n", "scores.json": "{}", "videos/c.mp4": "", "videos/c.txt": A}
    make(tmp_path / "theirs", theirs)
    assert captions_in(tmp_path) == {"a.mp4": A, "b.mp4": B, "theirs/videos/c.mp4": A}
    assert set(reasons_in(tmp_path)) == {"run", "sweep", "sweep/0", "export", "scored", "prepared", "made"}
    assert [file.name for file in files_under(tmp_path) if file.suffix in (".mp4", ".png")] == [
        "a.mp4",
        "b.mp4",
        "c.mp4",
    ]
    for named in ("run/eval/videos", "made"):
        assert captions_in(tmp_path / named) == {"0001.mp4": "ours"}
    assert len(listed(tmp_path / "run", training=False).samples) == 3
