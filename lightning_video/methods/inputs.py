"""Adapting a Trainer's input: one of our data modules, a loader of plain batches, or requests to predict."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from lightning import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_video.core.errors import UserError
from lightning_video.core.request import Request
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.plain import Plain
from lightning_video.methods.checks import check_bases
from lightning_video.methods.opening import add_frozen_roles

if TYPE_CHECKING:
    from lightning_video.methods.base import Regime


def _source(trainer: Trainer, stage: str) -> Any:
    """Return Lightning's private data source for a stage. No public view exists before the model is built."""
    loops: dict[str, Any] = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(stage, trainer.predict_loop)._data_source


def _one_loader(source: Any) -> Any:
    """Return a source's only loader, unwrapped from a list of one. Refuse several."""
    if isinstance(loader := type(source).dataloader(source), list | tuple) and len(loader) == 1:
        (loader,) = loader
    if isinstance(loader, list | tuple | Mapping) and loader:
        raise UserError(
            f"data: a {type(loader).__name__} stands for several loaders; give one DataLoader for each stage, and "
            "score further ones with trainer.validate"
        )
    return loader


def _data_of(trainer: Trainer, stage: str, kind: type[Plain]) -> RegimeData | None:
    """Return our data module, a `Plain` adapter for another loader, or None if its batches are already ours."""
    if isinstance((source := _source(trainer, stage)).instance, RegimeData):
        return source.instance
    held_out = trainer.fit_loop.epoch_loop.val_loop._data_source
    for each in (source, held_out):
        cast(Any, each).dataloader = partial(_one_loader, each)
    with isolate_rng():
        if stage == "fit" and trainer.limit_val_batches and held_out.is_defined():
            held_out.dataloader()  # a refusal inside Lightning's own call would leave DataLoader patched for good
        loader = source.dataloader()
        if (first := next(batches := iter(loader), None)) is None:
            raise UserError("data: the loader gives no batch")
    if batches is loader and not source.is_module():  # a generator cannot begin again
        source.instance = itertools.chain([first], batches)
    return None if hasattr(first, "sample_index") else kind(trainer, first, loader)


def _is_request(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Mapping)


def _load_requests(trainer: Trainer) -> None:
    """Wrap a list of prompts in a DataLoader. Lightning would take each prompt for a loader of letters."""
    if isinstance(given := (source := _source(trainer, "predict")).instance, str):
        given = [given]
    if isinstance(given, list | tuple) and all(map(_is_request, given)):
        source.instance = DataLoader(given, collate_fn=list)  # type: ignore[arg-type]


def set_up(regime: "Regime", stage: str) -> None:
    """Check a regime against what its Trainer was given, and get it ready for that."""
    if stage == "predict":
        return _load_requests(regime.trainer)
    if stage == "fit":
        regime.precision = regime.trainer.precision
        if regime.run_dir is None:  # under a plain Trainer
            check_bases(regime)
            if not regime.trainer.global_step:  # an earlier Trainer may have scored the teacher on other clips
                regime.scores.clear()
    if (data := _data_of(regime.trainer, stage, regime.plain_kind)) is None:
        regime.data = None
    else:
        regime.check_once(data)
    if isinstance(data, Plain):
        data.setup(stage)
    if stage != "fit" and hasattr(regime, "networks"):
        add_frozen_roles(regime)


def requests_in(batch: Any, kind: type[Request]) -> list[dict[str, Any]]:
    """Return each sample's `generate` settings. A bare string is the prompt, or the input if there is no prompt."""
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
