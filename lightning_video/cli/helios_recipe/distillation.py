"""A recipe's DMD and ODE settings."""

import math
from typing import Any

from lightning_video.cli.helios_recipe import flow, networks
from lightning_video.cli.helios_recipe.networks import Tree
from lightning_video.cli.helios_recipe.reading import Recipe

OPTIONS = "lightning_video.options."
_REWARDS = {"vq": "visual", "mq": "motion", "ta": "text"}
# The mean and variance of Wan's latents, keyed by the prefixes of Helios's settings: per chunk, and first frames.
_MOMENTS = {
    ("", ""): (0.00657021, 0.85126512),
    ("", "x0_"): (-0.01618061, 0.27996052),
    ("chunk_", ""): (0.01906107, 0.81397036),
    ("chunk_", "x0_"): (-0.01578601, 0.299132),
}


def only_folder(r: Recipe, name: str) -> str | None:
    folders = r.data(name, [])
    r.refuse(len(folders) != 1, f"{name} lists {len(folders)} folders; give it one, with all the files in it")
    return str(folders[0]) if folders else None


def _beta(r: Recipe, who: str, alpha: float, beta: float) -> Tree | None:
    kind = r.choice(f"{who}_dynamic_sample_type", "uniform", ("uniform", "beta"))
    with r.when(kind == "beta", f"{who}_dynamic_sample_type is uniform") as on:
        shape = {"alpha": r.train(f"{who}_dynamic_alpha", alpha), "beta": r.train(f"{who}_dynamic_beta", beta)}
        steps = r.train(f"{who}_dynamic_step", 1000)
    return {**shape, "steps": steps} if on else None


def _chunks(r: Recipe, who: str) -> tuple[Any, int]:
    """Return the `chunks` setting, and the most chunks that it can give."""
    low, high = (r.train(f"{who}_num_latent_sections_{end}", 3) for end in ("min", "max"))
    with r.switch("is_enable_cold_start") as cold:
        start, more = r.train("cold_start_step", 1000), r.train("stage_cold_start_step", None)
    more = more if cold and more != start else None
    with r.when(low != high, "the number of sections is fixed"):
        drawn = {
            "low": low,
            "high": high,
            "beta": _beta(r, who, 1.5, 4.0),
            "cold_start": start * cold,
            "one_more_from": more,
        }
    return (low, low) if low == high and more is None else (drawn, max(high, low + (more is not None)))


def sampler(r: Recipe, staged: bool) -> Tree:
    shift = flow.training_shift(r)
    with r.when(staged, "is_enable_stage2 is off"):
        pyramid = {**flow.stages(r), "shift": shift, "count": "stage" if shift else "stock"}
        pyramid["amplify"] = r.train("is_amplify_first_chunk", False)
    with r.when(not staged, "is_enable_stage2 is on"):
        timesteps = r.train("dmd_denoising_step_list", [1000, 750, 500, 250])
        plain = {"_target_": f"{OPTIONS}StepListSampler", "timesteps": timesteps, "shift": _score_shift(r)}
        plain["frames"] = r.train("num_critic_input_frames", 21) if shift else None
    return pyramid if staged else plain


def _score_shift(r: Recipe) -> Any:
    dynamic = flow.training_shift(r)
    with r.when(dynamic is None, "use_dynamic_shifting is on"):
        constant = r.train("dmd_timestep_shift", 5.0)
    return dynamic or float(max(constant, 1))


def ode(r: Recipe) -> Tree | None:
    with r.switch("is_use_ode_regression") as on:
        settings = {"weight": r.train("ode_regression_weight", 0.25), "chunks": _chunks(r, "ode")[0]}
        path = only_folder(r, "ode_data_root")
    return {**settings, "pairs_path": path} if on else None


def real_share(r: Recipe) -> float:
    """The share of iterations that continue from real history."""
    with r.switch("is_use_gt_history") as on:
        return float(r.train("use_gt_history_ratio", 1.0) * on)


def _self_rollout(r: Recipe, chunk: int) -> Tree | None:
    real, (chunks, most), frames = real_share(r), _chunks(r, "dmd"), r.train("num_critic_input_frames", 21)
    reencode = r.train("is_dmd_vae_decode", False)
    r.refuse(
        real and (most != 1 or frames != chunk or reencode),
        f"is_use_gt_history needs one section, num_critic_input_frames={chunk} and is_dmd_vae_decode off; set those",
    )
    with r.when(1 < math.ceil(frames / chunk) < most, "it changes no gradient at these section counts") as on:
        last_only = r.train("dmd_last_section_grad_only", False) and on
    with r.when(most > 2, "there are fewer than three sections") as on:
        skip = r.train("is_skip_first_section", False) and on
    settings = {"probability": 1 - real, "chunks": chunks, "frames": frames, "reencode": reencode}
    return {**settings, "last_chunk_only": last_only, "skip_first": skip} if real < 1 else None


def _penalty(r: Recipe, name: str) -> Tree | None:
    with r.when(weight := r.train(f"{name}_weight", 0.0), f"{name}_weight is 0") as on:
        settings = {
            "weight": weight,
            "sigma": r.train(f"{name}_sigma", 0.1),
            "slope": not r.train(f"aprox_{name}", False),
        }
    return settings if on else None


