"""Translating a whole Helios recipe into an experiment file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lightning_video import config
from lightning_video.backbones.published import NEGATIVE_PROMPT
from lightning_video.cli.command import literal, plain
from lightning_video.cli.helios_recipe import distillation, flow, networks
from lightning_video.cli.helios_recipe.ignored import IGNORED
from lightning_video.cli.helios_recipe.networks import Tree
from lightning_video.cli.helios_recipe.reading import Recipe
from lightning_video.cli.imported import arguments_for, write_experiment
from lightning_video.core.errors import about

KEEP_ALL = 10**6
_PRECISIONS = {"no": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}


def _size(r: Recipe) -> list[int]:
    return [r.data("single_height", 384), r.data("single_width", 640)]


def _latents(r: Recipe, name: str) -> Tree:
    listed = r.data(name, [])
    smaller = [f for f in listed if Path(f).name in ("mid", "low") and Path(f).parent in map(Path, listed)]
    folders = [folder for folder in listed if folder not in smaller]
    r.refuse(not folders, f"{name} is empty; list the folders of cached latents")
    with r.when(len(folders) > 1, "there is one folder"):
        # Helios concatenates the folders, so each is weighted by its size.
        weights = r.data("dataset_sampling_ratios", []) or [len(list(Path(f).glob("*.pt"))) or 1 for f in listed]
        r.refuse(len(weights) != len(listed), f"dataset_sampling_ratios needs a number for each folder of {name}")
        weights = [weight for folder, weight in zip(listed, weights, strict=False) if folder not in smaller]
    with r.when(r.data("single_res", False), "single_res is off") as single:
        size = _size(r)
    sources = {f"folder_{n}": {"path": f, "weight": w} for n, (f, w) in enumerate(zip(folders, weights, strict=False))}
    settings = {"path": folders[0]} if len(folders) == 1 else {"sources": sources}
    settings |= {"smaller": sorted({Path(folder).name for folder in smaller})} if smaller else {}
    return {**settings, "size": size if single else None}


def _data(r: Recipe, kind: str, regime: Tree) -> tuple[str, Tree]:
    """Return the data group and its settings."""
    rollout = regime.get("self_rollout")
    real = not rollout or rollout["probability"] < 1
    reads = {
        "instance_data_root": kind in ("History", "Pyramid"),
        "gan_data_root": kind == "DMD" and (real or regime["gan"]),
        "text_data_root": kind == "DMD" and not real and not regime["gan"],
        "ode_data_root": kind == "Ode",
    }
    for name, on in reads.items():
        clips_rule = name == "text_data_root" and kind == "DMD"
        with r.when(
            on,
            "with real history or a GAN, all prompts are the clips' captions"
            if clips_rule
            else "this recipe reads another kind of data",
        ):
            if name in ("instance_data_root", "gan_data_root"):
                found = "helios_cache", _latents(r, name) | ({} if real else {"least_frames": 0})
            else:
                found = "prompts", {"path": distillation.only_folder(r, name), "size": _size(r)}
        if on:
            group, settings = found
    return group, settings | {
        "batch_size": r.train("train_batch_size", 1),
        "workers": r.data("dataloader_num_workers", 0),
    }


def _regime(r: Recipe, steps: int, student: str | None) -> tuple[str, Tree, Tree]:
    """Return the regime's kind, its settings, and the root keys that those refer to."""
    staged, distils, window = r.train("is_enable_stage2", False), r.train("is_train_dmd", False), flow.window(r)
    with r.switch("is_use_ode_regression") as regresses:
        alone = r.train("is_only_ode_regression", False) and regresses
        r.refuse(
            not alone and not distils, "is_use_ode_regression needs is_only_ode_regression or is_train_dmd; set one"
        )
    kind = "Ode" if alone else "DMD" if distils else "Pyramid" if staged else "History"
    role, roots, few_step = networks.main_role(r, steps), dict[str, Any](), kind in ("Ode", "DMD")
    with r.when(not few_step, "it is for history and pyramid training"):
        regime = {"transformer": role, **flow.flow(r, staged)}
    with r.when(few_step, "it is for distillation"):
        shared = {"student": role, "sampler": distillation.sampler(r, staged), "ode": distillation.ode(r)}
        shared["last_step_only"] = r.train("dmd_last_step_only", False)
    with r.when(kind == "DMD", "it is for DMD"):
        dmd, teacher = distillation.dmd(r, staged, steps, window["chunk"]), distillation.teacher(r, student)
        with r.when(role["recompute"], "it saves nothing without gradient_checkpointing") as on:
            offload = r.train("dmd_is_low_vram_mode", False) and on
    if few_step:
        regime = shared
    if kind == "DMD":
        regime, roots = regime | dmd, {"teacher": teacher, "offload": offload}
        for name in ("student", "critic", "teacher"):
            regime[name]["offload"] = "${offload}"
    common = {
        "_target_": f"lightning_video.regimes.{kind}Regime",
        "codec": "${codec}",
        "text": "${text}",
        "window": window,
    }
    return kind, {**common, "accumulate": r.train("gradient_accumulation_steps", 1), **regime}, roots


