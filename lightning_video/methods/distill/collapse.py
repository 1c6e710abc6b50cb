"""Detecting a student's collapse from the ratios of its sample statistics to the teacher's."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

GAP = "val/teacher_gap"
# Less than this is noise, so a still or grey teacher gives ratios of 1 and no alarm.
_FLOORS = {"motion": 0.02, "saturation": 0.02, "diversity": 2.0, "sharpness": 1.0}
_LEAST_RATIO = 0.02  # ratios are clamped to this, so that the gap stays finite


class Collapse(NamedTuple):
    name: str
    trait: str
    limit: float  # below 1, ratios under it are this collapse; above 1, ratios over it


COLLAPSES = (
    Collapse("frozen motion", "motion", 0.5),
    Collapse("erratic motion", "motion", 2.5),
    Collapse("oversaturation", "saturation", 1.4),
    Collapse("washed-out colour", "saturation", 0.5),
    Collapse("mode collapse", "diversity", 0.5),
    Collapse("blur", "sharpness", 0.5),
    Collapse("noise", "sharpness", 2.5),
)


def ratios(student: Mapping[str, float], teacher: Mapping[str, float]) -> dict[str, float]:
    """Return `<trait>_ratio`, student over teacher, for each trait, and `teacher_gap`, their mean |log|.

    Where a judge has scored `follows_prompt`, its ratio counts towards the gap too.
    """
    found = {
        f"{name}_ratio": student[name] / teacher[name] if teacher[name] > floor else max(student[name] / floor, 1.0)
        for name, floor in _FLOORS.items()
        if math.isfinite(teacher[name])
    }
    terms = list(found.values())
    if teacher.get("follows_prompt"):
        terms.append(min(student["follows_prompt"] / teacher["follows_prompt"], 1.0))
    gap = sum(abs(math.log(max(term, _LEAST_RATIO))) for term in terms) / len(terms) if terms else math.nan
    return found | {GAP.removeprefix("val/"): gap}


def suffixed_ratios(suffix: str, student: Mapping[str, float], teacher: Mapping[str, float]) -> dict[str, float]:
    """Return the `ratios` of the student at another number of steps, which leave the judge's score out."""
    found = ratios(student, {name: teacher[name] for name in _FLOORS})
    return {f"{name}_{suffix}": value for name, value in found.items()}


def collapses(scores: Mapping[str, float], remedies: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each collapse that the logged scores show, with its advice from `remedies`."""
    if math.isnan(scores.get(GAP, 0.0)):
        yield f"the student has collapsed: its samples are not finite. Try {remedies['']}."
    for name, trait, limit in COLLAPSES:
        ratio, before = scores.get(f"val/{trait}_ratio", 1.0), scores.get(f"val/{trait}_ratio_before")
        if ratio < limit < 1 or ratio > limit > 1:
            began = "" if before is None else f", from {before:.2f} at the start"
            yield (
                f"the student shows a collapse ({name}): the {trait} of its samples is {ratio:.2f} times the teacher's"
                f"{began}. Try {remedies.get(name, remedies[''])}."
            )
