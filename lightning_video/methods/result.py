"""Generating and exporting with a trained regime."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.export.card import public_name, write_card
from lightning_video.backbones.stored import Readers, Stored, open_weights
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, check_writable, is_taken, publishing, unused
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.media.video_in import Video
from lightning_video.media.video_out import check_output, write_video

if TYPE_CHECKING:
    from lightning_video.methods.base import Regime

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Result:
    """Implements `generate` and `export` on top of a regime's `stream` and `save`."""

    formats: ClassVar[tuple[str, ...]] = ("diffusers",)  # the formats that `export` accepts
    keeps_lora_apart = False  # whether a run's LoRA is loaded beside an fp32 base, and not merged into it

    def __init__(self, regime: "Regime") -> None:
        self.regime = regime

    def open_for_export(self, run: RunDir) -> None:
        """Load as much of a run as `export` needs."""
        self.regime.restore(run)

    def request(self, **settings: Any) -> Request:
        request = self.regime.request_kind.of(settings, type(self.regime).__name__)
        self.regime.check_request(request)
        return request

    def encode_requests(self, requests: Iterable[Any]) -> None:
        """Encode the inputs of several requests at once, so that a large encoder is loaded only once."""

    def output_suffix(self, request: Any) -> str:
        """Return the suffix of the `generate` command's default output file."""
        return ".mp4"

    def check_output(self, request: Any, output: Path) -> None:
        check_output(output, input=request.source)

    def write(self, request: Any, output: Path) -> None:
        """Write the `generate` command's output: a video file, or a folder of PNGs."""
        write_video(output, self.frames(request), self.rate(request))

    def rate(self, request: Any) -> float:
        """Return the output's frame rate."""
        return self.regime.clip_format.fps

    def generate(self, request: Any) -> Video:
        video = torch.stack(list(self.frames(request)))
        return Video(video, torch.arange(len(video), dtype=torch.float64) / self.rate(request))

    def frames(self, request: Request) -> Iterator[Tensor]:
        self.check_built()
        with self.evaluating():
            with self.inference():
                stream = self.regime.stream(request)
            # Enter inference mode for each frame, so that it does not leak into the caller's loop.
            yield from iter(self.inference()(partial(next, stream, None)), None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the networks in eval mode, with their averaged weights."""
        training = [module for module in self.regime.modules() if module.training]
        self.regime.eval()
        try:
            with self.regime.networks.averaged():
                yield
        finally:
            for module in training:
                module.training = True

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turn gradients off, and autocast as the run's validation did."""
        dtype = _AUTOCAST.get(self.regime.precision)
        with (
            torch.no_grad(),
            torch.autocast(self.regime.device.type, dtype, cache_enabled=False) if dtype else nullcontext(),
        ):
            yield

    def check_built(self) -> None:
        if not hasattr(self.regime, "networks"):
            raise UserError("this regime has no weights yet; train it with fit, or open a run with load")
        if self.regime.networks.hooks.shards:
            raise UserError("this regime's weights are split over ranks; open its run directory with load")

    def stored(self) -> Stored:
        """Return the main network's weights, or their EMA if it has one. LoRA is merged before rounding to bf16."""
        if self.regime.restored is not None:
            return open_weights(self.regime.restored.source, self.regime.part)
        role = self.regime.roles[self.regime.main_role]
        if role.lora is None or role.weights is None:
            return Stored(
                self.regime.networks.configs[self.regime.main_role], self.regime.networks.merged(self.regime.main_role)
            )
        state = self.regime.networks.state_dict()
        adapter = {
            name: state[key].cpu for name, key in self.regime.networks.trained_keys(self.regime.main_role).items()
        }
        return self.with_adapter(adapter)

    def with_adapter(self, adapter: Readers) -> Stored:
        """Return the main network's starting weights, with these tensors as its LoRA."""
        role = self.regime.roles[self.regime.main_role]
        assert role.lora is not None and role.weights is not None
        base = role.start(self.regime.part).with_adapter(role.weights, adapter, role.lora.scale)
        return base._replace(config=self.regime.networks.configs[self.regime.main_role])

    def stock_network(self) -> Any:
        """Build the main network as its stock diffusers class."""
        stored = self.stored()
        return Stock(stored.config, self.regime.part).filled(stored.tensors)

    def save_network(self, folder: Path) -> None:
        if (own := self.regime.roles[self.regime.main_role].own) is not None:
            return own.save(folder, {name: read() for name, read in self.stored().tensors.items()})
        (network := self.stock_network()).save_pretrained(folder)
        torch.testing.assert_close(type(network).from_pretrained(folder).state_dict(), network.state_dict())

    @property
    def step(self) -> int:
        run = self.regime.restored
        return self.regime.global_step if run is None else int(run.checkpoint(verify=False)["global_step"])

    def stock_class(self) -> str:
        return str(self.regime.networks.configs[self.regime.main_role]["_class_name"])

    def check_export(self, folder: Path, format: str) -> None:
        """Check the format and the output folder, before any weights are loaded."""
        if format not in self.formats:
            known = " or ".join(f"format={each}" for each in self.formats)
            raise UserError(f"format={format} is not one that {type(self.regime).__name__} writes; use {known}")
        if is_taken(folder):
            raise UserError(f"output_dir: {folder} is not empty; give a new folder, or remove that one")
        with about("output_dir"):
            check_writable(folder)

    def export(self, output_dir: str | Path | None, format: str) -> Path:
        if self.regime.restored is None:
            self.check_built()
        if output_dir is None:
            if self.regime.run_dir is None:
                raise UserError("output_dir is missing, and this regime has no run directory; give a folder")
            output_dir = unused(RunDir(self.regime.run_dir).export_dir(format, self.step))
        self.check_export(folder := absolute(output_dir), format)
        with publishing(folder) as draft:
            self.regime.save(draft) if format == "diffusers" else self.save_adapter(draft, format)
            self._write_card(draft, format)
        return folder

    def save_adapter(self, folder: Path, format: str) -> None:
        """Write the main network's LoRA, in one of the further `formats`."""
        raise NotImplementedError

    def notes(self, format: str) -> list[str]:
        return self.regime.export_notes(format)

    def further_facts(self, stored: Stored) -> dict[str, Any]:
        """Return more entries for `export.json`."""
        return {}

    def _write_card(self, folder: Path, format: str) -> None:
        run, role, stored = self.regime.restored, self.regime.roles[self.regime.main_role], self.stored()
        live = run is not None and run.live
        facts = {
            "kind": format,
            "regime": type(self.regime).__name__,
            "class": self.stock_class(),
            "step": self.step,
            "ema": role.ema is not None and not live,
            "base": public_name(stored.adapted.base if stored.adapted else role.weights),
            **self.regime.clip_format._asdict(),
            **self.further_facts(stored),
        }
        scores = {} if live and role.ema else self.regime.scores.values  # the scores were measured with the EMA
        write_card(folder, facts, scores, self.notes(format))
