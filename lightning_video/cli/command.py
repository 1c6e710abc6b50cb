"""What every command does around its work: compose with Hydra, and end bad input with a short message."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from lightning_video.cli.help import help_text
from lightning_video.core.errors import Stopped, UserError, about, suggestion

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Values that are taken as typed, although Hydra's grammar gives commas, brackets and the like a meaning.
_TEXT_KEYS = (
    "prompt",
    "negative",
    "prefix",
    "last",
    "samples.negative",
    "samples.prefix",
    "recipe",
    "overlay",
    "prompts",
    "script",
    "input",
    "mask",
    "output",
    "output_dir",
    "run",
    "resume",
    "videos",
    "reference",
    "backbone",
    "judge",
    "path",
    "weights",
    "teacher",
    "codec.weights",
    "text.weights",
    "text.prefix",
    "text.negative",
    "data.path",
    "data.cache",
)
# And these, unless they are a list or a mapping.
_FILE_KEYS = ("loras", "base_loras", "lora.weights", "samples.loras", "samples.prompts")
SWEEP_JOB = "LIGHTNING_VIDEO_SWEEP_JOB"  # set for the process of one job, whose overrides are in Hydra's grammar
_PLACEMENT_KEYS = ("strategy", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")
_OF_EXPERIMENT = re.compile(r"\+*((regime|data|model|codec|text|lora)\.|(weights|teacher|lora)=)")

# `weights` bring their own architecture, so `model` describes only a network that starts from random values.
OmegaConf.register_new_resolver("if_null", lambda test, value: value if test is None else None, replace=True)
OmegaConf.register_new_resolver("if_set", lambda test, value: None if test is None else value, replace=True)
OmegaConf.register_new_resolver("question_marks", lambda: "???", replace=True)
OmegaConf.register_new_resolver("first_set", lambda value, other: other if value is None else value, replace=True)


def _from_weights(key: str, default: Any, *, _root_: DictConfig) -> Any:
    from lightning_video.backbones.inherited import inherited
    from lightning_video.core.building import check_trusted

    value = inherited(_root_.get("weights"), key)
    if value is None and key == "text.length":
        value = inherited(_root_.text.weights, key)
    if _root_.get("trust") is not True:  # from here on it cannot be told from what the user has typed
        check_trusted(value, f"weights: {key}")
    return default if value is None else value


def _wan_negative(own: str, *, _root_: DictConfig) -> str:
    """A starter's text encoder does not know its words."""
    from lightning_video.backbones.published import NEGATIVE_PROMPT

    return own or ("" if _root_.text.weights == "starter:text" else NEGATIVE_PROMPT)


def _offloads(*, _root_: DictConfig) -> bool:
    """Whether a frozen base is offloaded by default: where the model asks for it, and no strategy shards it."""
    strategy = _root_.strategy if isinstance(_root_.strategy, str) else _root_.strategy.get("_target_", "")
    is_sharded = strategy.lower().endswith(("fsdp", "deepspeed"))
    return _from_weights("model.offload", False, _root_=_root_) and _root_.lora is not None and not is_sharded


def _latent_frames(frames: int, *, _root_: DictConfig) -> int:
    """Count the latent frames that `frames` fill in the run's codec."""
    from lightning_video.backbones.codec import Codec, FrozenCodec

    with about("codec.weights"):
        return (frames - 1) // FrozenCodec(Codec(weights=_root_.codec.weights)).time_stride + 1


def _of_resumed(key: str, default: Any, *, _root_: DictConfig) -> Any:
    """A resumed run keeps its own value, whatever the default has become."""
    from lightning_video.core.run_dir import RunDir

    if _root_.resume is None:
        return default
    with about("resume"):
        value: Any = RunDir.open(_root_.resume).read_config()
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return default if value is None else value


OmegaConf.register_new_resolver("of_resumed", _of_resumed, replace=True)
OmegaConf.register_new_resolver("from_weights", _from_weights, replace=True)
OmegaConf.register_new_resolver("latent_frames", _latent_frames, replace=True)
OmegaConf.register_new_resolver("offloads", _offloads, replace=True)
OmegaConf.register_new_resolver("wan_negative", _wan_negative, replace=True)


