"""A recipe's history and pyramid settings."""

from lightning_video.cli.helios_recipe.networks import Tree
from lightning_video.cli.helios_recipe.reading import Recipe

_SHIFTS = ("linear", "exponential")
_REPLACEMENTS = {"random": "random", "fifo": "fifo", "l2_batch": "nearest", "l2_similarity": "nearest"}


def window(r: Recipe) -> Tree:
    sizes, chunks = sorted(r.train("history_sizes", [16, 2, 1]), reverse=True), r.train("latent_window_size", [9])
    r.refuse(len(sizes) != 3 or not chunks, "history_sizes needs three numbers, and latent_window_size one; give them")
    return {"chunk": chunks[0], **dict(zip(("long", "mid", "short"), sizes, strict=True))}


def dropout(r: Recipe) -> Tree | None:
    with r.switch("is_random_drop") as on:
        shares = {mode: r.train(f"random_drop_{mode}_ratio", 0.0) for mode in ("t2v", "i2v", "v2v")}
    return shares if on else None


def _blur(r: Recipe, what: str) -> tuple[Tree | None, bool]:
    """Return the downsampling corruption of `history` or `model_input`, and whether noise is also used."""
    mode = r.choice(f"corrupt_mode_{what}", "noise", ("noise", "downsample", "random"))
    with r.when(mode == "random", f"corrupt_mode_{what} is not random") as mixed:
        share = 1 - r.train(f"corrupt_mode_prob_{what}", 0.9) * mixed
    with r.when(mode != "noise", f"corrupt_mode_{what} is noise") as on:
        ratios = {
            f"{end}_ratio": r.train(f"downsample_{end}_corrupt_ratio_{what}", value)
            for end, value in (("min", 0.9), ("max", 1.0))
        }
    return {"probability": round(share, 12), **ratios} if on else None, mode != "downsample"


def corruption(r: Recipe) -> Tree | None:
    with r.switch("corrupt_history") as on:
        (blur, noisy), probability = _blur(r, "history"), 1 - r.train("noise_corrupt_clean_prob_history", 0.1)
        with r.when(noisy, "corrupt_mode_history is downsample"):
            tiers = {tier: r.train(f"noise_corrupt_ratio_history_{tier}", 1 / 3) for tier in ("short", "mid", "long")}
            frame, chunk = (r.train(f"is_{unit}_independent_corrupt_history", False) for unit in ("frame", "chunk"))
            r.refuse(
                frame and chunk, "is_frame_ and is_chunk_independent_corrupt_history exclude each other; turn one off"
            )
    per = "frame" if frame else "segment" if chunk else "sample"
    return {"probability": probability, **tiers, "per": per, "blur": blur} if on else None


def saturation(r: Recipe) -> Tree | None:
    with r.switch("is_add_saturation") as on:
        ends = {"low": r.train("saturation_ratio_min", 0.3), "high": r.train("saturation_ratio_max", 1.7)}
        probability = 1 - r.train("saturation_ratio_clean_prob", 0.1)
    return {"probability": probability, **ends} if on else None


def input_corruption(r: Recipe) -> Tree | None:
    with r.switch("corrupt_model_input") as on:
        blur, noisy = _blur(r, "model_input")
        with r.when(noisy, "corrupt_mode_model_input is downsample"):
            noise = {
                "probability": 1 - r.train("noise_corrupt_clean_prob_model_input", 0.1),
                "most": r.train("noise_corrupt_ratio_model_input", 1 / 3),
                "per": "frame" if r.train("is_frame_independent_corrupt_model_input", False) else "sample",
            }
    return {**noise, "blur": blur} if on else None


