"""`Regime`, the base of every training method: it checks and builds its roles, and saves and uses the result."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from lightning_video.core.batches import DataSpec
from lightning_video.core.devices import HOST, best_device
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import global_seed, recording
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.plain import Plain
from lightning_video.datasets.plain_clips import PlainClips
from lightning_video.engine.module import RoleModule
from lightning_video.engine.networks import Heads, Networks
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Losses as Losses
from lightning_video.engine.strategy_hooks import StrategyHooks, hooks_of
from lightning_video.media.video_in import Video, frame_rate
from lightning_video.methods import checks, inputs, opening
from lightning_video.methods.checkpoint import load, save
from lightning_video.methods.history_layers import roles_for_history
from lightning_video.methods.pretrained import pretrained_arguments
from lightning_video.methods.result import Result
from lightning_video.weights.lora import Lora


class Regime(RoleModule):
    """A training method. In each `training_step`, every role that is due makes one update.

    The constructor only describes; weights appear in `configure_model`. A subclass supplies `losses`, and where they
    mean something `validate`, `stream` and `save`.

    Args:
        roles: The networks, by name. The first is the main one, which `generate` and `export` use.
        accumulate: Batches whose gradients are averaged into one update.
    """

    data_kind: ClassVar[type[RegimeData]] = RegimeData  # the class of data module that it trains on
    plain_kind: ClassVar[type[Plain]] = PlainClips  # the class that reads the batches of any other loader
    request_kind: ClassVar[type[Request]] = Request  # the settings that `generate` takes
    result_kind: ClassVar[type[Result]] = Result  # the class that generates and exports
    chunk_frames = 9  # frames in each sample, unless `needs` is overridden
    arguments: dict[str, Any]
    loaded = False  # whether `load` made it
    precision: str = "32-true"  # the precision that it was trained in, and generates in
    restored: RunDir | None = None  # the run that it was opened from

    def __init__(self, roles: Mapping[str, Role], accumulate: int = 1) -> None:
        super().__init__(roles, accumulate)
        if next(kind for kind in type(self).__mro__ if kind.__module__.startswith("lightning_video.")) is not Regime:
            checks.refuse_own_modules(self)

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Record a subclass's constructor arguments, so that a run saves those and not its base's."""
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls) and not hasattr(cls.__init__, "__wrapped__"):
            cls.__init__ = recording(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def from_pretrained(
        cls, weights: str | Path, *, lora: Lora | None = None, optim: Optim | None = None, **arguments: Any
    ) -> Self:
        """Build a regime that is ready to `fit` from `weights`: a run, a starter, a diffusers folder or a Hub id.

        A run of this class passes on its settings, but for those of the trained role; other weights bring their
        encoders and window. `arguments` take precedence. They are the constructor's, further fields of the trained role
        such as `recompute`, and `trust` as for `load`. A frozen role such as `teacher` may be given as its weights.
        """
        return cls(**pretrained_arguments(cls, str(weights), lora, optim or Optim(), arguments))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, *, trust: bool = False, **arguments: Any
    ) -> Self:
        """Open a checkpoint as `load` does, on the device `map_location`. `arguments` replace the saved ones.

        Lightning's `strict` and `weights_only` are accepted, and both always hold.
        """
        arguments = {name: value for name, value in arguments.items() if name not in ("strict", "weights_only")}
        regime, run = opening.regime_from_run(checkpoint_path, trust, None, cls, **arguments)
        return cast(Self, opening.open_run(regime, run, map_location))

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Return `from_pretrained`'s default arguments for weights that were not trained by this class."""
        return {}

    @classmethod
    def fill_pretrained_arguments(cls, arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Complete `from_pretrained`'s `arguments` with any that follow from those that the user has `given`."""
        return arguments

    # What a subclass supplies.

    def needs(self, data: Any) -> DataSpec:
        """Return what the regime needs from its data module: by default, pixels with their captions."""
        return DataSpec(self.chunk_frames, history=False)

    @property
    def uses_history(self) -> bool:
        """Whether its transformers are given earlier frames."""
        return False

    def heads(self) -> dict[str, Heads]:
        """Return extra modules by role. Each is trained by that role's optimizer."""
        return {}

    def run_defaults(self) -> dict[str, Any]:
        """Return the default settings of `fit` for this regime."""
        return {}

    def stream(self, request: Any) -> Iterator[Tensor]:
        """Generate uint8 `[H, W, 3]` frames, one at a time."""
        raise UserError(f"{type(self).__name__} does not generate video")

    def save(self, folder: Path) -> None:
        """Write the main network in the layout of diffusers."""
        self.result.save_network(folder)

    def export_notes(self, format: str) -> list[str]:
        """Return extra paragraphs for the model card."""
        return []

    def check(self, data: Any) -> None:
        """Refuse settings that do not fit each other or the data. Only configs and headers are read."""
        self.clip_format = data.check()
        checks.check_roles(self)

    def check_request(self, request: Any) -> None:
        """Refuse what `generate` could not use. No weights have been loaded yet."""
        if request.source is not None:
            with about("input"):
                frame_rate(request.source)

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each frozen model that the trained weights depend on."""
        return dict(self.networks.fingerprints)

    # Building.

    def config_of(self, role: str) -> dict[str, Any]:
        with about(f"regime.{role}.weights"):
            return self.roles[role].architecture(self.part).config()

    def setup(self, stage: str) -> None:
        inputs.set_up(self, stage)

    def on_predict_start(self) -> None:
        self.clip_format = self.trained_format or opening.known_format(self)

    def check_once(self, data: RegimeData) -> None:
        if self.data is not data:
            checks.check_data_kind(self, data)
            self.check(data)
            self.data = data

    def configure_model(self) -> None:
        if not hasattr(self, "networks"):
            hooks = hooks_of(self.trainer.strategy) if self._trainer else StrategyHooks()
            device = self.trainer.strategy.root_device if self._trainer else HOST
            if self.part == "transformer":
                self.roles = roles_for_history(self.roles, self.uses_history, self.run_dir)
            with HOST:  # Lightning has made the GPU the default device
                self.networks = Networks(self.roles, self.part, hooks, self.seed, self.heads(), device)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        if self.restored is not None:
            raise UserError("a loaded run cannot be trained; resume it, or give it as the weights of a new regime")
        return self.networks.hooks.make_optimizers(self.networks.trainees())

    def restore(self, run: RunDir) -> Self:
        """Load a run's main network and no other network, to generate or export."""
        opening.load_metadata(self, run)
        self.networks = opening.result_networks(self, run)
        return self.eval()

    def rebuild(self, **changes: Any) -> None:
        """Rebuild the regime from its `arguments`, dropping its weights. Saved checkpoints are not affected."""
        arguments = self.arguments | changes
        self.__dict__.clear()
        type(self).__init__(self, **arguments)

    def on_best_device(self) -> Self:
        return self.to(best_device())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        load(self, checkpoint)

    # Using the result.

    @cached_property
    def result(self) -> Result:
        return self.result_kind(self)

    def generate(self, prompt: str | None = None, **settings: Any) -> Video:
        """Generate a clip. `settings` are those of the `generate` command, such as `frames`, `seed` and `input`."""
        return self.result.generate(self.request(prompt=prompt, **settings))

    def predict_step(self, batch: Any, batch_idx: int) -> list[Video]:
        seeded: dict[str, Any] = {"seed": global_seed()}
        return [self.generate(**seeded | settings) for settings in inputs.requests_in(batch, self.request_kind)]

    def request(self, **settings: Any) -> Request:
        return self.result.request(**settings)

    def export(self, output_dir: str | Path | None = None, format: str = "diffusers") -> Path:
        """Write a folder with a model card: the whole model, or with `format` "lora" or "comfyui" its adapter.

        By default it is a new folder in the run directory.
        """
        return self.result.export(output_dir, format)