def literal(text: str) -> str:
    """`text` as OmegaConf has to be given it, so that nothing in it is taken for a reference, or for a gap."""
    if text == "???":
        return "${question_marks:}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    """`text` as the value of an override."""
    return QuotedString(literal(text), Quote.single).with_quotes()


def _as_typed(argument: str) -> str:
    key, _, value = argument.partition("=")
    in_quotes = len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]
    is_file = key.lstrip("+") in _FILE_KEYS and not value.startswith(("[", "{"))
    if not (key in _TEXT_KEYS or is_file) or not value or value == "null":
        return argument
    value = value[1:-1] if in_quotes else value
    return f"{key}={quoted(value)}"


def _for_resume(overrides: list[str]) -> list[str]:
    """Without an experiment, Hydra knows none of the keys that the run's own config has."""
    given = {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in overrides)}
    if given.get("resume", "null") == "null" or given.keys() & {"experiment", "regime"}:
        return overrides
    return [f"++{each.lstrip('+')}" if _OF_EXPERIMENT.match(each) else each for each in overrides]


def _for_strategy(overrides: list[str]) -> list[str]:
    """Let a strategy's settings be typed without its name. They then apply to DDP, or to a resumed run's own."""
    if any(each.startswith("strategy=") and each != "strategy=auto" for each in overrides):
        return overrides
    return [f"++{each}" if each.startswith("strategy.") else each for each in overrides]


def _arranged(arguments: list[str]) -> list[str]:
    """Flags go first: Lightning starts further ranks with overrides added at the end, which must not follow one."""
    overrides = [argument for argument in arguments if re.match(r"~|[^-][^=]*=", argument)]
    flags, overrides = [argument for argument in arguments if argument not in overrides], _for_strategy(overrides)
    if SWEEP_JOB in os.environ:
        return [*flags, *overrides]
    if not {"-m", "--multirun"} & set(flags):
        return [*flags, *_for_resume(list(map(_as_typed, overrides)))]
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.is_sweep_override() and override.key_or_group in _PLACEMENT_KEYS:
            raise UserError(f"a sweep cannot vary {override.key_or_group}; run a sweep for each")
        if override.is_sweep_override() and override.key_or_group in ("output_dir", "dry_run"):
            raise UserError(f"a sweep cannot vary {override.key_or_group}, which is that of the whole sweep; give one")
    return [*flags, *_for_resume(overrides)]


def _keys(node: Any) -> list[str]:
    return [str(key) for key in node if key not in ("hydra", "_target_")] if isinstance(node, DictConfig) else []


def explained(error: Exception) -> str:
    """Hydra's advice for a misspelt key is to append it with `+`, which is seldom the fix."""
    cause, text = error.__cause__ or error, str(error).strip()
    if isinstance(cause, MissingMandatoryValue):
        return f"{cause.full_key} is missing; add {cause.full_key}=..."
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and (typed := re.search(r"override '(.+?)'", text)):
        key, known = typed[1], _keys(cause.parent_node)
        if key == "data.path":
            return "data.path belongs to another kind of data; add data=folder"
        if not known and any(re.match(r"\+experiment=.*,", each) for each in sys.argv):
            return f"{key} belongs to the experiments that this sweep varies; write ++{key}=..."
        if not known:
            return f"{key} is in a section that is off; write +{key}=... to turn it on, and name the experiment"
        hint = suggestion(str(cause.key), known)
        return f"{key} is not in this config (an option that it does not list takes a + before its key); {hint}"
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if (group, name) == ("hydra/sweeper", "optuna"):
            return "the Optuna sweeper is not installed; install this package's extra: pip install '.[optuna]'"
        return f"there is no {group} '{name}'; {suggestion(name, error.options)}"
    if isinstance(error, OverrideParseException):
        return f"Hydra's grammar cannot read {error.override}; write key=value, and quote text as key=\"'a, b'\""
    return text.split("\nConfig search path")[0].split("\n    full_key")[0].strip()


def fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    raise SystemExit(1)


@contextmanager
def long_lived() -> Iterator[None]:
    """For the large imports. Their objects never become garbage, and searching them costs seconds of a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def plain(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(values)


def main(config_name: str, task: Callable[[DictConfig], Any]) -> None:
    """Run `task` on the config that the command line describes."""
    if (text := help_text(CONF, config_name, task.__globals__["__doc__"], sys.argv[1:])) is not None:
        return print(text)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves every error to us
    try:
        sys.argv[1:] = _arranged(sys.argv[1:])
        hydra.main(str(CONF), config_name, version_base="1.3")(task)()
    except Stopped as stop:
        raise SystemExit(stop.status) from None
    except UserError as error:
        fail(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        fail(explained(error))
