"""Text, tables, prompt files and their limits."""

import csv
import io
import itertools
import json
import tracemalloc
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_video.cli.helios_recipe.reading import Recipe
from lightning_video.core.errors import UserError
from lightning_video.datasets.listing import listed, rows_of
from lightning_video.datasets.prompts import read_prompts
from lightning_video.datasets.text_files import read_text
from lightning_video.media import limits
from lightning_video.methods.ldr.phyworld_file import read_split
from lightning_video.methods.perceiver.data.files import TaskFiles
from lightning_video.methods.removal.annotations import read_annotations

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
WORDS = "café é à naïve Ärger über señor ¿qué? São crème ação œuf 5€ 10° ½ Größe ÉTÉ déjà ??? a ab ~{x~} þú © µm"
MARKED = ["\u201chi\u201d", "it\u2019s", "a \u2013 b", "wait\u2026", "a\xa0b", "\x1b[31mred", "a +AGE-b"]


@pytest.mark.parametrize("encoding", [*ENCODINGS, "utf-32"])
def test_short_texts(encoding, tmp_path):
    words = [*WORDS.split(), *MARKED, *([] if encoding == "cp1252" else ["海", "у", "😀", "둥벡"])]  # noqa: RUF001
    pairs = map(" ".join, itertools.islice(itertools.product(words, words), 0, None, 11))
    for text in ["", *words, *(word + "\n" for word in words), *pairs]:
        (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_text(tmp_path / "a.txt") == text


def test_an_accent_far_into_a_file_and_what_is_no_text(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(b"a dog\n" * 50_000 + b"caf\xe9 au lait")
    assert read_prompts(path)[-1] == "café au lait"
    assert "UTF-8 if 'é au lait' is wrong" in caplog.text
    for raw in (b"PK\3\4\0\0\x08\0\xff", b"a \x81\x8d b"):
        path.write_bytes(raw)
        with pytest.raises(UserError, match="save it as UTF-8"):
            read_text(path)


PIECES = [*",;|\t\"' \n\\[]", "\r\n", ", ", '""', "a dog", "café", "\u2019", "path", "caption", "x.mp4", "0.mp4", "7"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@st.composite
def tables(draw):
    """The rows, and the name and bytes of a file that a standard writer makes of them."""
    encoding, end = draw(st.sampled_from(ENCODINGS)), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    word = draw(st.sampled_from(["runs"] if encoding == "cp1252" else ["runs", "海辺", "a\u2028b\x85\x1c😀"]))
    optional = draw(st.lists(st.sampled_from(["notes", "start_frame", "first_image", "split"]), unique=True))
    columns, rows = draw(st.permutations(["path", "caption", *optional])), []
    for n in range(draw(st.integers(1, 4))):
        row = {"path": f"{n}.mp4", "caption": draw(TEXTS) + word + draw(TEXTS), "notes": draw(TEXTS)}
        row |= {"start_frame": n, "first_image": f"{n}.png", "split": "train"}
        rows.append({name: row[name] for name in columns})
    kind, text = draw(st.sampled_from(["csv", "csv", "csv", "tsv", "json", "jsonl"])), io.StringIO()
    if kind == "json":
        text.write(json.dumps(rows, ensure_ascii=False, indent=draw(st.sampled_from([None, 2]))).replace("\n", end))
    elif kind == "jsonl":
        text.writelines(json.dumps(row, ensure_ascii=False) + end for row in rows)
    else:
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
        writer = csv.DictWriter(text, columns, delimiter=draw(st.sampled_from(",;\t|")), quoting=quoting)
        for row in [dict(zip(columns, columns, strict=True)), *rows]:
            writer.writerow(row)
            text.seek(text.tell() - 2)  # the writer quotes only the line ends that are in its own
            text.truncate()
            text.write(end)
    return rows, f"table.{kind}", text.getvalue().encode(encoding)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for n in range(4):
        (folder / f"{n}.mp4").touch()
        (folder / f"{n}.png").touch()
    return folder


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(table=tables())
def test_random_tables_are_read_back(table, clips):
    rows, name, raw = table
    (path := clips / name).write_bytes(raw)

    def words(row):
        return {name: str(value).split() for name, value in row.items()}

    found = rows_of(path)
    assert [words(row.record) for row, _ in found] == list(map(words, rows))
    assert [(s.path.name, s.caption) for _, s in found] == [(r["path"], " ".join(r["caption"].split())) for r in rows]
    assert [prompt.split() for prompt in read_prompts(path)] == [row["caption"].split() for row in rows]


A, B = 'A "red" café, at dusk', "Rain; then sun"
QUOTED = '"A ""red"" café, at dusk"'
PROMPTS = {
    "p.csv": [
        f"prompt\n{QUOTED}\n{B}\n",
        f"Prompt\n{A}\n\n{B}",
        f"{A}\n{B}\n",
        f"{QUOTED},\n{B},\n",
        f'My prompts\n\nid,Caption,seed\n1,{QUOTED},5\n2,"Rain;\nthen sun",6',
        f'sep=;\nText;Seed\n{A};1\n"{B}";2',
    ],
    "p.tab": [unicodedata.normalize("NFD", f"prompt\n{A}\n{B}").replace(" ", "\xa0")],
    "p.TSV": [f"video\tprompt\na.mp4\t{A}\nb.mp4\t{B}"],
    "p.json": [
        json.dumps([A, B], indent=1),
        json.dumps({"version": 1, "prompts": [A, B]}),
        json.dumps({"description": "mine", "data": [{"Prompt": A}, {"caption": [B, "other"]}]}),
        json.dumps({"prompt": {"0": A, "1": B}}),
        json.dumps({"a.mp4": A, "b.mp4": [B]}),
    ],
    "p.jsonl": [f"{json.dumps({'prompt': A, 'negative_prompt': 'x'})}\n\n{json.dumps(B)}\n", json.dumps([A, B])],
}


@pytest.mark.parametrize(("name", "text"), [(name, text) for name, texts in PROMPTS.items() for text in texts])
def test_forms_of_prompts(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_prompts(tmp_path / name) == [A, B]


@pytest.mark.parametrize(
    ("name", "lines"),
    [("p.txt", ["prompt", '["a", "b"]', '"a",  b']), ("p.csv", ["a dog, running", "a poster, text"])],
)
def test_prompts_that_only_look_like_a_table(name, lines, tmp_path):
    (tmp_path / name).write_text("\n".join(lines))
    assert read_prompts(tmp_path / name) == lines


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "idea,seed\na dog,1", "2 cells; add a header"),
        ("p.csv", "prompt_text\na dog", "may be a header or a prompt"),
        ("p.csv", "Prompt (English)\na dog", "may be a header or a prompt"),
        ("p.csv", "idea\na dog", "may be a header or a prompt"),
        ("p.csv", "id,prompt_en\n1,a dog\n2,a cat, asleep", "line 1 into 2 cells"),
        ("p.csv", "a dog runs\nText\na cat", "line 2 .* may be a header below a title"),
        ("p.json", '[["id1", "a dog"], ["id2", "a cat"]]', "entry 1 .* is a list"),
        ("p.json", '[["prompt"], ["a dog"]]', "entry 1 .* is a list"),
        ("p.csv", "prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("p.csv", "prompt,seed\na dog, running,1", "line 2 .* more cells"),
        ("p.csv", "prompt,seed\na dog,1\n,2", 'line 3 .* no "prompt"'),
        ("p.csv", "prompt\n", "holds no prompt"),
        ("p.json", '[{"idea": "a dog"}]', 'entry 1 .* no "prompt"'),
        ("p.json", '["a dog"', "not valid JSON"),
        ("p.json", "[" * 10_000, "nested too deeply"),
        ("p.jsonl", '"a dog"\na cat', "line 2 .* not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_doubtful_prompts_are_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / name)


def test_a_long_cell_of_several_lines_is_one_prompt(tmp_path):
    (tmp_path / "p.csv").write_text(f'prompt\n"{"word " * 30_000}\nmore"\na cat')
    assert read_prompts(tmp_path / "p.csv") == ["word " * 30_000 + "more", "a cat"]


def texts(path):
    (path.parent / "targets.json").write_text('["no", "yes"]')
    return TaskFiles(path=path, targets_path=path.parent / "targets.json").items("text_classification", False)


@pytest.mark.parametrize(
    "text",
    [
        "Reviews\n\ngood, class, fun\tyes\nbad\tno",
        "Reviews\ngood, class, fun;YES\nbad;No",
        '"good, class, fun",1\nbad,0.0',
        "Label\tid\tText\nyes\t7\tgood, class, fun\nno\t8\tbad",
        'Reviews, March\ntext,label,\n"good, class, fun",Yes,\n,,\nbad,no,',
    ],
)
def test_forms_of_text_classes(text, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    assert [item[1:] for item in texts(tmp_path / "a.tsv").training] == [
        (("good, class, fun",), {1: 1}),
        (("bad",), {0: 1}),
    ]


def test_a_first_row_with_a_wrong_label_is_no_title(tmp_path):
    (tmp_path / "a.tsv").write_text("good\tyse\nbad\tno")
    with pytest.raises(UserError, match=r"line 1 .* the label 'yse'"):
        texts(tmp_path / "a.tsv")


def test_a_table_of_classes_may_hold_its_splits(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,label,split\na,yes,train\nb,no,dev\nc,no,test\nd,no,")
    assert [[item.texts[0] for item in side] for side in texts(tmp_path / "a.csv")[:2]] == [["a", "d"], ["b"]]
    assert "Left out 1 rows" in caplog.text


@pytest.mark.parametrize(
    "text", ["a,1.png 0\nb 2.png\t1", "a,1.png;0\nb 2.png;1", 'Pictures\n\nLabel,File\n0,"a,1.png"\n1,b 2.png']
)
def test_forms_of_picture_classes(text, tmp_path):
    for name, content in {"a,1.png": "", "b 2.png": "", "a.txt": text, "t.json": '["no", "yes"]'}.items():
        (tmp_path / name).write_text(content)
    items = TaskFiles(path=tmp_path / "a.txt", targets_path=tmp_path / "t.json").items("classification", False)
    assert [(i.visual.sample.path.name, i.scores) for i in items.training] == [("a,1.png", {0: 1}), ("b 2.png", {1: 1})]


ROW = json.dumps({"image": "a.png", "prompt": "background", "notes": ['a "[,{\\', 2]})


def captions(path):
    return TaskFiles(path=path).items("caption", False)


@pytest.mark.parametrize(
    ("read", "name", "start", "row", "end"),
    [
        (listed, "m.csv", "Title\npath,caption\n", 'a.png,"two\nlines"\n', ""),
        (listed, "m.jsonl", "", ROW + "\n\n", ""),
        (listed, "m.json", '{"data": [', ROW + ",", "]}"),
        (read_prompts, "p.txt", "", "a dog\r", ""),
        (read_prompts, "p.csv", "prompt\n", "a dog\n", ""),
        (read_prompts, "p.json", "[", '"a, b",', "]"),
        (lambda path: read_annotations(path, "image"), "rows.jsonl", "", ROW + "\n", ""),
        (texts, "a.tsv", "", "good\tyes\n", ""),
    ],
)
def test_the_limit_on_rows_is_exact_and_is_found_without_reading(read, name, start, row, end, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROWS", 5)
    monkeypatch.setattr("lightning_video.datasets.json_files._BLOCK", 7)
    (tmp_path / "a.png").touch()
    (path := tmp_path / name).write_text(start + (row * 5).removesuffix(",") + end)
    read(path)
    path.write_text(start + (row * 6).removesuffix(",") + end)
    whole = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda self: whole(self) if self != path else pytest.fail("it was read"))
    with pytest.raises(UserError, match="the limit is 5 rows"):
        read(path)


@pytest.mark.parametrize("read", [captions, read_split])
def test_json_annotations_are_limited_too(read, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROWS", 5)
    (tmp_path / "a.json").write_text(json.dumps({"images": [{}] * 6}))
    with pytest.raises(UserError, match="the limit is 5 rows"):
        read(tmp_path / "a.json")


def test_a_line_without_end_is_refused_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_LINE", 2**20)
    (tmp_path / "p.txt").write_bytes(b"a dog " * 2**22)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="too long a line"):
            read_prompts(tmp_path / "p.txt")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def doubling(line):
    return "a0: &a0 x\n" + "\n".join(line.format(n=n + 1, m=n) for n in range(14))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "x" * 2**17, "the limit is 128 KiB"),
        (doubling("a{n}: &a{n} [*a{m}, *a{m}]"), "the limit is 10000 values"),
        (doubling("a{n}: ${{a{m}}}${{a{m}}}"), "the limit is 10000 values"),
        ("a: " + "[" * 1000, "nested too deeply"),
    ],
    ids=["bytes", "aliases", "references", "depth"],
)
def test_limits_on_a_recipe(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        Recipe.of([tmp_path / "a.yaml"])
