"""Pinning the weights that a run starts from to one checkpoint or Hub commit, and protecting that checkpoint."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_video import config
from lightning_video.core.errors import UserError, WriteError
from lightning_video.core.hub import HubError, HubId, is_hub_id
from lightning_video.core.option import joined
from lightning_video.core.run_dir import BEST, LIVE, STARTER, RunDir
from lightning_video.regimes import Regime
from lightning_video.training.messages import log


def _base(source: str) -> RunDir | None:
    """Return the run that `source` names, if it could still be resumed. A starter cannot be."""
    with suppress(UserError):  # the regime's own check says what is wrong
        if Path(source).is_absolute() and (run := RunDir.open(source)).environment_file.exists():
            return run
    return None


def _pinned(source: str) -> str:
    if is_hub_id(source):
        with suppress(HubError):  # the regime's own check says what is wrong
            return str(HubId.of(source).pinned())
    if (run := _base(source)) is None or not (run.chosen or run.checkpoints()):
        return source
    return f"{run.chosen or run.checkpoints()[-1]}{LIVE * run.live}"


def narrows(exact: str, loose: str) -> bool:
    """Whether `exact` is `loose`, one checkpoint of that run, or one commit of that Hub repository."""
    if exact.endswith(LIVE) != loose.endswith(LIVE):
        return False
    exact, loose = exact.removesuffix(LIVE), loose.removesuffix(LIVE)
    if (run := RunDir(Path(exact))).chosen and str(run.path) == loose.removesuffix(BEST):
        return True
    if is_hub_id(exact) and is_hub_id(loose) and not HubId.of(loose).is_pinned and HubId.of(exact).is_pinned:
        return exact.partition("@")[0].casefold() == loose.partition("@")[0].casefold()
    return exact == loose


def sources_of(regime: Regime) -> dict[str, str]:
    return config.weights_in(config.describe(regime))


def _replaced(value: Any, key: str, sources: Mapping[str, str]) -> Any:
    """Replace weight sources inside our own options. A user's class may mean something else by `weights`."""
    if not any(each.startswith(f"{key}.") for each in sources):
        return value
    if isinstance(value, dict):
        return {name: _replaced(each, joined(key, name), sources) for name, each in value.items()}
    if not (dataclasses.is_dataclass(value) and any("lightning_video." in k.__module__ for k in type(value).__mro__)):
        return value
    own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return type(value)(
        **{n: sources.get(joined(key, n)) or _replaced(v, joined(key, n), sources) for n, v in own.items()}
    )  # type: ignore[misc]


def set_sources(regime: Regime, sources: Mapping[str, str]) -> None:
    """Replace the regime's weight sources, by dotted key, and rebuild it if any has changed."""
    if other := {key: sources[key] for key, given in sources_of(regime).items() if sources[key] != given}:
        regime.rebuild(**{name: _replaced(value, name, other) for name, value in regime.arguments.items()})


def pin_weights(regime: Regime, recorded: Mapping[str, str]) -> None:
    """Pin each source to a checkpoint or Hub commit: the `recorded` one if it fits, or else the newest."""
    given = sources_of(regime)
    known = {key: recorded[key] for key in given.keys() & recorded.keys() if narrows(recorded[key], given[key])}
    set_sources(regime, {key: _pinned(source) for key, source in (given | known).items()})


def keep_available(run: RunDir, key: str, source: str) -> None:
    """Keep `source` available to `run`: copy a starter or a LoRA, or protect a checkpoint from `keep_last`."""
    if source.startswith(STARTER) or ".lora.weights" in key:
        run.pin(source)
    if (base := _base(source)) is not None and base.chosen is not None:
        try:
            base.keep(base.chosen, f"{run.path} stands on it.")
        except WriteError as error:
            log.warning(
                "%s cannot be marked as needed (%s), so keep_last may delete it if its owner resumes that run. "
                "To be safe, start from a copy.",
                base.chosen,
                error.strerror,
            )
