"""What a dry run reports: a run's size, its predicted memory, and the settings that would make it fit."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.engine import FSDP
from lightning_video.engine.role import Role
from lightning_video.regimes import Regime
from lightning_video.training.launch import Launch
from lightning_video.training.memory.downloads import download_of
from lightning_video.training.memory.estimate import Plan, Prediction, UnpredictableError, predict, rebuilt
from lightning_video.training.memory.phases import phases
from lightning_video.training.messages import log
from lightning_video.weights.lora import Lora

USABLE = 0.9  # of a device's memory. The rest is for its driver, kernels' workspaces and the allocator's gaps.
SMALL_RANK = 16

_PARTS = {
    "frozen": "frozen weights",
    "trained": "trained weights",
    "gradients": "gradients",
    "optimizer": "optimizer states",
    "averages": "moving averages",
    "encoders": "codec",
    "activations": "activations and batch",
    "buffers": "the strategy's own",
}
_ELSEWHERE = {
    "encoding": "add text.device=cpu, or first run prepare with these settings and trainer.accelerator=cpu",
    "generate": "give generate text.device=cpu or device=cpu, or train with offload=true or a smaller codec.tile",
}

Change = tuple[list[str], Plan]  # overrides as they are typed, and the plan that they give


def plan_of(regime: Regime, data: RegimeData, launch: Launch) -> Plan:
    nodes, precision = launch.arguments["num_nodes"], launch.arguments["precision"]
    steps, samples = launch.settings.steps, launch.settings.samples
    return Plan(regime, data, launch.hooks, launch.ranks // nodes, nodes, precision, steps, samples)


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 1}f} MB"


def _given(plan: Plan) -> list[tuple[str, Role]]:
    """List the roles as the user passed them, before the regime derived its own."""
    return [(name, role) for name, role in plan.regime.arguments.items() if isinstance(role, Role)]


def _roles(plan: Plan, field: str, value: Any, typed: str, chosen: Callable[[Role], Any]) -> Change:
    """Set `field` on all chosen roles at once, so that those which share weights still do."""
    roles = {name: dataclasses.replace(role, **{field: value}) for name, role in _given(plan) if chosen(role)}
    return [f"++regime.{name}.{field}={typed}" for name in roles], plan._replace(regime=rebuilt(plan.regime, **roles))


def _recompute(plan: Plan) -> Change:
    return _roles(plan, "recompute", True, "true", lambda role: role.optim and role.recompute is not True)


def _one_sample(plan: Plan) -> Change:
    """Set the batch size to 1, and accumulate gradients to keep the global batch."""
    data, accumulate = copy.copy(plan.data), plan.regime.accumulate * plan.data.batch_size
    typed = ["data.batch_size=1", f"regime.accumulate={accumulate}"] * (data.batch_size > 1)
    typed += ["data.validation_batch_size=1"] * (data.validation_batch_size > 1)
    data.batch_size = data.validation_batch_size = 1
    return typed, plan._replace(regime=rebuilt(plan.regime, accumulate=accumulate), data=data)


def _sharded(plan: Plan) -> Change:
    useful = plan.devices * plan.nodes > 1 and "frozen" not in plan.hooks.shares(plan.devices, plan.nodes)
    return ["strategy=fsdp"] * useful, plan._replace(hooks=FSDP(sequence=plan.hooks.sequence))


def _split(plan: Plan) -> Change:
    """Split each sample over the next larger number of ranks, and accumulate gradients to keep the global batch."""
    hooks, before = copy.copy(plan.hooks), plan.hooks.sequence
    replicas = hooks.replicas(plan.devices * plan.nodes)
    factor = next((count for count in range(2, replicas + 1) if replicas % count == 0), 1)
    hooks.sequence, accumulate = before * factor, plan.regime.accumulate * factor
    typed = [f"strategy.sequence={hooks.sequence}", f"regime.accumulate={accumulate}"] * (factor > 1)
    return typed, plan._replace(regime=rebuilt(plan.regime, accumulate=accumulate), hooks=hooks)


def _mixed_precision(plan: Plan) -> Change:
    return ["trainer.precision=bf16-mixed"] * (plan.precision == "32-true"), plan._replace(precision="bf16-mixed")


def _typed(value: Any) -> str:
    return f"[{','.join(value)}]" if isinstance(value, tuple) else str(value)


def _small_adapter(plan: Plan) -> Change:
    """Use a low-rank LoRA in place of full training, or of a larger LoRA."""
    roles = {
        name: dataclasses.replace(role, lora=dataclasses.replace(role.lora or Lora(), rank=SMALL_RANK))
        for name, role in _given(plan)
        if role.optim and role.weights and (role.lora is None or role.lora.rank > SMALL_RANK)
    }
    # A role's `lora` may be a reference to the root key, which an override replaces whole.
    typed = [
        f"++regime.{name}.lora.{key}={_typed(value)}"
        for name, role in (dict(_given(plan)) | roles).items()
        if role.lora is not None
        for key, value in dataclasses.asdict(role.lora).items()
        if key == "rank" or value != getattr(Lora(), key)
    ]
    return [*typed, "++lora=null"] * bool(roles), plan._replace(regime=rebuilt(plan.regime, **roles))


def _bfloat16(plan: Plan) -> Change:
    return _roles(plan, "frozen_dtype", "bfloat16", "bfloat16", lambda r: r.shares_base and r.frozen_dtype == "float32")


def _with_recompute(plan: Plan, *change: Any) -> Change:
    """Apply a change and turn on recompute, which quantising and offloading require of a LoRA role."""
    needed, plan = _roles(plan, "recompute", True, "true", lambda role: role.lora and role.recompute is not True)
    typed, plan = _roles(plan, *change)
    return typed and needed + typed, plan


def _float8(plan: Plan) -> Change:
    return _with_recompute(
        plan, "frozen_dtype", "float8", "float8", lambda role: role.shares_base and not role.is_quantised
    )


def _int4(plan: Plan) -> Change:
    return _with_recompute(plan, "frozen_dtype", "int4", "int4", lambda r: r.shares_base and r.frozen_dtype != "int4")


def _offload(plan: Plan) -> Change:
    return _with_recompute(plan, "offload", True, "true", lambda role: role.shares_base and not role.offload)


def _tried(remedy: Callable[[Plan], Change], plan: Plan) -> tuple[list[str], Plan, float] | None:
    """Predict the peak with a remedy. Return None if it is in use already, or is refused."""
    try:
        typed, changed = remedy(plan)
        changed.hooks.check(changed.regime.roles, changed.regime.part)
        return (typed, changed, predict(changed).peak) if typed else None
    except (UserError, ValueError, UnpredictableError):
        return None


def remedies(plan: Plan, peak: float, limit: float, has_host: bool) -> Iterator[tuple[list[str], float]]:
    """Yield overrides, each with the peak so far, until the run fits. Those that change results come last."""
    # Recomputation comes twice, as it gains nothing while validation is the peak.
    exact = [_recompute, _one_sample, _recompute, _sharded, *[_split] * 3]
    frozen = [_bfloat16, _float8, *[_offload] * has_host]
    for remedy in (*exact, _mixed_precision, *frozen, _small_adapter, *frozen, _int4):
        if peak <= limit:
            return
        if (found := _tried(remedy, plan)) is None or found[2] > max(limit, 0.98 * peak):
            continue
        if remedy is _float8 and has_host and found[2] > limit:  # offloading saves more, and rounds nothing
            continue
        typed, plan, peak = found
        yield typed, peak


def _describe(prediction: Prediction, ranks: int) -> str:
    total, trainable = prediction.parameters, prediction.trainable
    lines = [
        f"Parameters: {total:,}, of which {trainable:,} train ({trainable / total:.1%}).",
        f"Predicted peak memory{f' on each of {ranks} devices' * (ranks > 1)}: {_size(prediction.peak)}, "
        f"in {prediction.highest}.",
        *(
            f"  {label:<22}{_size(size):>9}"
            for kind, label in _PARTS.items()
            if (size := prediction.parts.get(kind, 0)) >= prediction.peak / 1000
        ),
    ]
    if prediction.host:
        lines.append(f"Each device also needs {_size(prediction.host)} of host memory for what is offloaded.")
    if prediction.unvalidated:
        lines.append(f"Validation is not in this figure: {prediction.unvalidated}.")
    return "\n".join(lines)


def _capacity(launch: Launch) -> float | None:
    if launch.settings.device_memory is not None:
        return launch.settings.device_memory * 1e9
    if launch.settings.trainer.get("accelerator") != "cpu" and torch.cuda.is_available():
        return float(torch.cuda.get_device_properties().total_memory)
    return None


def _report_download(regime: Regime) -> None:
    if (download := download_of(regime)) is None:
        return
    if download.estimated:
        log.info("Download: about %s if stored in fp32. The Hub cannot be reached to ask.", _size(download.size))
    else:
        log.info("Download: %s.", _size(download.size) if download.size else "none, as the weights are cached")


def report_memory(regime: Regime, data: RegimeData, launch: Launch) -> None:
    _report_download(regime)
    on_gpu = launch.settings.trainer.get("accelerator") != "cpu"
    try:
        prediction = predict(plan := plan_of(regime, data, launch))
    except UnpredictableError as error:
        log.info("There is no prediction of this run's memory: %s.", error)
        return
    log.info("%s", _describe(prediction, launch.ranks))
    peaks = phases(plan, prediction, on_gpu)
    log.info("The peak of each phase:\n%s", "\n".join(f"  {name:<22}{_size(size):>9}" for name, size in peaks.items()))
    if (capacity := _capacity(launch)) is None:
        log.info("Add device_memory=<GB> to see whether that fits a device.")
        return
    peak, limit = prediction.peak, USABLE * capacity
    room = f"{_size(limit)}, which is {USABLE:.0%} of the device's {_size(capacity)}"
    for name, fix in _ELSEWHERE.items():
        if peaks.get(name, 0) > limit:
            log.info("The %s phase does not fit in %s; %s.", name, room, fix)
    if peak <= limit:
        log.info("%s in %s.", "It fits" if max(peaks.values()) <= limit else "Training and validation fit", room)
        return
    log.info("It does not fit in %s. Trying settings, each on top of those before it:", room)
    overrides: dict[str, str] = {}
    for typed, peak in remedies(plan, prediction.peak, limit, on_gpu):
        log.info("  %9s  %s", _size(peak), " ".join(typed))
        overrides |= {each.partition("=")[0]: each for each in typed}
    if peak > limit and prediction.highest == "sampling":
        log.info("Sampling is the peak; lower samples.size or samples.frames, or set samples=null.")
    elif peak <= limit:
        log.info("To make it fit, add: %s", " ".join(overrides.values()))
    else:
        log.info(
            "No such setting is enough. Lower data.size, or use more devices with strategy=fsdp and strategy.sequence."
        )
