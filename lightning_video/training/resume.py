"""The objects and settings that a run's own config.yaml describes."""

from pathlib import Path
from typing import Any

from lightning_video import config
from lightning_video.backbones.as_trained import as_trained
from lightning_video.core.errors import about
from lightning_video.core.run_dir import RunDir
from lightning_video.training.messages import log, messages
from lightning_video.training.settings import RECORDED, RunSettings


def _own_loggers(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    if config.TARGET not in saved:
        return {name: each for name, each in saved.items() if _own_loggers(each)}
    if str(saved[config.TARGET]).startswith("lightning_video."):
        return saved
    with messages():
        log.warning(
            "The run logged to %s, whose settings are not recorded; give it again to go on logging there.",
            saved[config.TARGET],
        )
    return None


def recorded(run: RunDir) -> dict[str, Any]:
    """Return a run's config, with each base run resolved to the checkpoint that it was trained on."""
    return run.read_config() | {"regime": as_trained(run)}


class Resumed:
    """Rebuilds a stored run's objects, under `trust`, before they are mixed with anything that the user gave."""

    def __init__(self, source: str | Path, trust: bool) -> None:
        with about("resume"):
            self.run = RunDir.open(source)
        self.saved, self.trust = config.with_weights(recorded(self.run), self.run.pinned), trust

    def built(self, key: str) -> Any:
        return config.build(
            _own_loggers(self.saved[key]) if key == "logger" else self.saved[key], key, trust=self.trust
        )

    def settings(self, changed: dict[str, Any], trainer: dict[str, Any]) -> RunSettings:
        """Return the run's settings, overridden key by key with `changed` and `trainer`."""
        kept = {name: value for name, value in (self.saved.get("trainer") or {}).items() if name not in trainer}
        own = {name: self.built(name) for name in RECORDED if name in self.saved and name not in changed}
        given = own | changed | {"trainer": config.build(kept, "trainer", trust=self.trust) | trainer}
        settings: RunSettings = config.build(given, "", trust=True, kind=RunSettings)
        return settings
