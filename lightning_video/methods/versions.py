"""Sampling a loaded model through further LoRAs, at other strengths, and with the weights of other steps."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_video.backbones.loras import frozen_patches, patch_of
from lightning_video.backbones.stored import open_weights
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.run_dir import LIVE, RunDir, by_step
from lightning_video.media.video_out import comparison
from lightning_video.methods.prompt_request import PromptRequest
from lightning_video.weights.lora import LoraFile
from lightning_video.weights.patch import applied

if TYPE_CHECKING:
    from lightning_video.methods.latent import LatentRegime


class Version(NamedTuple):
    """Other weights for the trained network: a checkpoint of its run, or LoRA files in place of its LoRA."""

    label: str = ""
    checkpoint: Path | None = None
    files: tuple[LoraFile, ...] = ()


def _run_of(regime: "LatentRegime") -> RunDir | None:
    return regime.restored or (RunDir(regime.run_dir) if regime.run_dir else None)


def _saved(regime: "LatentRegime") -> dict[int, Version]:
    """List the run's steps. A LoRA file stands for a deleted checkpoint, unless it holds more than was trained."""
    if (run := _run_of(regime)) is None:
        raise UserError("this model has no run, and so no steps; name LoRA files")
    files, name = dict[int, dict[str | None, LoraFile]](), Path(run.read_config().get("name", "")).name
    # Each expert takes one file of a step, and the run's own goes before a copy under another name.
    for path in sorted(run.lora_dir.glob("*.safetensors"), key=lambda p: (not p.name.startswith(f"{name}_step"), p)):
        if named := re.fullmatch(r".*_step(\d+)(_high|_low)?", path.stem):
            files.setdefault(int(named[1]), {}).setdefault(named[2], LoraFile(path=str(path)))
    if files and (stored := regime.result.stored()).adapted:
        holds_more = len(stored.adapted.adapters) > 1 or any(patch.continued for patch in stored.patches)
        files = {} if holds_more else files
    found = {step: Version(f"step {step}", files=(*each.values(),)) for step, each in files.items()}
    found |= {step: Version(f"step {step}", path) for step, path in by_step(run.checkpoint_dir, ".ckpt").items()}
    return dict(sorted(found.items()))


def _named(regime: "LatentRegime", given: int | str) -> Version:
    if isinstance(given, int):
        if given not in (saved := _saved(regime)):
            raise UserError(f"this run has kept nothing of step {given}; choose from: {', '.join(map(str, saved))}")
        return saved[given]
    if (path := absolute(given)).suffix != ".ckpt":
        patch_of(file := LoraFile(path=given), regime.main_config())
        return Version(path.stem, files=(file,))
    if (run := _run_of(regime)) is None or RunDir.open(path).path != run.path:
        raise UserError(f"{path} belongs to another run; give its LoRA file")
    return Version(path.stem, path)


def versions(regime: "LatentRegime", request: PromptRequest) -> list[Version]:
    with about("checkpoints"):
        if request.checkpoints == "all":
            return list(_saved(regime).values()) or [Version()]
        return [_named(regime, each) for each in dict.fromkeys(request.checkpoints or ())] or [Version()]


def check_versions(regime: "LatentRegime", request: PromptRequest) -> None:
    with about("loras"):
        for file in request.loras:
            patch_of(file, regime.main_config())
    role, chosen = regime.roles[regime.main_role], versions(regime, request)
    has_files = [bool(each.files) for each in chosen]
    if role.full and (request.lora_strength or any(has_files)):
        raise UserError(f"this run also trained {role.full[0]} in full, so its LoRA cannot be weakened or replaced")
    if request.lora_strength and not (role.lora or regime.result.own_loras or request.loras or all(has_files)):
        raise UserError("lora_strength has no effect, as this model has no LoRA; remove it, or add loras=<file>")


@contextmanager
def _through(regime: "LatentRegime", request: PromptRequest, files: Sequence[LoraFile], by: float) -> Iterator[None]:
    """Add the request's LoRAs, and scale the model's own `by` a strength. `files` take the place of its own."""
    networks, name, config = regime.networks, regime.main_role, regime.main_config()
    lora, own = regime.roles[name].lora, files or regime.result.own_loras
    patches = [patch_of(file, config).scaled(by) for file in own]
    patches += [patch_of(file, config).scaled(1 if lora or own else by) for file in request.loras]
    with ExitStack() as changes:
        if lora and (strength := 0 if files else by) != 1:
            changes.enter_context(networks.adapters[networks.base_of[name]].scaled(name, strength))
            patches += [patch.scaled(strength - 1) for patch in frozen_patches((), lora, config)]  # these are merged
        for patch in patches:
            changes.enter_context(applied(networks.network(name), patch, regime.device))
        yield


@contextmanager
def _swapping(regime: "LatentRegime") -> Iterator[Callable[[Path | None], None]]:
    """Yield a function that loads what a checkpoint of the run has trained. The model's own is put back at the end."""
    run = _run_of(regime)
    held: list[Path | None] = [None]

    def load(checkpoint: Path | None) -> None:
        if run is None or checkpoint == held[0]:
            return
        own = run.chosen or run.checkpoints()[-1]
        if (wanted := checkpoint or own) != (held[0] or own):
            stored = open_weights(f"{wanted}{LIVE * run.live}", regime.part)
            trained = stored.adapted.adapters[-1][0] if stored.adapted else stored.tensors
            regime.networks.set_weights(regime.main_role, trained)
        held[0] = checkpoint

    try:
        yield load
    finally:
        load(None)


def sampled(regime: "LatentRegime", request: PromptRequest, sample: Callable[[], Iterator[Tensor]]) -> Iterator[Tensor]:
    """Yield the frames that `sample` makes with the request's weights: of one clip, or of a labelled grid."""
    rows, strengths = versions(regime, request), tuple(dict.fromkeys(request.lora_strength or (1.0,)))
    with _swapping(regime) as load:

        def frames(version: Version, strength: float) -> Iterator[Tensor]:
            load(version.checkpoint)
            with _through(regime, request, version.files, strength):
                yield from sample()

        if len(rows) == len(strengths) == 1:
            yield from frames(rows[0], strengths[0])
            return
        cells = [[torch.stack(list(frames(version, strength))) for strength in strengths] for version in rows]
    labels, columns = [version.label for version in rows], [f"strength {strength:g}" for strength in strengths]
    if len(strengths) == 1:  # one row is easier to compare than one column
        cells, labels, columns = [[row[0] for row in cells]], columns if request.lora_strength else [""], labels
    if len(set(labels)) < len(labels):  # files of one name, in several folders
        labels = [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    yield from comparison(dict(zip(labels, map(torch.stack, cells), strict=True)), columns)
