"""Exporting a trained latent model as a pipeline or a LoRA."""

import logging
from pathlib import Path
from typing import Any

from lightning_video.backbones.base import StockSampler
from lightning_video.backbones.export.card_code import code_notes
from lightning_video.backbones.export.lora_files import base_loras, file_name
from lightning_video.backbones.export.pipeline_files import (
    BasePipeline,
    base_pipeline,
    save_beside_adapter,
    save_pipeline,
)
from lightning_video.backbones.export.samplers import step_arguments
from lightning_video.backbones.export.sampling_record import as_argument, sampling_notes, sampling_record
from lightning_video.backbones.export.transformer import TransformerExport, exports_of
from lightning_video.backbones.stored import Stored
from lightning_video.core.errors import UserError
from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.methods.opening import load_metadata
from lightning_video.methods.prompting import DEFAULT_CHUNKS, PromptResult

log = logging.getLogger(__name__)


class LatentResult(PromptResult):
    formats = ("diffusers", "lora", "comfyui")

    def open_for_export(self, run: RunDir) -> None:
        """Load only the run's metadata. The export reads the stored weights directly, without a network."""
        self.regime.check_encoders_of(run)
        load_metadata(self.regime, run)

    def _sampling_record(self) -> dict[str, Any]:
        regime, backbone = self.regime, self._backbone
        record = sampling_record(
            backbone.sampler(regime.sampler), regime.shape, regime.history, backbone.comfyui_shifts
        )
        return record | ({"boundary": boundary} if (boundary := self._backbone.boundary) else {})

    def exports(self, trained: Stored) -> dict[str, TransformerExport]:
        return exports_of(trained, self.regime.window, self.regime.history)

    def stock_arguments(self) -> dict[str, Any]:
        """Return the stock pipeline's call arguments, apart from the sampler's settings."""
        window = self.regime.window
        return {
            "negative_prompt": self.regime.text.negative,
            "height": self.regime.clip_format.height,
            "width": self.regime.clip_format.width,
            "num_frames": (DEFAULT_CHUNKS if self.regime.history else 1) * self._rounded_frames(),
            "max_sequence_length": self.regime.text.length,
            **self._backbone.stock_arguments(window, self.regime.clip_format.fps),
        }

    def stock_class(self) -> str:
        return str(self._backbone.network_class.__name__)

    def check_export(self, folder: Path, format: str) -> None:
        super().check_export(folder, format)
        if format != "diffusers" and self.regime.roles[self.regime.main_role].lora is None:
            raise UserError(
                f"format={format} cannot carry fully trained tensors, such as patch_embedding.weight and the norms; "
                "use format=diffusers, or train with +lora.rank=16"
            )

    def _stock_sampler(self) -> StockSampler:
        return self._backbone.stock_sampler(self.regime.sampler, self.regime.shape)

    def _base_pipeline(self, trained: Stored) -> BasePipeline:
        weights = trained.adapted.base if trained.adapted else self.regime.roles[self.regime.main_role].weights
        return base_pipeline(weights, self.regime.text.source)

    def _write_sampling(self, folder: Path, arguments: dict[str, Any]) -> None:
        record = self._sampling_record()
        write_json(folder / "sampling.json", arguments | self.stock_arguments() | as_argument(record))

    def save(self, folder: Path) -> None:
        stock, trained = self._stock_sampler(), self.stored()
        if stock.levels is not None:
            unlisted = f"no stock scheduler's config gives the noise levels of {self.regime.sampler}"
            if self.regime.roles[self.regime.main_role].lora is not None:
                raise UserError(f"regime.sampler: {unlisted}; use format=lora, whose card sets them in code")
            log.warning("Sample this export with the program on its card, as %s.", unlisted)
        entries = {}
        for part, export in self.exports(trained).items():
            export.save_merged(folder / part)
            entries[part] = ["diffusers", self.stock_class()]
        if (pictures := self.regime.pictures) and pictures.image_encoder:
            entries |= pictures.image_encoder.save(folder)
        save_pipeline(folder, entries, stock, self._base_pipeline(trained), self.regime.codec, self.regime.text)
        self._write_sampling(folder, stock.arguments)

    def save_adapter(self, folder: Path, format: str) -> None:
        trained = self.stored()
        for export in self.exports(trained).values():
            if export.has_adapter:
                export.save_adapter(folder, format)
        try:
            stock = self._stock_sampler()
        except UserError:  # the adapter is still useful, and its card explains why no pipeline fits
            self._write_sampling(folder, step_arguments(self.regime.sampler))
        else:
            save_beside_adapter(folder, stock, self._base_pipeline(trained), self.regime.codec, self.regime.text)
            self._write_sampling(folder, stock.arguments)

    def further_facts(self, stored: Stored) -> dict[str, Any]:
        return {"prefix": self.regime.text.prefix, "base_loras": base_loras(stored)}

    def _source_prefixes(self) -> list[str]:
        data = (RunDir(folder).read_config().get("data") if (folder := self.regime.run_dir) else None) or {}
        sources = (data.get("sources") if str(data.get("_target_")).endswith(".VideoFolder") else None) or {}
        return list(dict.fromkeys(each["prefix"] for each in sources.values() if each.get("prefix")))

    def notes(self, format: str) -> list[str]:
        record, trained = self._sampling_record(), self.stored()
        exports = {} if format == "diffusers" else self.exports(trained)
        adapters = {part: file_name(format, each.expert) for part, each in exports.items() if each.has_adapter}
        notes = sampling_notes(record, self.regime.text, format, list(adapters.values()), self._source_prefixes())
        try:
            stock = self._stock_sampler()
        except UserError as error:
            return [*notes, f"No stock pipeline samples so; use `generate` on the run. In diffusers, {error}."]
        stock = stock._replace(flags=self._base_pipeline(trained).flags(stock))
        return notes + code_notes(
            adapters,
            self.stock_class(),
            stock,
            trained,
            self.regime.codec,
            self.regime.text,
            self.regime.pictures,
            self.regime.clip_format,
        )