def translate(r: Recipe) -> Tree:
    r.reasons |= IGNORED
    encoders, steps = r.model("pretrained_model_name_or_path", None), r.train("max_train_steps", None)
    student = r.model("transformer_model_name_or_path", None) or encoders
    kind, regime, roots = _regime(r, steps, student)
    group, data = _data(r, kind, regime)
    with r.when(r.get("report_to.report_to", "wandb") == "wandb", "report_to is not wandb") as logs:
        logger = {
            "project": r.get("report_to.tracker_name", "Spark-Wan"),
            "name": r.get("report_to.wandb_name", "test_run"),
        }
    text = {"negative": r.data("negative_prompt", NEGATIVE_PROMPT), "prefix": r.data("id_token", "")}
    tree = {
        "defaults": [{"override /data": group}, *[{"override /logger": "wandb"}] * logs, "_self_"],
        "name": Path(r.get("output_dir", "Helios")).name,
        "seed": r.get("seed", 42),
        "steps": steps,
        "checkpoint_every": r.train("checkpointing_steps", 500),
        "keep_last": r.train("checkpoints_total_limit", None) or KEEP_ALL,
        "validate_every": r.validation("validation_steps", 100),
        "profile": r.train("profile_out_dir", None) is not None,
        "tf32": r.train("allow_tf32", False),
        "trainer": {
            "precision": _PRECISIONS[r.train("mixed_precision", "bf16")],
            "limit_val_batches": 2 if "student" in regime else 32,  # so that a validation takes minutes
        },
        **({"logger": logger} if logs else {}),
        "weights": networks.source(r, student, r.model("subfolder", None)),
        **roots,
        "lora": networks.lora(r),
        "codec": {"_target_": f"{distillation.OPTIONS}Codec", "weights": networks.source(r, encoders)},
        "text": {
            "_target_": f"{distillation.OPTIONS}TextEncoder",
            "weights": networks.source(r, encoders),
            "length": 512,
            "dropped": "",
            "dtype": None,
            "device": None,
        }
        | {name: literal(value) for name, value in text.items()},
        "data": data,
        "regime": regime,
    }
    r.ignored()  # refuses unknown names first: a typo is the likelier cause of the errors below
    r.refuse(encoders is None, "pretrained_model_name_or_path is missing; name the model with the VAE and text encoder")
    r.refuse(steps is None, "max_train_steps is missing, and a run here counts steps, not epochs; set it")
    with about("the translated experiment"):
        # Leave out the reward, so that its code is not imported before the user runs the experiment.
        resolved = {name: value for name, value in plain(OmegaConf.create(tree))["regime"].items() if name != "reward"}
        config.build(resolved, "regime", trust=False)
    return tree


def import_recipe(paths: Sequence[Path], output: Path) -> None:
    with about("recipe"):
        recipe = Recipe.of(paths)
        tree = translate(recipe)
    by_reason = defaultdict(list)
    for key, reason in recipe.ignored().items():
        by_reason[reason].append(key.rpartition(".")[2])
    write_experiment(output, f"the Helios recipe {' + '.join(path.name for path in paths)}", tree, by_reason)
    if tree["regime"]["sampler"].get("count") == "stage":
        remake = ", on pairs that are made anew" * bool(tree["regime"]["ode"])
        print(
            f"Tokens are counted as in Helios's training. A diffusers export needs regime.sampler.count=stock{remake}."
        )
    if tree.get("offload"):
        print("With strategy=fsdp or strategy=deepspeed, add offload=false.")
    print(f"Translated {len(recipe.values) - len(recipe.ignored())} of {len(recipe.values)} settings into {output}")
    print(f"Run it with: python -m lightning_video.run {arguments_for(output)}")
