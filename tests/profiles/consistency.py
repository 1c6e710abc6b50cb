from tests.profiles import FOOTAGE, Profile
from tests.profiles.helios import DEMO_DATA

METHODS = ("dcm", "scm", "rcm", "anyflow")
_PROMPT = {"prompt": "a ball", "frames": 9}
_TINY = [
    *DEMO_DATA,
    "regime.validation_steps=[]",
    "regime.teacher_sampler.steps=1",
    "regime.sampler.timesteps=[1000,500]",
]
_SCM = [*_TINY, "regime.scm.warmup=1"]


def plain_wan(micro):
    """A Wan model of `micro`'s size."""
    from tests.tiny import train

    size = [f"model.{each}" for each in ("num_layers=2", "num_attention_heads=3", "attention_head_dim=6", "ffn_dim=17")]
    folder = micro.with_name(f"{micro.name}_wan")
    return folder if folder.exists() else train("wan_starter", folder, "steps=1", *size)


def _profile(tiny, roles, weights=lambda micro: micro, further=(), slow=("full", "lora")):
    def agreement(micro):
        recompute = (f"regime.{role}.recompute=true" for role in roles)
        return [f"weights={weights(micro)}", "data.validation_clips=3", *recompute, *further]

    return Profile(tiny, roles, agreement, lora=[], request=_PROMPT, generated=(9, 64, 64, 3), slow=slow)


PROFILES = {
    "dcm": _profile(_TINY, ["student"], further=["regime.form=flow"]),
    "scm": _profile(_SCM, ["student"], plain_wan),
    "rcm": _profile([*_SCM, "regime.ratio=2"], ["student", "critic"], slow=["lora"]),
    "anyflow": _profile(
        [*_TINY[:-1], "regime.sampler.steps=2", "regime.dmd_start=1"], ["student", "critic"], plain_wan, slow=["full"]
    ),
    "dmd_step_list": _profile([*_TINY, "regime.ratio=2"], []),
    "ode_step_list": _profile([*DEMO_DATA, "regime.ode.pairs.steps=3", "regime.ode.pairs.variants=2"], []),
    **{f"{name}_1_3b": Profile(None, dry_run=[f"data.path={FOOTAGE / 'README.md'}"]) for name in METHODS},
}
