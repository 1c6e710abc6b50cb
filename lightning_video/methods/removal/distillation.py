"""Knowledge distillation from a teacher's outputs and features, with Moebius's adaptive weights (arXiv 2606.19195).

Tensors are `[B, C, ...]`, of any rank. The terms are named `task`, `features`, `output` and `perceptual`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.core.option import Positive, Whole, option
from lightning_video.engine.role import Role
from lightning_video.methods.removal.probes import Probes

Taps = Annotated[tuple[Whole, ...], Field(min_length=1)]
Layer = Literal["tap", "output"]  # the last weight before the student's tap, or before its output
# (whether it is the teacher's, the blocks to tap) -> a network's prediction and the outputs of those blocks
Predict = Callable[[bool, Sequence[int]], tuple[Tensor, Sequence[Tensor]]]
Norm = Callable[[str, Layer], Tensor]  # the norm of a term's gradient at that weight


def channel_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) of the softmax over channels, summed over positions and averaged over the batch."""
    ours, theirs = ((x / temperature).log_softmax(1) for x in (student, teacher))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@option
class FeatureTaps:
    """The student and teacher blocks whose outputs are matched. Blocks are numbered in the order in which they run."""

    student: Taps = (2,)  # the student's block of each pair
    teacher: Taps = (2,)  # the teacher's block of each pair, whose output must have the same shape
    weights: tuple[Positive, ...] | None = None  # one for each pair; 1 by default
    kl_temperature: Positive | None = None  # if set, use a KL over channels at this temperature, not the squared error

    def __post_init__(self) -> None:
        if len({len(self.student), len(self.teacher), len(self.weights or self.student)}) > 1:
            raise UserError("student, teacher and weights differ in length; give one entry of each for every pair")

    def check(self, student: Sequence[Sequence[int]], teacher: Sequence[Sequence[int]]) -> None:
        """Refuse pairs whose shapes differ, given the shape of every tap of both networks."""
        for ours, theirs in zip(self.student, self.teacher, strict=True):
            if ours >= len(student) or theirs >= len(teacher) or student[ours] != teacher[theirs]:
                listed = [
                    ", ".join(f"{index}: {'x'.join(map(str, shape))}" for index, shape in enumerate(shapes))
                    for shapes in (student, teacher)
                ]
                raise UserError(
                    f"student tap {ours} does not match teacher tap {theirs}; choose taps of one shape. "
                    f"The student has {listed[0]}. The teacher has {listed[1]}"
                )

    def __call__(self, student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
        """The loss, given the chosen taps of each network in the order of the pairs."""
        temperature = self.kl_temperature
        pairs = [(s.float(), t.float()) for s, t in zip(student, teacher, strict=True)]
        distances = [F.mse_loss(*pair) if temperature is None else channel_kl(*pair, temperature) for pair in pairs]
        weighted = [w * d for w, d in zip(self.weights or [1.0] * len(pairs), distances, strict=True)]
        return sum(weighted[1:], weighted[0])


@option
class Distillation:
    """What a student copies from its teacher."""

    weight: Positive = 0.01
    features: FeatureTaps | None = FeatureTaps()
    output: bool = True  # match the teacher's prediction

    def __post_init__(self) -> None:
        if self.features is None and not self.output:
            raise UserError("neither features nor output is copied; set one, or remove the teacher")


@option
class Perceptual:
    """A distance between the clean latents and those that a prediction implies."""

    weight: Positive = 0.5
    # An object, named by `_target_` in a config, that maps (estimate, truth) to each sample's distance. L1 by default.
    distance: Callable[[Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if inspect.isroutine(self.distance):
            raise UserError("distance is a function, which a run's config cannot name; give an instance of a class")

    def __call__(self, estimate: Tensor, truth: Tensor) -> Tensor:
        if isinstance(self.distance, nn.Module):
            self.distance.to(truth.device).requires_grad_(False).eval()
        return (self.distance or F.l1_loss)(estimate.float(), truth.float()).mean()


def adaptive_factors(terms: Sequence[str], norm: Norm) -> dict[str, Tensor | float]:
    """Return a factor for each term that balances their gradient norms. This calls `norm` up to five times.

    `output` and `perceptual` are scaled to match `task` at the output, and all three to match `features` at the tap.
    """
    common: Tensor | float = 1.0
    if "features" in terms:
        common = (norm("features", "tap") / (norm("task", "tap") + 1e-4)).clamp(max=1e4)
        common = common + (common == 0)  # otherwise a student that starts as its teacher would never move
    factors = {"features": 1.0, "task": common}
    if others := [term for term in terms if term not in factors]:
        task = norm("task", "output")
        factors |= {term: common * (task / (norm(term, "output") + 1e-6)).clamp(max=1e6) for term in others}
    return {term: factors[term] for term in terms}


def weighted(terms: Mapping[str, Tensor], weights: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    """Scale each term's gradient by its weight, but keep its unweighted value for logging."""
    return {name: term.detach() + weights[name] * (term - term.detach()) for name, term in terms.items()}


class Objective:
    """The task's loss, with the terms of a teacher and a perceptual distance, and their weights."""

    def __init__(
        self, teacher: Role | None, copied: Distillation, perceptual: Perceptual | None, weight: float, adaptive: bool
    ) -> None:
        if teacher is None and copied != Distillation():
            raise UserError("distillation has no effect without a teacher; add teacher=<a run of this experiment>")
        if teacher is not None and teacher.optim is not None:
            raise UserError("the teacher stays frozen; remove teacher.optim")
        self.copies_output, self.taps = bool(teacher and copied.output), copied.features if teacher else None
        self.perceptual, self.adaptive = perceptual, adaptive
        self.weights = {"task": weight, "features": copied.weight, "output": copied.weight}
        self.weights |= {"perceptual": perceptual.weight} if perceptual else {}

    def __call__(
        self, predict: Predict, probes: Probes, task: Callable[[Tensor], tuple[Tensor, Tensor]], clean: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the terms and the student's prediction, from which `task` gives its loss and the clean estimate."""
        with probes.watching() if self.adaptive else nullcontext():
            predicted, features = predict(False, self.taps.student if self.taps else ())
        loss, estimate = task(predicted)
        terms = {"task": loss} | ({"perceptual": self.perceptual(estimate, clean)} if self.perceptual else {})
        if self.taps or self.copies_output:
            with torch.no_grad():
                taught, taught_features = predict(True, self.taps.teacher if self.taps else ())
            terms |= {"features": self.taps(features, taught_features)} if self.taps else {}
            terms |= {"output": F.mse_loss(predicted, taught)} if self.copies_output else {}
        factors = adaptive_factors(list(terms), lambda t, at: probes.norm(terms[t], at)) if self.adaptive else {}
        return weighted(terms, {name: self.weights[name] * factors.get(name, 1.0) for name in terms}), predicted
