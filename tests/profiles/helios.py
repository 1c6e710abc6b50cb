from tests.profiles import FOOTAGE, Profile

DEMO_DATA = ["data.clips=5", "data.chunks=3", "data.validation_clips=2"]
WAN_SHAPED = ["model.rope_dim=[12,10,10]", "model.rope_theta=10000"]
_PROMPT = {"prompt": "a ball", "frames": 11}
_HISTORY, _PYRAMID = [*DEMO_DATA, "regime.sampler.steps=3"], [*DEMO_DATA, "regime.sampler.steps=[2,2,2]"]


def _from(weights, *roles):
    return [f"weights={weights}", "data.validation_clips=3", *(f"regime.{role}.recompute=true" for role in roles)]


PROFILES = {
    "autoencoder": Profile(
        [*DEMO_DATA, "regime.crop=16"],
        ["vae"],
        lambda micro: [*_from("starter:autoencoder"), "regime.vae.optim.kind=adamw", "regime.vae.ema={decay:0.5}"],
        lora=["weights=starter:autoencoder"],
        request={"input": FOOTAGE / "clips" / "plain_bt709.mp4", "frames": 11},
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
    "wan": Profile(None, dry_run=["weights=null", "lora=null", *WAN_SHAPED, f"data.path={FOOTAGE / 'captions'}"]),
    "history_starter": Profile(_HISTORY, request=_PROMPT),
    "pyramid_starter": Profile(_PYRAMID, request=_PROMPT),
}
