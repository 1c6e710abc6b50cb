"""A recipe's networks: where they start, their adapters and their optimizers."""

from typing import Any

from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES
from lightning_video.cli.helios_recipe.reading import Recipe
from lightning_video.core.hub import is_hub_id
from lightning_video.weights.lora import ALL_LINEAR

Tree = dict[str, Any]

_CONSTANT = ("constant", "constant_with_warmup")
_FALLING = ("linear", "cosine", "cosine_with_restarts", "polynomial")


def source(r: Recipe, path: str | None, subfolder: str | None = None) -> str | None:
    revision = r.model("revision", None)
    if path is None:
        return None
    path += f"/{subfolder}" if subfolder not in (None, "transformer") else ""
    return f"{path}@{revision}" if revision and is_hub_id(path) else path


def lora(r: Recipe, prefix: str = "") -> Tree:
    """The student's LoRA settings, or with `prefix` the critic's, which has the same targets but no patch layers."""
    listed, modules = r.model("lora_layers", None), r.model("lora_target_modules", [])
    r.refuse(bool(listed) == bool(modules), "set either lora_layers or lora_target_modules, and not both")
    targets = [name.strip() for name in listed.split(",")] if listed else list(modules)
    full = ["norm_q", "norm_k"] * r.model("train_norm_layers", False)
    for name, layers in (("patch_embedding", ["patch_embedding"]), ("multi_term_memory_patchg", HISTORY_PATCHES)):
        adapted, whole = r.train(f"is_train_lora_{name}", False), r.train(f"is_train_full_{name}", False)
        r.refuse(adapted and whole, f"is_train_lora_{name} and is_train_full_{name} exclude each other; turn one off")
        targets += layers if adapted else []
        full += layers if whole else []
    if prefix:
        targets, full = [name for name in targets if not name.startswith("patch_")], []
    return {
        "rank": r.model(f"{prefix}lora_rank", 128),
        "alpha": r.model(f"{prefix}lora_alpha", 128.0),
        "dropout": r.model(f"{prefix}lora_dropout", 0.0),
        "targets": None if targets == [ALL_LINEAR] else targets,
        # Helios has to name the halves of the restricted history's adapter, which is never adapted here.
        "exclude": [name for name in r.model("lora_exclude_modules", []) if name not in ("down", "up")],
        "full": full,
    }


def _schedule(r: Recipe, steps: int) -> Tree:
    kind = r.choice("lr_scheduler", "constant", _CONSTANT + _FALLING)
    with r.when(kind != "constant", "lr_scheduler is constant") as warms:
        warmup = r.train("lr_warmup_steps", 500) * warms
    with r.when(kind == "cosine_with_restarts", "lr_scheduler has no restarts") as restarts:
        cycles = r.train("lr_num_cycles", 1) ** restarts
    with r.when(kind == "polynomial", "lr_scheduler is not polynomial") as polynomial:
        power = r.train("lr_power", 1.0) ** polynomial
    falling = {"kind": kind, "steps": steps, "cycles": cycles, "power": power}
    return {"warmup": warmup, "schedule": falling if kind in _FALLING else None}


def optim(r: Recipe, lr: float, clip: float, steps: int) -> Tree:
    kind = r.choice("optimizer", "adamw", ("adamw", "adam", "prodigy"))
    with r.when(kind == "prodigy", "optimizer is not prodigy") as is_prodigy:
        flags = {
            name: r.train(f"prodigy_{name}", True) for name in ("decouple", "use_bias_correction", "safeguard_warmup")
        }
        prodigy = {"beta3": r.train("prodigy_beta3", None), **flags}
    with r.when(kind != "prodigy", "optimizer is prodigy") as adam:
        kind += "_8bit" * (r.train("use_8bit_adam", False) and adam)
    return {
        "kind": kind,
        "lr": lr,
        "betas": [r.train("adam_beta1", 0.9), r.train("adam_beta2", 0.999)],
        "eps": r.train("adam_epsilon", 1e-8),
        "weight_decay": r.train("adam_weight_decay", 1e-4),
        "clip": clip,
        "scale_by_batch": r.train("scale_lr", False),
        "prodigy": prodigy if is_prodigy else None,
        **_schedule(r, steps),
    }


def frozen(r: Recipe, weights: str) -> Tree:
    """The role settings that all of a recipe's networks share."""
    for name in ("is_enable_stage1", "has_multi_term_memory_patch"):
        r.refuse(not r.train(name, False), f"{name} is off, and Helios then has no history convolutions; turn it on")
    half = r.choice("mixed_precision", "bf16", ("no", "fp16", "bf16")) == "bf16"
    attention = {
        "zero_timestep": r.train("zero_history_timestep", False),
        "target_only_text": r.train("guidance_cross_attn", False),
    }
    return {"weights": weights, "frozen_dtype": "bfloat16" if half else "float32", "attention": attention}


def main_role(r: Recipe, steps: int) -> Tree:
    """The role of the network that the recipe trains."""
    role = frozen(r, "${weights}")
    with r.switch("is_amplify_history") as amplified:
        mode = r.choice("history_scale_mode", "per_head", ("per_head", "scalar"))
    # A LoRA that does not train comes from a checkpoint, which sets its rank.
    with (
        r.switch("restrict_self_attn") as restricted,
        r.switch("restrict_lora"),
        r.switch("is_train_restrict_lora") as trains,
    ):
        rank = r.train("restrict_lora_rank", 128)
    role["attention"] |= {"amplify": mode} if amplified else {}
    role["attention"] |= {"restrict": True, "lora_rank": rank if trains else None} if restricted else {}
    with r.switch("use_ema") as averaged:
        ema = {"decay": r.train("ema_decay", 0.999), "start": r.train("ema_start_step", 0)}
    with r.when(r.model("load_checkpoints_custom", False), "load_checkpoints_custom is off") as loads:
        checkpoint = r.model("load_model_path", None)
        r.refuse(checkpoint is None, "load_checkpoints_custom is on without load_model_path; set that")
    return role | {
        "checkpoint_path": checkpoint if loads else None,
        "lora": "${lora}",
        "optim": optim(r, r.train("learning_rate", 2e-4), r.train("max_grad_norm", 1.0), steps),
        "ema": ema if averaged else None,
        "recompute": r.train("gradient_checkpointing", True),
    }
