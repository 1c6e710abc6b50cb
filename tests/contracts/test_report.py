"""report.html. tests/learning/test_browser.py opens it in a browser."""

import csv
import json
import math
import shutil
from html.parser import HTMLParser

import pytest

from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.core.tables import write_csv
from lightning_video.reports import charts
from lightning_video.reports.run import write_run_report
from tests.tiny import summary

CAPTIONS = ['<script>alert("x")</script> & <img src=x>', "=HYPERLINK(1)", "海辺, {{ 7 * 7 }}", "-1 +2\n@line"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def with_captions(micro, folder):
    run = RunDir(shutil.copytree(micro, folder, ignore=shutil.ignore_patterns("export*", "starters")))
    index = json.loads(run.sample_index_file.read_text())
    run.sample_index_file.write_text(json.dumps(index | {"captions": CAPTIONS}))
    run.log_file.write_text(f"Warning: {CAPTIONS[0]}\n")
    return run


def test_it_is_self_contained_and_captions_stay_text(micro, tmp_path):
    page = Page(write_run_report(with_captions(micro, tmp_path / "run")))
    assert set(CAPTIONS) <= set(page.texts)
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 2
    assert all(source.startswith("data:video/mp4") for source in sources)
    assert {f"{summary(micro)[name]:.4g}" for name in ("val/loss", "val/loss_before")} <= set(page.texts)
    assert {"train/loss", "val/loss", f"Warning: {CAPTIONS[0]}"} <= set(page.texts)


def test_it_shows_an_evaluation(micro, tmp_path):
    run = with_captions(micro, tmp_path / "run")
    write_json(run.path / "eval" / "scores.json", {"format": 1, "step": 1, "scores": {"motion": 0.125}})
    assert {"Evaluation at step 1", "motion", "0.125"} <= set(Page(write_run_report(run)).texts)


def test_it_is_made_from_the_torn_files_of_a_killed_run(micro, tmp_path):
    run = with_captions(micro, tmp_path / "run")
    run.summary_file.unlink()
    run.metrics_file.write_text(run.metrics_file.read_text() + "2,0.")
    (run.sample_dir / "step_00000001.mp4").write_bytes(b"")
    texts = Page(write_run_report(run)).texts
    assert any("at step 1 of 1" in text for text in texts)
    assert f"{summary(micro)['val/loss']:.4g}" in texts


def test_a_spreadsheet_takes_captions_as_text_and_numbers_as_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ({"caption": caption, "score": -1.5} for caption in CAPTIONS))
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["caption"] for row in rows] == [CAPTIONS[0], f"'{CAPTIONS[1]}", CAPTIONS[2], f"'{CAPTIONS[3]}"]
    assert {row["score"] for row in rows} == {"-1.5"}


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-2, 5, math.nan], [1e-6, 1, 1e3], [0.5], list(range(5000))])
def test_a_chart_keeps_its_points_in_its_frame(values):
    chart = charts.chart("loss", {"run": list(enumerate(values))})
    (line,) = chart.lines
    assert 0 < len(line.points) <= charts.MOST_POINTS
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in line.points)
    assert len(chart.up) >= 2


def test_a_chart_s_points_lie_on_the_ticks_of_their_values():
    chart = charts.chart("loss", {"run": [(0, 1.0), (10, 3.0)]}, {"teacher": 2.0})
    up, across = ({text: at for at, text in ticks} for ticks in (chart.up, chart.across))
    assert chart.lines[0].points == [(across["0"], up["1"]), (across["10"], up["3"])]
    assert {y for _, y in chart.lines[1].points} == {up["2"]}


def test_it_holds_no_absolute_path(micro, tmp_path):
    run = with_captions(micro, tmp_path / "Jo (at home), a=b" / "run")
    config = run.read_config()
    config["data"]["cache"] = "/home/Jo Smith, Jr./cache"
    config["regime"]["transformer"]["weights"] = "/home/jo/base/checkpoints/step_00000002.ckpt"
    run.write_config(config)
    lines = [f"Results: {run.path}", "Warning: '/mnt/My Clips/a.mp4' has no val/loss; see https://example.org/a/b"]
    run.log_file.write_text("\n".join([*lines, "data.path was /mnt/jo/a and is now /mnt/jo/b.", "{path:/mnt/jo/c}"]))
    (run.sample_dir / "step_00000001.mp4").write_bytes(b"")
    text = "\n".join(Page(write_run_report(run)).texts)
    assert not [word for word in (str(tmp_path), "Jo", "/mnt", "/home", "jo/", "My Clips") if word in text]
    for kept in (
        "cache: cache",
        "weights: base/checkpoints/step_00000002.ckpt",
        "Results: run",
        "'a.mp4' has no val/loss; see https://example.org/a/b",
        "data.path was a and is now b.",
    ):
        assert kept in text
