from tests.profiles import FOOTAGE, Profile

TASKS = ("video_cls", "columns", "rows", "image_cls", "retrieval", "caption", "vqa", "mlm")
DATASETS = FOOTAGE.parent / "tasks"
SMALL = [
    "model.layers=2",
    "model.width=16",
    "model.heads=2",
    "model.mlp=20",
    "model.size=16",
    "model.patch=8",
    "regime.search.steps=3",
]
FEW = [f"++data.tasks.{name}.scenes.{setting}" for name in TASKS for setting in ("validation=3", "count=50")]
_USE = {"request": {"input": FOOTAGE / "frames" / "walk", "frames": 2}, "generated": (2, 296, 264, 3)}
_ABSENT = [f"{name}_{kind}" for name in ("yfcc", "cc12m", "cc3m", "vg", "sbu") for kind in ("caption", "retrieval")]


def only(*names):
    """The other tasks are still validated."""
    return [f"data.tasks.{name}.sampling_weight=0" for name in TASKS if name not in names]


def _one_task(micro):
    """A split changes the tasks that are drawn, and retrieval's negatives, so test_task_mix has those."""
    own = ["optim.kind=adamw", "optim.layer_decay=0.7", "ema={decay:0.5}"]
    return [
        *(*only("vqa"), "+data.tasks.vqa.shard_targets=true", "regime.drop_path=0.3", "+regime.encoder.recompute=true"),
        *(f"regime.encoder.{setting}" for setting in own),
    ]


PROFILES = {
    "perceiver": Profile([*SMALL, *FEW], ["encoder"], _one_task, **_USE),
    "perceiver_experts": Profile([*SMALL, *FEW], **_USE),
    "perceiver_prompts": Profile(["data.tasks.size.scenes.validation=3"], **_USE),
    "perceiver_base": Profile(
        None, dry_run=[f"datasets={DATASETS}", *(f"data.tasks.{name}=null" for name in ("moments", *_ABSENT))]
    ),
}
