"""Writing a run's LoRA as a file of its own while it trains."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from lightning_video.backbones.export.card import public_name
from lightning_video.core.checkpoint_file import Piece, joined
from lightning_video.core.errors import UserError
from lightning_video.core.files import publishing
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.strategy_hooks import on_rank_zero
from lightning_video.methods.base import Regime
from lightning_video.methods.latent import LatentRegime
from lightning_video.training.messages import log


def check_lora_exports(every: int | None, regime: Regime) -> None:
    if every is None:
        return
    if not isinstance(regime, LatentRegime):
        raise UserError(f"export_every: {type(regime).__name__} has no LoRA that other programs load; remove it")
    if (role := regime.roles[regime.main_role]).lora is None:
        raise UserError(
            "export_every writes a LoRA, and this run trains the whole model; remove it, or add +lora.rank=16"
        )
    if role.full:  # an experiment may set export_every by default, and must also run without it
        log.warning("export_every writes nothing, as a LoRA file cannot carry %s, which trains in full.", role.full[0])


def _gathered(regime: LatentRegime) -> dict[str, Tensor]:
    """Return the main role's LoRA, or its moving average, on rank 0. Every rank must call it."""
    saved, keys = regime.networks.saved(), regime.networks.trained_keys(regime.main_role)
    found: dict[str, Any] = {name: saved[key] for name, key in keys.items()}
    if not (pieces := {name: each.local.cpu() for name, each in found.items() if isinstance(each, Piece)}):
        return found
    ranks: list[Any] | None = [None] * regime.trainer.world_size if regime.trainer.is_global_zero else None
    torch.distributed.gather_object({name: each.clone() for name, each in pieces.items()}, ranks)
    return {name: joined([own[name] for own in ranks], found[name].shape) for name in pieces} if ranks else {}


class LoraExports(Callback):
    """Writes `loras/<name>_step<n>.safetensors` every `every` steps and at the end, before that step is saved."""

    def __init__(self, run: RunDir, name: str, every: int) -> None:
        self.run, self.name, self.every, self.exported_step = run, Path(name).name, every, 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if trainer.global_step % self.every == 0 or trainer.global_step == trainer.max_steps:
            self._export(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        """A run may stop before its last step."""
        if self.exported_step != trainer.global_step:
            self._export(trainer, pl_module)

    def _export(self, trainer: Trainer, regime: LatentRegime) -> None:
        self.exported_step = trainer.global_step
        if not regime.roles[regime.main_role].full:
            adapter = _gathered(regime)
            on_rank_zero(trainer.strategy, lambda: self._write(regime, adapter))

    def _write(self, regime: LatentRegime, adapter: dict[str, Tensor]) -> None:
        trained, step = (
            regime.result.with_adapter({name: each.cpu for name, each in adapter.items()}),
            regime.global_step,
        )
        facts = {"base": public_name(trained.adapted and trained.adapted.base), "step": step}
        prefixes = [regime.text.prefix, *(getattr(each, "prefix", "") for each in getattr(regime.data, "sources", ()))]
        facts |= {"trigger": ", ".join(dict.fromkeys(filter(None, (each.strip(" ,") for each in prefixes))))}
        for export in regime.result.exports(trained).values():
            if export.has_adapter:
                stem = "_".join(filter(None, [f"{self.name}_step{step}", export.expert]))
                with publishing(self.run.lora_dir / f"{stem}.safetensors") as draft:
                    export.save_snapshot(draft, facts)
