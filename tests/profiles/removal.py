from tests.profiles import FOOTAGE, Profile

SEQUENCE = FOOTAGE / "masks" / "sequence"


def _distilled(micro):
    """With every term, and guidance, from a teacher of the same width."""
    from tests.tiny import train

    if not (teacher := micro.with_name(f"{micro.name}_removal")).exists():
        train("removal", teacher, f"weights={micro}", "regime.transformer.optim.lr=1", "data.foreground=0.25")
    own = ["optim.kind=adamw", "recompute=true", "ema={decay:0.5}"]
    terms = ["distillation={weight:0.5,features:{student:[0],teacher:[1]}}", "perceptual={weight:0.5}"]
    return [
        *(f"weights={micro}", f"teacher={teacher}", "data.validation_clips=3", "data.foreground=0.25"),
        *(f"regime.{setting}" for setting in ("sampler.guidance=2", *terms)),
        # Adaptive weights are those of each batch, so they differ under the accumulation that full training gets here.
        "regime.adaptive='${first_set:${if_set:${lora},true},false}'",
        *(f"regime.transformer.{setting}" for setting in own),
    ]


PROFILES = {
    "removal": Profile(
        ["data.clips=4", "data.validation_clips=1", "regime.sampler.steps=1"],
        ["transformer"],
        _distilled,
        lora=["weights=starter:history"],
        request={"input": SEQUENCE / "frames", "mask": SEQUENCE / "masks", "frames": 11},
        generated=(11, 48, 64, 3),
    ),
    "removal_wan": Profile(None, dry_run=["weights=starter:history", f"data.path={FOOTAGE / 'clips'}"]),
}
