"""Every setting of Helios has a fate, and each that translates does something."""

import functools
import json

import pytest
import torch
from omegaconf import OmegaConf

import lightning_video as lv
from lightning_video import config
from lightning_video.cli.command import plain
from lightning_video.cli.helios_recipe.experiment import translate
from lightning_video.cli.helios_recipe.reading import Recipe
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from tests.helios import files
from tests.tiny import state, train

# They must leave every result as it is.
NEUTRAL = {"gradient_checkpointing", "is_navit_pyramid", "dmd_is_low_vram_mode", "allow_tf32", "dataloader_num_workers"}
NEUTRAL |= {"checkpointing_steps", "checkpoints_total_limit", "validation_steps", "profile_out_dir"}
NAMES = {"output_dir", "tracker_name", "wandb_name", "report_to", "revision"}  # they show in the config alone
REQUIRED = {"is_enable_stage1", "has_multi_term_memory_patch"}  # the other value is refused


def on(names):
    return dict.fromkeys(names.split(), True)


def bases(root):
    """Recipes, by short names, that between them turn everything on."""
    common = on("is_enable_stage1 has_multi_term_memory_patch zero_history_timestep guidance_cross_attn single_res") | {
        "pretrained_model_name_or_path": f"{root}/model",
        "lora_layers": "all-linear",
        "lora_rank": 2,
        "lora_alpha": 2.0,
        "learning_rate": 0.02,
        "max_grad_norm": 0.05,
        "adam_epsilon": 1e-3,
        "adam_weight_decay": 0.5,
        "max_train_steps": 3,
        "train_batch_size": 2,
        "mixed_precision": "no",
        "validation_guidance_scale": 2.0,
        "gradient_checkpointing": False,
        "history_sizes": [4, 2, 1],
        "latent_window_size": [3],
        "single_height": 64,
        "single_width": 64,
        "num_inference_steps": 2,
        "stage2_simulated_inference_steps": [2, 2, 2],
        "instance_data_root": [f"{root}/a"],
        "gan_data_root": [f"{root}/a"],
        "ode_data_root": [f"{root}/pairs"],
        "text_data_root": [f"{root}/pairs"],
    }
    halves = "corrupt_mode_prob_history corrupt_mode_prob_model_input random_drop_v2v_ratio"
    history = on("is_random_drop corrupt_history corrupt_model_input is_add_saturation use_ema is_amplify_history")
    history |= on("training_config.use_dynamic_shifting validation_config.use_dynamic_shifting load_checkpoints_custom")
    history |= on("restrict_self_attn restrict_lora is_train_restrict_lora") | dict.fromkeys(halves.split(), 0.5)
    history |= {f"corrupt_mode_{what}": "random" for what in ("history", "model_input")}
    history |= {f"downsample_min_corrupt_ratio_{what}": 0.4 for what in ("history", "model_input")}
    history |= {"lr_scheduler": "cosine_with_restarts", "lr_warmup_steps": 0, "restrict_lora_rank": 2, "ema_decay": 0.1}
    history |= {
        "load_model_path": f"{root}/checkpoint",
        "instance_data_root": [f"{root}/a", f"{root}/b"],
        "train_batch_size": 4,
    }
    recycling = on("use_error_recycling") | {
        "num_grids": 1,
        "error_buffer_size": 2,
        "y_error_num": 1,
        "noise_prob": 0.9,
    }
    recycling |= {"clean_prob": 0.4, "weighting_scheme": "mode", "lr_scheduler": "polynomial", "lr_warmup_steps": 0}
    recycling |= {
        "lora_layers": None,
        "lora_target_modules": ["to_q", "to_v"],
        "train_batch_size": 4,
        "max_train_steps": 4,
    }
    prodigy = {
        "optimizer": "prodigy",
        "learning_rate": 30.0,
        "max_train_steps": 8,
        "adam_epsilon": 1e-8,
        "max_grad_norm": 9.0,
    }
    dmd = on("is_train_dmd is_enable_stage2 training_config.use_dynamic_shifting") | {
        "critic_lora_rank": 2,
        "critic_lora_alpha": 2.0,
        "critic_learning_rate": 0.02,
        "max_grad_norm_critic": 0.05,
        "dfake_gen_update_ratio": 1,
        "max_train_steps": 2,
        "num_critic_input_frames": 3,
        "dmd_num_latent_sections_min": 1,
        "dmd_num_latent_sections_max": 1,
    }
    real = on(
        "is_use_gt_history is_use_gan is_use_gan_hooks is_use_gan_final gradient_checkpointing is_use_reward_model"
    )
    real |= on("is_consistency_align") | {"gan_hooks": [0], "gan_cond_map_dim": 64, "r1_weight": 9.0, "r2_weight": 9.0}
    real |= {"reward_model_name_or_path": "tests.helios.files.Reward"}
    real |= {
        f"{who}_dynamic_{k}": v for who in ("generator", "critic") for k, v in (("sample_type", "beta"), ("step", 2))
    }
    own = on("is_mean_var_regular is_x0_mean_var_regular is_chunk_mean_var_regular is_chunk_x0_mean_var_regular")
    own |= on("is_smoothness_loss is_decouple_dmd") | {"decouple_ca_start_step": 1, "decouple_ca_end_step": 1}
    own |= {"num_critic_input_frames": 6, "dmd_num_latent_sections_min": 3, "dmd_num_latent_sections_max": 3}
    plain_list = {"is_enable_stage2": False, "training_config.use_dynamic_shifting": False, "max_train_steps": 4}
    plain_list |= {"dmd_denoising_step_list": [1000, 500], "dmd_num_latent_sections_max": 6}
    plain_list |= {"dmd_dynamic_sample_type": "beta", "dmd_dynamic_step": 0}
    ode = on("is_use_ode_regression is_only_ode_regression is_enable_stage2 training_config.use_dynamic_shifting")
    ode |= {"ode_num_latent_sections_min": 1, "ode_num_latent_sections_max": 4, "ode_dynamic_sample_type": "beta"}
    cold = on("is_enable_cold_start") | {"cold_start_step": 9, "stage_cold_start_step": 1, "ode_dynamic_alpha": 99.0}
    kinds = [
        history,
        recycling,
        on("is_enable_stage2"),
        prodigy,
        ode,
        ode | cold,
        dmd | plain_list,
        dmd | own,
        dmd | real,
    ]
    return [common | kind for kind in kinds]


