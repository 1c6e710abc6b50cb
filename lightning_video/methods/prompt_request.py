"""The settings of `generate` for a model that samples from prompts."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from lightning_video.core.demo import CAPTIONS
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Prefix, Whole, option
from lightning_video.core.request import Request
from lightning_video.datasets.prompts import read_prompts
from lightning_video.diffusion.samplers import Guidance
from lightning_video.weights.lora import LoraFiles


def _square(given: Any) -> Any:
    if isinstance(given, str) and not given.isdecimal():
        raise PydanticCustomError("size", "Input should be [height,width], or one number")
    return (given, given) if isinstance(given, int | str) else given


def _several(given: Any) -> Any:
    return given if isinstance(given, list | tuple) or given == "all" else [given]


@option
class Sampling:
    """How a prompt is sampled. What is None is the model's own."""

    size: Annotated[tuple[Count, Count], BeforeValidator(_square)] | None = None  # [height, width], or a square's side
    steps: Count | tuple[Count, ...] | None = None  # denoising steps; for a pyramid, those of each stage
    guidance: Guidance | None = None  # diffusers' guidance scale; 1 is none
    shift: Positive | None = None  # the shift of the noise levels
    negative: str | None = None  # the prompt that guidance steers away from
    prefix: Prefix | None = None  # in place of `text.prefix`; an empty one leaves out the trigger word
    loras: LoraFiles = ()  # LoRA files to sample through, such as a few-step accelerator


@option
class PromptRequest(Sampling, Request):
    prompt: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # several follow one another
    script: Location | None = None  # a file of prompts that follow one another
    hold: Count | None = None  # chunks for each of several prompts; 1 by default
    last: Location | None = None  # a picture to end on, for a model that takes one
    # The factor on the model's own LoRA, or without one on `loras`. Several are the columns of a grid.
    lora_strength: Annotated[tuple[float, ...], Field(min_length=1), BeforeValidator(_several)] | None = None
    # The run's steps, or checkpoint or LoRA files. Several are the rows of a grid.
    checkpoints: Annotated[Literal["all"] | tuple[Whole | Location, ...], BeforeValidator(_several)] | None = None

    @property
    def end(self) -> Path | None:
        return None if self.last is None else absolute(self.last)

    def prompts(self) -> list[str]:
        """Return a prompt for each chunk. The last one also serves any further chunks."""
        if (self.prompt is None) == (self.script is None):
            raise UserError(f'prompt: give one, such as prompt="{next(iter(CAPTIONS))}", or else script=<file>')
        if isinstance(self.prompt, str):
            if self.hold is not None:
                raise UserError("hold has no effect with a single prompt; remove it, or give script=<file>")
            return [self.prompt]
        with about("script"):
            prompts = self.prompt or read_prompts(absolute(self.script or ""))
        return [prompt for prompt in prompts for _ in range(self.hold or 1)]
