"""The report in a real browser."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from lightning_video.reports.run import write_run_report
from tests.contracts.test_report import CAPTIONS, with_captions

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
# The report allows no script, so a page beside it holds it in a frame and watches.
WATCHER = """<iframe src="report.html" width="1200" height="4000"></iframe><script>
const frame = document.querySelector("iframe");
frame.onload = async () => {
  const page = frame.contentDocument, videos = [...page.querySelectorAll("video")];
  const played = video => video.error || video.played.length && video.played.end(0) > 0.3;
  for (let n = 0; n < 600 && !videos.every(played); n++) await new Promise(done => setTimeout(done, 100));
  console.log("SEEN" + encodeURIComponent(JSON.stringify({
    videos: videos.map(video => [video.videoWidth, video.played.length && video.played.end(0)]),
    captions: [...page.querySelectorAll("li")].map(item => item.textContent),
    curves: page.querySelectorAll("polyline").length,
  })) + "END");
};
</script>"""


def seen_in(folder):
    (folder / "watcher.html").write_text(WATCHER)
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    line = [BROWSER, "--headless", "--no-first-run", "--allow-file-access-from-files", "--enable-logging=stderr"]
    line += [*(f"--disable-{each}" for each in quiet), f"--user-data-dir={folder / 'profile'}"]
    line += ["--window-size=1250,2000"]  # a video starts by itself only when it is in view
    line += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with subprocess.Popen([*line, (folder / "watcher.html").as_uri()], stderr=subprocess.PIPE, text=True) as browser:
        try:
            found = next(match for text in browser.stderr if (match := re.search(r"SEEN(\S+)END", text)))
        finally:
            browser.terminate()
    return json.loads(unquote(found[1]))


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_its_videos_play_and_its_captions_stay_text(micro, tmp_path):
    seen = seen_in(write_run_report(with_captions(micro, tmp_path / "run")).parent)
    assert len(seen["videos"]) == 2
    assert all(width > 0 and seconds > 0.3 for width, seconds in seen["videos"])
    assert seen["captions"] == CAPTIONS
    assert seen["curves"] >= 4
