"""The objects and settings that a run's own config.yaml describes."""

import dataclasses
from pathlib import Path
from typing import Any

from lightning_video import config
from lightning_video.core.errors import about
from lightning_video.core.run_dir import RunDir
from lightning_video.training.messages import log, messages
from lightning_video.training.settings import RunSettings


def _own_loggers(saved: dict[str, Any] | None) -> dict[str, Any] | None:
    if saved is None:
        return None
    if config.TARGET not in saved:
        return {name: each for name, each in saved.items() if _own_loggers(each)}
    if saved[config.TARGET].startswith("lightning_video."):
        return saved
    with messages():
        log.warning(
            "The run logged to %s, whose settings are not recorded; give it again to go on logging there.",
            saved[config.TARGET],
        )
    return None


class Resumed:
    def __init__(self, source: str | Path, trust: bool) -> None:
        with about("resume"):
            self.run = RunDir.open(source)
        self.saved, self.trust = config.with_weights(self.run.read_config(), self.run.pinned), trust

    def built(self, key: str) -> Any:
        return config.build(
            _own_loggers(self.saved[key]) if key == "logger" else self.saved[key], key, trust=self.trust
        )

    def settings(self, changed: dict[str, Any]) -> RunSettings:
        names = [field.name for field in dataclasses.fields(RunSettings)]
        recorded = {name: self.built(name) for name in names if name in self.saved and name not in changed}
        settings: RunSettings = config.build(recorded | changed, "", trust=True, kind=RunSettings)
        return settings
