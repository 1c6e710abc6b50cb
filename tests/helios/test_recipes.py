"""Helios's recipes import, check at their full size, and train."""

import pytest
from hydra import compose, initialize_config_dir

from lightning_video import config
from lightning_video.cli.command import CONF, plain
from tests.helios import files
from tests.tiny import command, summary

SHIPPED = {
    "stage_1_init": "history_14b",
    "stage_1_post": "history_post_14b",
    "stage_2_init": "pyramid_14b",
    "stage_2_post": "pyramid_post_14b",
    "stage_3_ode": "ode_14b",
    "stage_3_post": "dmd_14b",
    "stage_3_post_gan_version": "dmd_gan_14b",
}
SMALLEST = {
    "model_config.pretrained_model_name_or_path": "some/model",
    "model_config.lora_layers": "all-linear",
    "data_config.instance_data_root": ["latents"],
    **{f"training_config.{name}": True for name in ("is_enable_stage1", "has_multi_term_memory_patch")},
    "training_config.max_train_steps": 5,
}


def imported(helios_samples, name, folder, *extra):
    recipe = helios_samples / "recipes" / f"{name}.yaml"
    command("prepare", f"recipe={recipe}", f"output={folder}/experiment/mine.yaml", *extra)
    return ["--config-dir", folder, "+experiment=mine"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_published_recipe_passes_a_dry_run_and_equals_our_experiment(helios_samples, name, tmp_path, caplog):
    files.full_size_pair(tmp_path)  # of a cached clip, only the name is read
    line = imported(helios_samples, name, tmp_path) + [f"regime.ode.pairs_path={tmp_path}"] * (name == "stage_3_ode")
    command("run", *line, "dry_run=true", f"data.path={tmp_path}")
    assert "The settings are sound" in caplog.text
    with initialize_config_dir(str(CONF), version_base="1.3"):
        found = [
            plain(compose("config", [f"hydra.searchpath=[{tmp_path}]", f"+experiment={each}", "data.path=x"]))
            for each in ("mine", SHIPPED[name])
        ]
    theirs, ours = (config.describe(config.build(each["regime"], "regime", trust=False)) for each in found)
    on_purpose = (
        "attention",
        "offload",
        "alpha",
        "packed",
        "count",
        "teacher_sampler",
        "ode_teacher",
        "pairs",
        "pairs_path",
    )
    on_purpose += ("amplify",) * (name == "stage_3_ode")
    changes = [
        c for c in config.differences(theirs, ours, "regime") if not set(c.split()[0].split(".")) & set(on_purpose)
    ]
    assert [change for change in changes if not change.startswith(("regime.codec", "regime.text.weights"))] == []
    for key in ("seed", "steps", "checkpoint_every", "validate_every", "weights", "trainer"):
        assert found[0][key] == found[1][key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "corrected"), [*((name, False) for name in SHIPPED), ("stage_1_init", True), ("stage_3_post", True)]
)
def test_a_published_recipe_trains_a_tiny_model(helios_samples, name, corrected, tmp_path):
    line = imported(helios_samples, name, tmp_path, *[f"overlay={helios_samples}/recipes/correct.yaml"] * corrected)
    line += ["weights=starter:history", "codec.weights=starter:autoencoder", "text.weights=starter:text", "lora.rank=2"]
    line += [f"text.length={files.TOKENS}", "regime.window.chunk=3", "data.size=[64,64]", "data.workers=0"]
    line += ["steps=3", f"output_dir={tmp_path}/run", "+trainer.enable_progress_bar=false"]
    if name == "stage_3_ode":
        pairs = files.ode_pairs(tmp_path / "pairs")
        line += [f"data.path={pairs}", f"regime.ode.pairs_path={pairs}", "data.validation_prompts=1"]
    else:
        line += [f"data.path={files.cached_clips(tmp_path / 'clips')}"]
        line += ["regime.sampler.steps=" + ("2" if name.startswith("stage_1") else "[2,2,2]")]
    if name.startswith("stage_3_post"):
        line += ["teacher=starter:history", "regime.critic.lora.rank=2", "+regime.teacher_sampler.steps=1"]
    if name.endswith("gan_version"):
        line += ["regime.gan.blocks=[1,3]", "regime.gan.width=64", "regime.gan.start=0"]
    command("run", *line)
    assert summary(tmp_path / "run")["step"] == 3
    assert ("train/r1" in (tmp_path / "run" / "metrics.csv").read_text()) == name.endswith("gan_version")


def test_an_import_says_what_it_ignored_and_keeps_text_as_it_is(tmp_path, capsys):
    settings = SMALLEST | {"training_config.gan_g_weight": 3, "data_config.id_token": "a, \\${b} "}
    command(
        "prepare", f"recipe={files.write_recipe(tmp_path / 'r.yaml', settings)}", f"output={tmp_path}/experiment/a.yaml"
    )
    assert "Ignored, since it is for DMD:\n    gan_g_weight" in capsys.readouterr().out
    with initialize_config_dir(str(CONF), version_base="1.3"):
        assert compose("config", [f"hydra.searchpath=[{tmp_path}]", "+experiment=a"]).regime.text.prefix == "a, ${b} "


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"learning_rat": 1}, "did you mean 'training_config.learning_rate'"),
        ({"learning_rate": "fast"}, "learning_rate='fast' is of the wrong type"),
        ({"optimizer": "sgd"}, "optimizer=sgd"),
        ({"max_train_steps": None}, "max_train_steps is missing"),
        ({"is_enable_stage2": True, "use_error_recycling": True}, "use_error_recycling does not work"),
        ({"is_train_lora_patch_embedding": True, "is_train_full_patch_embedding": True}, "exclude each other"),
        ({"use_error_recycling": True, "corrupt_history": True}, "recycling takes the place"),
        ({"is_train_dmd": True, "is_use_gt_history": True}, "is_use_gt_history needs one section"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(change, words, tmp_path, refusal):
    recipe = files.write_recipe(tmp_path / "r.yaml", SMALLEST | {f"training_config.{k}": v for k, v in change.items()})
    assert words in refusal("prepare", f"recipe={recipe}", f"output={tmp_path}/experiment/a.yaml")
    assert not (tmp_path / "experiment").exists()
