"""HeliosBench's ratings of a model's mean scores. The networks that give those scores are not part of this package."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_video.core.errors import UserError


class Scale(NamedTuple):
    thresholds: Sequence[int]  # in hundredths, for ratings 10 to 2
    short: float  # its weight in the total for short videos
    long: float


_DRIFT = Scale(range(1, 10), 0, 0.099)
_SCALES = {
    "aesthetic": Scale(range(70, 25, -5), 0.1, 0.03),
    "motion_amplitude": Scale(range(45, 0, -5), 0.1, 0.03),
    "motion_smoothness": Scale(range(99, 90, -1), 0.1, 0.03),
    "semantic": Scale(range(30, 21, -1), 0.35, 0.255),
    "naturalness": Scale((65, 60, 55, 50, 45, 40, 30, 25, 20), 0.35, 0.255),
    "drifting_aesthetic": _DRIFT,
    "drifting_motion_smoothness": _DRIFT,
    "drifting_semantic": _DRIFT,
    "drifting_naturalness": Scale(range(6, 24, 2), 0, 0.099),
}


def helios_bench(scores: Mapping[str, float], long: bool = False) -> dict[str, float]:
    """A rating from 1 to 10 for each score that counts for short or for long videos, and their weighted `total`."""
    ratings, total = {}, 0.0
    for name, scale in _SCALES.items():
        if weight := scale.long if long else scale.short:
            if name not in scores:
                raise UserError(f"the scores lack '{name}'; add it")
            sign = -1 if name.startswith("drifting") else 1
            met = [j for j, limit in enumerate(scale.thresholds) if sign * scores[name] >= sign * limit / 100]
            ratings[name] = 10.0 - min(met, default=9)
            total += weight * ratings[name]
    return {**ratings, "total": total}
