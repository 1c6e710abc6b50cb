from tests.profiles import FOOTAGE, Profile
from tests.profiles.helios import DEMO_DATA

_CLIP = {"input": FOOTAGE / "clips" / "plain_bt709.mp4", "frames": 5}
KEY_FRAMES = [*DEMO_DATA, "regime.frames=3", "regime.durations=[0.25]", "regime.sets=1"]
FIVE_FRAMES = ["regime.frames=5", "regime.durations=[0.5,0.25]", "regime.window=2"]
# A 2x2 grid, since every slot is a network call, which is slow under sharding. Odd sizes do not split evenly.
_TOKENIZER = ["model.block_out_channels=[2,2,2,4,4,6]", "model.num_vq_embeddings=501", "model.latent_channels=1"]
# ZeRO-3 reads the tables in one piece. In a narrower model they would be most of it.
MODEL = ["model.layers=3", "model.width=21", "model.heads=3", "model.text_length=15", "model.position_offset=17"]


def _made(beside, experiment, *extra):
    from tests.tiny import train

    folder = beside.with_name(f"{beside.name}_{experiment}")
    return folder if folder.exists() else train(experiment, folder, *extra)


def tokenizer_beside(micro):
    return _made(micro, "tokens_tokenizer", *_TOKENIZER)


def image_model_beside(micro):
    return _made(micro, "tokens_image", *MODEL, f"codec.weights={tokenizer_beside(micro)}")


def interpolator_beside(micro):
    return _made(micro, "tokens_interpolation", f"weights={image_model_beside(micro)}", *FIVE_FRAMES)


def _sharded(role, weights, *extra):
    own = [f"regime.{role}.optim.kind=adamw", f"regime.{role}.ema={{decay:0.5}}"]
    return [f"weights={weights}", "data.validation_clips=3", *own, *extra]


def _stage(micro, *extra):
    own = ["++regime.transformer.optim.adamw_lr_factor=1", "regime.transformer.recompute=true"]
    own += ["regime.caption_dropout=0.5", "regime.sampler.guidance=2"]
    return _sharded("transformer", image_model_beside(micro), *own, *extra)


PROFILES = {
    "tokens_tokenizer": Profile(
        DEMO_DATA,
        ["vae"],
        lambda micro: _sharded("vae", "starter:tokens_tokenizer"),
        request=_CLIP,
        generated=(5, 64, 64, 3),
        shown=1,
    ),
    "tokens_image": Profile(
        [*DEMO_DATA, *MODEL],
        ["transformer"],
        lambda micro: [*_stage(micro), "weights=null", f"codec.weights={tokenizer_beside(micro)}"],
        request={"prompt": "a ball", "frames": 2},
        generated=(2, 64, 64, 3),
        shown=1,
    ),
    "tokens": Profile(
        KEY_FRAMES,
        ["transformer"],
        lambda micro: _stage(micro, f"regime.interpolator.weights={interpolator_beside(micro)}"),
        request={"prompt": "a ball", "frames": 4},
        generated=(4, 64, 64, 3),
        shown=5,
    ),
    "tokens_interpolation": Profile(
        DEMO_DATA,
        ["transformer"],
        lambda micro: _stage(micro, *FIVE_FRAMES),
        request=_CLIP,
        generated=(5, 64, 64, 3),
        shown=3,
    ),
    "tokens_9b": Profile(None, dry_run=[f"data.path={FOOTAGE / 'captions'}", "regime.random_backbone=true"]),
}
