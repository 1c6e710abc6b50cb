from tests.profiles import FOOTAGE, Profile

PICTURES = FOOTAGE / "masks"
SMALL = ["model.block_out_channels=[8,12]", "model.num_attention_heads=2", "model.local_size=3"]
STOCK = ["model=unet_tiny", "model.unet.block_out_channels=[8,12]", "model.unet.attention_head_dim=2"]


def teacher_beside(micro):
    """A small LλMI U-Net whose BatchNorm statistics are no longer their defaults."""
    from tests.tiny import train

    if not (teacher := micro.with_name(f"{micro.name}_removal_image")).exists():
        train("removal_image", teacher, *SMALL)
    return teacher


def _distilled(micro):
    """Accumulation splits the batch that BatchNorm and the adaptive weights see, so test_batch_statistics has those."""
    own = ["optim.kind=adamw", "recompute=true", "ema={decay:0.5}"]
    return [
        *(*STOCK, f"teacher={teacher_beside(micro)}", "regime.distillation.features.student=[3]"),
        *("regime.adaptive=false", "regime.distillation.weight=0.5", "regime.perceptual={weight:0.5}"),
        *("regime.cosine=true", "data.validation_scenes=3", "data.foreground=0.25", "regime.sampler.guidance=2"),
        *(f"regime.student.{setting}" for setting in own),
    ]


PROFILES = {
    "removal_image": Profile(
        ["data.validation_scenes=2", "regime.sampler.steps=2"],
        ["student"],
        _distilled,
        request={"input": PICTURES / "images" / "plain.png", "mask": PICTURES / "masks" / "plain.png"},
        generated=(1, 48, 64, 3),
        shown=1,
    ),
    "removal_image_226m": Profile(
        None, dry_run=[f"codec.weights={FOOTAGE / 'kl_config'}", f"data.path={PICTURES / 'images'}"]
    ),
}
