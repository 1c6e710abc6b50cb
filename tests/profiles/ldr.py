from tests.profiles import FOOTAGE, Profile

# The horizon is 4 in the first step and 5 after it.
TINY = ["data.size=16", "data.validation_clips=2", "regime.frames=8", "regime.full_horizon_at=4", "model.grid=8"]
_ODD_JOINT = ["data.tasks=[uniform,collision,looming]", "data.validation_clips=1", "data.validation_batch_size=2"]
_WALK = {"input": FOOTAGE / "frames" / "walk", "frames": 11}

PROFILES = {
    "ldr": Profile(
        TINY,
        ["predictor"],
        lambda micro: [*_ODD_JOINT, "regime.predictor.optim.kind=adamw", "regime.predictor.ema={decay:0.5}"],
        request=_WALK,
        generated=(11, 16, 16, 3),
        shown=8,
    ),
    "ldr_uniform": Profile(TINY, request=_WALK, generated=(11, 16, 16, 3), slow=["full"], shown=8),
    **{f"ldr_{size}{joint}": Profile(None) for size in (128, 256) for joint in ("", "_joint")},
}
