from tests.profiles import FOOTAGE, Profile

DEMO_DATA = ["data.clips=5", "data.chunks=3", "data.validation_clips=2"]
_ON_CLIPS = "wan history_1_3b history_14b history_post_14b pyramid_14b pyramid_post_14b dmd_14b dmd_gan_14b"
_ON_CLIPS += " wan_5b wan_14b wan_a14b ltx2 history_14b_24gb dmd_14b_80gb"
_PROMPT = {"prompt": "a ball", "frames": 11}
_CLIP = {"input": FOOTAGE / "clips" / "plain_bt709.mp4", "frames": 11}
_HISTORY, _PYRAMID = [*DEMO_DATA, "regime.sampler.steps=3"], [*DEMO_DATA, "regime.sampler.steps=[2,2,2]"]


def staged(micro):
    """The same weights, as a pyramid run."""
    from tests.tiny import train

    folder = micro.with_name(f"{micro.name}_staged")
    return folder if folder.exists() else train("pyramid", folder, f"weights={micro}", "steps=0")


def _from(weights, *roles):
    return [f"weights={weights}", "data.validation_clips=3", *(f"regime.{role}.recompute=true" for role in roles)]


PROFILES = {
    "autoencoder": Profile(
        [*DEMO_DATA, "regime.crop=16"],
        ["vae"],
        lambda micro: [*_from("starter:autoencoder"), "regime.vae.optim.kind=adamw", "regime.vae.ema={decay:0.5}"],
        lora=["weights=starter:autoencoder"],
        request=_CLIP,
    ),
    "history": Profile(
        _HISTORY,
        ["transformer"],
        lambda micro: [*_from(micro, "transformer"), "regime.bare=0.5", "regime.transformer.ema={decay:0.5}"],
        lora=[],
        request=_PROMPT,
    ),
    "pyramid": Profile(
        _PYRAMID,
        ["transformer"],
        lambda micro: [*_from(micro, "transformer"), "regime.sampler.steps=[1,1,1]"],
        lora=[],
        request=_PROMPT,
    ),
    "dmd": Profile(
        [*DEMO_DATA, "regime.teacher_sampler.steps=2", "regime.ratio=2", "regime.gan.start=1"],
        ["student", "critic"],
        lambda micro: [
            *_from(micro, "student", "critic"),
            f"teacher={micro}",
            "regime.gan.blocks=[0]",
            "regime.gan.start=2",
            # R1 subtracts two logits. At its usual sigma a random critic's are so close that rounding is 1e-5 of it.
            "regime.gan.r1={weight:1,sigma:1}",
            "regime.sampler.steps=[1,2,1]",
            "regime.teacher_sampler.steps=1",
        ],
        lora=[],
        request=_PROMPT,
    ),
    "ode": Profile(
        [*DEMO_DATA, "regime.ode.pairs.steps=2", "regime.ode.pairs.variants=2"],
        ["student"],
        lambda micro: [*_from(micro, "student"), f"teacher={staged(micro)}", "regime.sampler.amplify=true"],
        lora=[],
        request=_PROMPT,
    ),
    **{name: Profile(None, dry_run=[f"data.path={FOOTAGE / 'captions'}"]) for name in _ON_CLIPS.split()},
    **{name: Profile(None, dry_run=[f"data.path={FOOTAGE / 'README.md'}"]) for name in ("ode_14b", "wan_dmd")},
    "footage": Profile(
        ["data.size=32", f"data.path={FOOTAGE / 'captions'}", "regime.sampler.steps=2"],
        request=_PROMPT,
        generated=(11, 32, 32, 3),
        dry_run=[f"data.path={FOOTAGE / 'captions'}"],
    ),
    "footage_starter": Profile(
        [*DEMO_DATA, "data.size=[64,64]", "regime.sampler.steps=2"], request=_PROMPT, slow=["full"]
    ),
    "footage_autoencoder": Profile([*DEMO_DATA, "regime.crop=16"], request=_CLIP, slow=["full"]),
    "history_starter": Profile(_HISTORY, request=_PROMPT, slow=["full"]),
    "wan_starter": Profile(_HISTORY, request=_PROMPT),
    "pyramid_starter": Profile(_PYRAMID, request=_PROMPT, slow=["full"]),
}
