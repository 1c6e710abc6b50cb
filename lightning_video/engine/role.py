"""One network's part in a regime: its architecture, starting weights, what trains and how."""

from typing import Annotated, Literal

from pydantic import Field

from lightning_video.core.errors import UserError
from lightning_video.core.option import Location, Whole, option
from lightning_video.engine.optim import Optim
from lightning_video.models.architecture import Architecture, Stock, class_of
from lightning_video.models.lora import Lora
from lightning_video.models.stored import read_config


@option
class Ema:
    """A moving average of what the role trains. Validation, `generate` and `export` use it."""

    decay: Annotated[float, Field(gt=0, lt=1)] = 0.99
    start: Whole = 0  # until this step the average is a plain copy

    def rate(self, updates: int) -> float:
        """The share that the old average keeps, given how many updates came before this one since `start`."""
        return min(self.decay, (1 + updates) / (10 + updates)) if updates > 0 else 0.0


@option
class Role:
    model: Architecture | None = None  # by default, the architecture that the weights were saved with
    weights: Location | None = None  # a run directory, a diffusers folder, a Hub id or starter:<name>; random if absent
    lora: Lora | None = None  # train an adapter instead of the weights
    optim: Optim | None = None  # frozen if absent
    ema: Ema | None = None
    recompute: bool = False  # gradient checkpointing, block by block
    frozen_dtype: Literal["float32", "bfloat16"] = "float32"  # of weights that do not train; the others are fp32

    def __post_init__(self) -> None:
        if self.weights is None and self.model is None:
            raise UserError("there is neither a model nor weights; set one of them")
        if self.weights is None and self.shares_base:
            raise UserError("weights=null would leave a frozen network random; give weights, or train it in full")
        if self.optim is None and (self.lora or self.ema or self.recompute):
            raise UserError("lora, ema and recompute need a role that trains; give it an optim, or remove them")
        if not self.shares_base and self.frozen_dtype != "float32":
            raise UserError("frozen_dtype has no effect when every weight trains; add a lora, or remove it")

    @property
    def shares_base(self) -> bool:
        """Whether the weights stay frozen, so that other roles can use the same copy."""
        return self.optim is None or self.lora is not None

    def architecture(self, part: str) -> Architecture:
        """Reads configs only. `part` is the component's name in a diffusers folder."""
        if self.weights is None:
            assert self.model is not None
            if "_class_name" in (config := self.model.config()):
                class_of(config, part)
            return self.model
        stored = read_config(self.weights, part)
        if self.model is None:
            return Stock(stored, part)
        for name, value in self.model.config().items():
            if not name.startswith("latents_") and stored.get(name, value) != value:
                raise UserError(f"the model has {name}={value}, but the weights have {stored[name]}; remove the model")
        return self.model