def _gan(r: Recipe) -> Tree | None:
    with r.switch("is_use_gan") as on:
        with r.switch("is_use_gan_hooks") as hooked:
            blocks = sorted(r.train("gan_hooks", [5, 15, 25, 35])) * hooked
        settings = {
            "blocks": blocks,
            "final": r.train("is_use_gan_final", False),
            "width": r.train("gan_cond_map_dim", 768),
            "start": r.train("gan_start_step", 0),
            "generator_weight": r.train("gan_g_weight", 0.01),
            "critic_weight": r.train("gan_d_weight", 0.01),
            "r1": _penalty(r, "r1"),
            "r2": _penalty(r, "r2"),
            "crop": r.train("is_gan_low_vram_mode", False),
            "heads_only": r.train("is_separate_gan_grad", False),
        }
    return settings if on else None


def _moments(r: Recipe, per: str, x0: str, share: float) -> Tree:
    mean, variance = _MOMENTS[per, x0]
    return {
        "_target_": f"{OPTIONS}MeanVariance",
        "weight": share * r.train(f"{per}mean_var_regular_{x0}weight", 1.0),
        "mean": r.train(f"{per}regular_{x0}mean", mean),
        "variance": r.train(f"{per}regular_{x0}var", variance),
        "per": "chunk" if per else "sample",
        "frames": "first" if x0 else "all",
    }


def _regularizers(r: Recipe) -> Tree:
    terms = {}
    for kind, switch, name, default in (
        ("Consistency", "is_consistency_align", "consistentcy_align_weight", 0.25),
        ("Smoothness", "is_smoothness_loss", "smoothness_loss_weight", 0.01),
    ):
        with r.switch(switch) as on:
            terms[kind.lower()] = {"_target_": OPTIONS + kind, "weight": r.train(name, default) * on}
    for per in ("", "chunk_"):
        with r.switch(f"is_{per}mean_var_regular") as on:
            with r.switch(f"is_{per}x0_mean_var_regular") as first:
                terms[f"{per}first_moments"] = _moments(r, per, "x0_", 0.3 * first)
            terms[f"{per}moments"] = _moments(r, per, "", 0.7 if first else on)
    return {name: term for name, term in terms.items() if term["weight"]}


def _reward(r: Recipe) -> Tree | None:
    with r.switch("is_use_reward_model") as on:
        model = str(r.model("reward_model_name_or_path", None))
        r.refuse(
            "." not in model or not all(part.isidentifier() for part in model.split(".")),
            f"reward_model_name_or_path={model}: VideoAlign is not part of this package. Give the import path of a "
            f"reward class whose scores are named {', '.join(_REWARDS.values())}",
        )
        scores = {ours: weight for name, ours in _REWARDS.items() if (weight := r.train(f"reward_weight_{name}", 2.0))}
        start = r.train("reward_start_step", 0)
    return {"model": {"_target_": model}, "scores": scores, "start": start} if on else None


def teacher(r: Recipe, student: str | None) -> str | None:
    return networks.source(
        r, r.model("real_score_model_name_or_path", None) or student, r.model("critic_subfolder", None)
    )


def dmd(r: Recipe, staged: bool, steps: int, chunk: int) -> Tree:
    """The settings of the DMD regime, except those that it shares with ODE regression."""
    optim = networks.optim(
        r, r.train("critic_learning_rate", None) or 2e-6, r.train("max_grad_norm_critic", 1.0), steps
    )
    critic = {"checkpoint_path": r.model("critic_lora_name_or_path", None), "lora": networks.lora(r, "critic_")}
    critic |= {"optim": optim, "recompute": r.train("gradient_checkpointing", True)}
    with r.when(real_share(r), "no real history is used"):
        dropout = flow.dropout(r)
    with r.switch("is_decouple_dmd") as decoupled:
        ceilings = {"start": r.train("decouple_ca_start_step", 2000), "end": r.train("decouple_ca_end_step", 3000)}
    with r.when(not decoupled, "is_decouple_dmd is on") as on:
        critic_guidance = r.train("fake_guidance_scale", 0.0) * on
    with r.when(staged, "is_enable_stage2 is off") as on:
        stage_output = r.train("is_multi_pyramid_stage_backward_simulated", False) and on
    highest = 0.5 if r.train("generator_is_forcing_low_renoise", False) else 1.0
    return {
        "critic": networks.frozen(r, "${teacher}") | critic,
        "teacher": networks.frozen(r, "${teacher}"),
        "ratio": r.train("dfake_gen_update_ratio", 5),
        "teacher_guidance": r.train("real_guidance_scale", 3.0),
        "critic_guidance": critic_guidance,
        "student_time": {"beta": _beta(r, "generator", 4.0, 1.5), "highest": highest},
        "critic_time": {"beta": _beta(r, "critic", 4.0, 1.5)},
        "score_shift": _score_shift(r),
        "self_rollout": _self_rollout(r, chunk),
        "stage_output": stage_output,
        "decoupled": ceilings if decoupled else None,
        "gan": _gan(r),
        "regularizers": _regularizers(r),
        "reward": _reward(r),
        "dropout": dropout,
        "corruption": flow.corruption(r),
        "saturation": flow.saturation(r),
    }
