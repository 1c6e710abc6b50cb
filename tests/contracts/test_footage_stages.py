"""Footage on its way from `prepare` to a run, and from one run to the next."""

import shutil

import lightning_video as lv
from lightning_video.core.run_dir import RunDir
from lightning_video.data import scan
from lightning_video.regimes import HistoryRegime
from tests.tiny import FOOTAGE, command, overrides, train

CLIP = FOOTAGE / "clips" / "plain_bt709.mp4"


def test_prepare_then_two_stages(micro, tmp_path, caplog):
    data = ["data=folder", f"data.path={CLIP}", f"data.cache={tmp_path}/cache", "steps=0", "text.prefix=ohwx, "]
    first = [
        *data,
        f"weights={micro}",
        "data.size=[32,48]",
        "data.fps=12",
        "data.validation=0.1",
        f"output_dir={tmp_path}/first",
    ]
    command("prepare", *overrides("history", *first, "data.lengths=[9]"))
    command("run", *overrides("history", *first))
    assert "1 chunks to train on, 1 held out" in caplog.text
    second = train("history", tmp_path / "second", *data, f"weights={tmp_path}/first")
    assert lv.load(second).clip_format == (32, 48, 12)
    assert RunDir(second).read_config()["regime"]["text"]["prefix"] == "ohwx, "


def test_json_about_something_else_is_no_manifest(tmp_path):
    shutil.copy(CLIP, tmp_path / "a.mp4")
    (tmp_path / "a.txt").write_text("a caption")
    (tmp_path / "playlist.info.json").write_text('{"id": "PL1", "description": "my videos"}')
    assert [sample.caption for sample in scan(tmp_path).samples] == ["a caption"]


def test_a_linked_manifest_with_list_cells_and_dotted_names(tmp_path):
    shutil.copy(CLIP, tmp_path / "...and then.mp4")
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "2b").write_text("""path,caption\n...and then.mp4,"['a dog', 'a hound']"\n""")
    (tmp_path / "train.csv").symlink_to(tmp_path / "blobs" / "2b")
    command("prepare", "data=folder", f"data.path={tmp_path}/train.csv", "dry_run=true", f"output_dir={tmp_path}/out")
    assert '"a dog"' in (tmp_path / "out" / "report.json").read_text()


def test_reduced_targets_train_on_full_size_history(micro, tmp_path, monkeypatch):
    seen, losses = set(), HistoryRegime.losses

    def spy(self, batch, *rest):
        seen.add((batch.chunks[0].latents.shape[-1], batch.chunks[0].history.frames.shape[-1]))
        return losses(self, batch, *rest)

    monkeypatch.setattr(HistoryRegime, "losses", spy)
    data = ["data=folder", f"data.path={CLIP}", "data.size=[64,64]", "data.reductions=[2,4]"]
    train("history", tmp_path, *data, f"weights={micro}", "steps=3")
    assert seen == {(8, 8), (4, 8), (2, 8)}
