"""What a Trainer was given: one of our data modules, a loader of plain batches, or requests to predict."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_video.core.errors import UserError
from lightning_video.core.request import Request
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.plain import Plain


def _source(trainer: Trainer, stage: str) -> Any:
    """Lightning has no public view of a loader before it has built the model."""
    loops: dict[str, Any] = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(stage, trainer.predict_loop)._data_source


def data_of(trainer: Trainer, stage: str, kind: type[Plain]) -> RegimeData:
    """Our data module, or else its stand-in, which has seen the loader's first batch."""
    if isinstance((source := _source(trainer, stage)).instance, RegimeData):
        return source.instance
    with isolate_rng():
        if isinstance(loader := source.dataloader(), list | tuple) and len(loader) == 1:
            (loader,) = loader
        if isinstance(loader, list | tuple | Mapping):
            raise UserError(f"data: a {type(loader).__name__} stands for several loaders; give one DataLoader")
        if (first := next(batches := iter(loader), None)) is None:
            raise UserError("data: the loader gives no batch")
    if batches is source.instance:  # a generator cannot begin again
        source.instance = itertools.chain([first], batches)
    return kind(trainer, first)


def check_kind(regime: str, data: RegimeData, kind: type[RegimeData]) -> None:
    if not isinstance(data, kind):
        kinds = ", ".join(sorted(each.__name__ for each in kind.__subclasses__() if not issubclass(each, Plain)))
        raise UserError(
            f"data: {regime} cannot train on {type(data).__name__}; choose data of the kind {kinds or kind.__name__}"
        )


def _is_request(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Mapping)


def load_requests(trainer: Trainer) -> None:
    """Lightning would take a list of prompts for as many loaders, each of single letters."""
    if isinstance(given := (source := _source(trainer, "predict")).instance, str):
        given = [given]
    if isinstance(given, list | tuple) and all(map(_is_request, given)):
        source.instance = DataLoader(given, collate_fn=list)  # type: ignore[arg-type]


def requests_in(batch: Any, kind: type[Request]) -> list[dict[str, Any]]:
    """The settings of `generate` for each sample. Text alone is the prompt, or without prompts the input."""
    key = "prompt" if "prompt" in {field.name for field in dataclasses.fields(kind)} else "input"
    if isinstance(batch, Mapping) and all(isinstance(each, list | tuple | Tensor) for each in batch.values()):
        columns = (each.tolist() if isinstance(each, Tensor) else each for each in batch.values())
        return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]
    samples = [batch] if _is_request(batch) else batch
    if not (isinstance(samples, list | tuple) and all(map(_is_request, samples))):
        raise UserError(
            f"predict cannot use this {type(batch).__name__}; give a batch of {key}s as text, or of mappings with the "
            f'settings of generate, such as {{"{key}": ..., "seed": 1}}'
        )
    return [
        dict(each) if isinstance(each, Mapping) else {key if isinstance(each, str) else "input": each}
        for each in samples
    ]