def other_values(root):
    """To try, for the settings whose type does not suggest any."""
    folders = {name: [[f"{root}/b"]] for name in ("instance_data_root", "gan_data_root")}
    folders |= {name: [[f"{root}/other_pairs"]] for name in ("ode_data_root", "text_data_root")}
    models = ("transformer_model_name_or_path", "real_score_model_name_or_path", "pretrained_model_name_or_path")
    return (
        folders
        | {name: [f"{root}/other"] for name in models}
        | {name: ["second"] for name in ("subfolder", "critic_subfolder")}
        | {name: [f"{root}/other_checkpoint"] for name in ("load_model_path", "critic_lora_name_or_path")}
        | {f"{who}_dynamic_sample_type": ["uniform", "beta"] for who in ("generator", "critic", "dmd", "ode")}
        | {f"{who}_dynamic_step": [1] for who in ("generator", "critic", "dmd", "ode")}
        | {f"{who}_dynamic_{name}": [40.0] for who in ("dmd", "ode") for name in ("alpha", "beta")}
        | {f"corrupt_mode_{what}": ["noise"] for what in ("history", "model_input")}
        | {
            "dataset_sampling_ratios": [[1, 50]],
            "single_height": [128],
            "single_width": [128],
            "id_token": ["red "],
            "negative_prompt": ["red"],
            "lora_layers": ["to_q,to_k"],
            "lora_target_modules": [["to_k"]],
            "lora_exclude_modules": [["to_q"]],
            "reward_model_name_or_path": ["tests.helios.files.OtherReward"],
            "stage2_simulated_inference_steps": [[3, 1, 2]],
            "time_shift_type": ["exponential"],
            "mixed_precision": ["bf16"],
            "profile_out_dir": ["trace"],
            "checkpoints_total_limit": [1],
            "checkpointing_steps": [1],
            "validation_steps": [1],
            "lr_scheduler": ["linear"],
            "optimizer": ["adam"],
            "prodigy_beta3": [0.1],
            "weighting_scheme": ["cosmap"],
            "history_sizes": [[8, 2, 1]],
            "latent_window_size": [{"latent_window_size": [2], "is_use_gt_history": False}],
            "history_scale_mode": ["scalar"],
            "stage2_num_stages": [
                {"stage2_num_stages": 2, "stage2_stage_range": [0, 0.5, 1], "stage2_sample_ratios": [1, 1]}
                | {"stage2_simulated_inference_steps": [2, 2]}
            ],
            "stage2_stage_range": [[0, 0.2, 0.5, 1]],
            "stage2_sample_ratios": [[1, 1, 1]],
            "dmd_denoising_step_list": [[1000, 100]],
            "gan_hooks": [[1]],
            "num_grids": [40],
            "gan_cond_map_dim": [96],
            "buffer_replacement_strategy": ["fifo"],
            "cold_start_step": [2, 1],
            "decouple_ca_start_step": [0],
            "is_only_ode_regression": [
                {
                    "is_only_ode_regression": False,
                    "is_train_dmd": True,
                    "critic_lora_rank": 2,
                    "num_critic_input_frames": 3,
                }
            ],
        }
    )