def recycling(r: Recipe) -> Tree | None:
    with r.switch("use_error_recycling") as on:
        settings = {
            "bins": r.train("num_grids", 50),
            "size": r.train("error_buffer_size", 500),
            "replace": _REPLACEMENTS.get(r.choice("buffer_replacement_strategy", "l2_batch", list(_REPLACEMENTS))),
            "clean": r.train("clean_prob", 0.2),
            "store_clean": r.train("clean_buffer_update_prob", 0.1),
            "noise": r.train("noise_prob", 0.01),
            "latent": r.train("latent_prob", 0.9),
            "history": r.train("y_prob", 0.9),
            "frames": r.train("y_error_num", 6),
            "modulation": r.train("error_modulate_factor", 0.0),
        }
    return settings if on else None


def training_shift(r: Recipe) -> Tree | None:
    with r.switch("use_dynamic_shifting") as on:
        shift = {
            "kind": r.choice("time_shift_type", "linear", _SHIFTS),
            "base_tokens": r.train("base_seq_len", 256),
            "max_tokens": r.train("max_seq_len", 4096),
            "base_shift": r.train("base_shift", 0.5),
            "max_shift": r.train("max_shift", 1.15),
        }
    return shift if on else None


def sampling_shift(r: Recipe) -> Tree | None:
    with r.when(r.validation("use_dynamic_shifting", False), "validation's use_dynamic_shifting is off") as on:
        kind = r.validation("time_shift_type", "linear")
    return {"kind": kind} if on else None


def schedule(r: Recipe) -> Tree:
    weighting = r.choice("weighting_scheme", "logit_normal", ("none", "logit_normal", "mode", "sigma_sqrt", "cosmap"))
    settings: Tree = {"weighting": "uniform" if weighting == "none" else weighting, "shift": training_shift(r)}
    for name, default, scheme in (
        ("logit_mean", 0.0, "logit_normal"),
        ("logit_std", 1.0, "logit_normal"),
        ("mode_scale", 1.29, "mode"),
    ):
        with r.when(weighting == scheme, f"weighting_scheme is not {scheme}") as on:
            value = r.train(name, default)
        settings |= {name: value} if on else {}
    return settings


def stages(r: Recipe) -> Tree:
    """The sampler's pyramid settings, which training and inference share."""
    count, edges = r.train("stage2_num_stages", 3), r.train("stage2_stage_range", [0, 1 / 3, 2 / 3, 1])
    even = len(edges) == count + 1 and all(abs(edge - k / count) < 1e-6 for k, edge in enumerate(edges))
    pyramid = {
        "stages": count,
        "ranges": None if even else edges,
        "gamma": r.train("stage2_scheduler_gamma", 1 / 3),
        "shift": r.train("stage2_timestep_shift", 1.0),
    }
    return {"pyramid": pyramid, "steps": r.validation("stage2_simulated_inference_steps", [10, 10, 10])}


def flow(r: Recipe, staged: bool) -> Tree:
    """The settings of the history or the pyramid regime, except its network."""
    regime = {
        "schedule": schedule(r),
        "dropout": dropout(r),
        "corruption": corruption(r),
        "saturation": saturation(r),
        "input_corruption": input_corruption(r),
        "caption_dropout": r.data("caption_dropout_p", 0.0),
    }
    sampler = {"guidance": r.validation("validation_guidance_scale", 9.0), "solver": "unipc"}
    shift, recycled = sampling_shift(r), recycling(r)
    with r.when(not staged, "is_enable_stage2 is on"):
        history = {"sampler": {**sampler, "steps": r.validation("num_inference_steps", 30), "shift": shift or 3.0}}
    with r.when(staged, "is_enable_stage2 is off"):
        r.refuse(recycled, "use_error_recycling does not work with is_enable_stage2; turn it off")
        r.refuse(training_shift(r), "use_dynamic_shifting does not apply to pyramid training; turn it off")
        packed, items = r.train("is_navit_pyramid", False), r.train("stage2_sample_ratios", [1, 2, 1])
        with r.when(not packed, "is_navit_pyramid takes priority"):
            one_item = r.train("efficient_sample", False) and not packed
        pyramid = {
            "sampler": {**sampler, **stages(r), "shift": shift},
            "items": items,
            "packed": packed,
            "one_item": one_item,
        }
    return regime | (pyramid if staged else {**history, "recycling": recycled})
