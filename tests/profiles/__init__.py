"""How the contract and strategy tests run each experiment. Every module here lists some in `PROFILES`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

FOOTAGE = Path(__file__).parents[1] / "footage"


class Profile(NamedTuple):
    tiny: Sequence[str] | None  # overrides that cut a run down to seconds; None for a size that only dry-runs
    roles: Sequence[str] = ()  # those that train; an experiment that names them joins the strategy tests
    agreement: Callable[[Path], Sequence[str]] = lambda micro: ()  # further overrides there, given a tiny transformer
    lora: Sequence[str] | None = None  # overrides with which `lora=` works; None where the regime takes none
    inexact: Sequence[str] = ()  # strategies that refuse it, or that a test of its own covers
    dry_run: Sequence[str] = ()  # what a user has to supply
    request: Mapping[str, object] = {}  # for `generate`
    generated: tuple[int, ...] = (11, 64, 64, 3)  # the shape of what that gives
    slow: Sequence[str] = ()  # "full" or "lora": the runs of the contract test that `make test` leaves out
    shown: int = 9  # frames that the comparison video has at least


def load():
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: profile for module in modules for name, profile in module.PROFILES.items()}