def guesses(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, 2 * value, value - 1]
    return [value / 2 or 0.5, 0.99 if value < 0.5 else 0.01, 2 * value]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("settings")
    size = ["num_layers=2", "num_attention_heads=2", "attention_head_dim=6", "ffn_dim=16", "rope_dim=[2,2,2]"]
    for seed, name in enumerate(("model", "other")):
        run = train(
            "history", root / f"run_{name}", "weights=null", "steps=0", f"seed={seed}", *(f"model.{s}" for s in size)
        )
        lv.load(run).export(root / name)
        files.cached_clips(root / "ab"[seed], seed=9 * seed)
        files.ode_pairs(root / ("pairs", "other_pairs")[seed], seed=9 * seed)
        files.checkpoint(root / ("checkpoint", "other_checkpoint")[seed], 12, seed=9 * seed)
    for size in ((64, 128), (128, 64)):
        files.cached_clips(root / "a", count=2, seed=30, size=size)
    (root / "model" / "second").symlink_to(root / "other" / "transformer")
    return root


@pytest.fixture
def defaults(helios_samples):
    groups = json.loads((helios_samples / "defaults.json").read_text())
    nested = {f"{name}.{k}": v for name, group in groups.items() if isinstance(group, dict) for k, v in group.items()}
    return nested | {name: value for name, value in groups.items() if not isinstance(value, dict)}


def recipe_of(defaults, settings):
    keys = {key.rpartition(".")[2]: key for key in defaults}
    return Recipe({keys.get(name, name) if name not in defaults else name: value for name, value in settings.items()})


def test_every_setting_translates_or_is_ignored_for_a_reason(defaults):
    translated = set()
    for base in bases("root"):
        short = recipe_of(defaults, base)
        whole = Recipe(defaults | short.values)
        assert translate(short) == translate(whole)  # so our defaults are Helios's
        assert whole.translated | set(whole.ignored()) == set(defaults)
        assert all(whole.ignored().values())
        translated |= whole.translated
    assert len(translated) > 0.75 * len(defaults)


def outcome(tree, folder):
    """The losses and weights of a run, and a sample from it."""
    values = plain(OmegaConf.create({**tree, "text": tree["text"] | {"length": files.TOKENS}}))
    if "teacher" in values["regime"]:
        values["regime"]["teacher_sampler"] = {"steps": 1, "guidance": 1}
    kind = "HeliosCache" if {"override /data": "helios_cache"} in tree["defaults"] else "Prompts"
    data = config.build({"_target_": f"lightning_video.data.{kind}", **values["data"]}, "data", trust=False)
    regime = config.build(values["regime"], "regime", trust=True)
    own = {
        key: values[key]
        for key in ("seed", "steps", "checkpoint_every", "keep_last", "validate_every", "profile", "tf32")
    }
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "num_sanity_val_steps": 0}
    validation = {"limit_val_batches": int(values["validate_every"] == 1)}
    run = lv.fit(regime, data, output_dir=folder, **own, **values["trainer"] | validation, **quiet)
    with torch.no_grad(), regime.networks.averaged():
        sample = next(regime.result.latents(["a ball"], Draws((0,), [0])))
    return {**state(run), "sample": sample}


def differ(one, other):
    try:
        torch.testing.assert_close(one, other, atol=2e-6, rtol=1e-5)
    except AssertionError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_each_translated_setting_does_what_it_should(defaults, root, subtests, tmp_path_factory):
    @functools.cache
    def result(values):
        return outcome(translate(Recipe(json.loads(values))), tmp_path_factory.mktemp("run"))

    def trials(key):
        """The results of a recipe that uses the setting, and of the same with another value."""
        name, special = key.rpartition(".")[2], other_values(root)
        for recipe in (recipe for recipe in recipes if key in recipe.translated):
            for value in special.get(name) or guesses(recipe.values.get(key, defaults[key])):
                change = recipe_of(defaults, value).values if isinstance(value, dict) else {key: value}
                try:
                    yield result(json.dumps(recipe.values)), result(json.dumps(recipe.values | change))
                except UserError as error:
                    print(f"{key}={value}: {error}")

    recipes = [recipe_of(defaults, base) for base in bases(root)]
    for recipe in recipes:
        translate(recipe)
    for key in sorted(set().union(*(recipe.translated for recipe in recipes))):
        name = key.rpartition(".")[2]
        if name in NAMES:
            continue
        with subtests.test(key):
            if name in REQUIRED:
                assert not list(trials(key))
            elif name in NEUTRAL:
                assert not differ(*next(trials(key)))
            else:
                assert any(differ(*pair) for pair in trials(key))
