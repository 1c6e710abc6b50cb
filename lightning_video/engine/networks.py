"""The networks of a regime's roles. Roles that keep the same weights frozen share one copy of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from diffusers.models.attention import AttentionModuleMixin
from torch import Tensor, nn

from lightning_video.backbones.architecture import build_on_meta, check_names
from lightning_video.backbones.base import kind_of
from lightning_video.backbones.loras import LoraStart
from lightning_video.backbones.own import OwnNetwork
from lightning_video.backbones.recompute import Plan
from lightning_video.backbones.stored import Readers, Stored
from lightning_video.core.checkpoint_file import Piece, Sharded, whole
from lightning_video.core.devices import HOST
from lightning_video.core.errors import UserError, about
from lightning_video.engine.batch_norm import BatchStatistics
from lightning_video.engine.offload import offload_frozen, offloaded_names, quantise, with_input_on_host
from lightning_video.engine.random_start import random_weights, seeded
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import Restored, StrategyHooks, Trainee
from lightning_video.weights.lora import Adapters, belongs

_ADAPTER = re.compile(r"(?P<layer>.+\.lora_[AB])\.(?P<role>\w+)\.weight")


def stored_weights(role: Role, part: str) -> Stored:
    """The one place where a role's weights are read, whichever subclass of `Role` it is."""
    return role.start(part)


def _stock_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


class Heads(NamedTuple):
    """A further module that is trained by a role's optimizer, from step `start` on."""

    build: Callable[[], nn.Module]
    start: int = 0
    kept: bool = False  # part of the role's result: averaged with it, and listed in the checkpoint's record


class Networks(nn.Module):
    """Builds and holds every role's network. `seed` makes random weights equal on all ranks and devices.

    Weights are read or drawn on the host, and go to `device` one tensor at a time. Offloaded ones stay behind.
    """

    def __init__(
        self,
        roles: Mapping[str, Role],
        part: str,
        hooks: StrategyHooks,
        seed: int,
        heads: Mapping[str, Heads],
        device: torch.device = HOST,
    ) -> None:
        super().__init__()
        self.roles, self.hooks = roles, hooks
        device = HOST if hooks.reads_rows else device
        self.bases, self.heads, self.averages = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        self.adapters: dict[str, Adapters] = {}
        self.plans: dict[str, Plan] = {}  # for the roles that run the lean pass
        self.statistics: dict[str, BatchStatistics] = {}
        self.configs: dict[str, dict[str, Any]] = {}
        self.fingerprints: dict[str, str] = {}  # of the weights that stay frozen

        owners: dict[Any, str] = {}
        self.base_of = {name: owners.setdefault(role.base_weights_key or name, name) for name, role in roles.items()}
        for base in dict.fromkeys(self.base_of.values()):
            with about(f"regime.{base}"):
                self._build(base, part, seed, device)
        self._kept = {name for name in heads if heads[name].kept}
        for name, (build, _, _) in heads.items():
            with init_empty_weights(include_buffers=False):
                self.heads[name] = module = build()
            tensors = random_weights(build, seed, name, "heads")
            hooks.place(module, lambda key, shape, own=tensors: own[key]().to(device))  # type: ignore[misc]
        self._trained = {name: self._find_trained(name) for name in roles}
        self._trainees: list[Trainee] = []
        for name, role in roles.items():
            if role.optim is not None:
                own = dict(self.heads[name].named_parameters("heads")) if name in heads else {}
                kind, parameters = kind_of(self.configs[name]), self.trained_parameters(name)
                stepped = {key: each for key, each in parameters.items() if role.trains(key) and kind.trains(key)}
                self._trainees.append(Trainee(name, role.optim, stepped, own, heads[name].start if own else 0))
            if role.ema is not None:
                self.averages[name] = nn.Module()
                for index, parameter in enumerate(self._result(name).values()):
                    self.averages[name].register_buffer(str(index), hooks.local(parameter).float().clone())

    def _build(self, base: str, part: str, seed: int, device: torch.device) -> None:
        role = self.roles[base]
        users = {name: self.roles[name] for name, owner in self.base_of.items() if owner == base}
        architecture = role.architecture(part)
        self.configs |= dict.fromkeys(users, architecture.config())
        if role.weights is None and role.own is None:
            tensors = random_weights(architecture.build, seed, base)
        else:
            stored = self._own_weights(role.own) if role.own and role.weights is None else stored_weights(role, part)
            tensors = {**(role.attention.starts(architecture.config()) if role.attention else {}), **stored.tensors}
            if role.shares_base:
                self.fingerprints |= dict.fromkeys(users, stored.fingerprint())

        self.bases[base] = network = build_on_meta(architecture)
        check_names(network, tensors)
        kind = kind_of(architecture.config())
        starts = {name: LoraStart.of(user.lora, network, kind.config) for name, user in users.items() if user.lora}
        for name, (lora, layers, _) in starts.items():
            lora.inject(network, name, layers)
        precise = getattr(network, "_keep_in_fp32_modules", None) or []
        for name, parameter in network.named_parameters():
            adapts = bool(_ADAPTER.fullmatch(name)) or belongs(name, role.full)
            parameter.requires_grad = kind.trains(name) and (adapts if role.shares_base else role.trains(name))
            if not parameter.requires_grad and not set(name.split(".")) & set(precise):
                parameter.data = parameter.data.to(torch.float32 if role.frozen_dtype == "float32" else torch.bfloat16)
        kind.prepare(network, role.lean)
        if kind.has_lean_pass and role.lean:
            self.plans |= {name: user.plan() for name, user in users.items()}
        if role.attention_backend is not None:
            for layer in network.modules():
                if isinstance(layer, AttentionModuleMixin):
                    layer.set_attention_backend(role.attention_backend)
        self.adapters[base] = Adapters(network)
        if any(user.recompute for user in users.values()):
            run = self.adapters[base].checkpointed
            network.enable_gradient_checkpointing(partial(with_input_on_host, run) if role.offload else run)  # type: ignore[operator]

        def read(name: str, shape: torch.Size) -> Tensor:
            if adapter := _ADAPTER.fullmatch(name):
                with seeded(seed, name):
                    return starts[adapter["role"]].value(adapter["layer"], shape)
            tensor = tensors[_stock_name(name)]()
            if tensor.shape != shape:
                raise UserError(f"{name} is {list(tensor.shape)} in the weights, but {list(shape)} by their config")
            return tensor

        self.statistics[base] = BatchStatistics(network, not role.shares_base, self.hooks)
        for name, buffer in self._stored_buffers(base).items():
            buffer.copy_(read(name, buffer.shape))
        if role.own is not None:
            network.train(role.optim is not None)
        hosted = offloaded_names(network) if role.offload else set()
        rounded = quantise(network, role.frozen_dtype, read) if role.is_quantised else read
        self.hooks.place(network, lambda name, shape: rounded(name, shape).to(HOST if name in hosted else device))
        offload_frozen(network, role.offload)

    def _own_weights(self, own: OwnNetwork) -> Stored:
        """Return rank 0's weights of a user's module, since each rank may have initialised its own."""
        state = self.hooks.of_rank_zero(own.state())
        return Stored(own.config(), {name: tensor.clone for name, tensor in state.items()})

    def _stored_buffers(self, base: str) -> dict[str, Tensor]:
        """Return the buffers that training may change: BatchNorm's, or all persistent ones of a user's module."""
        if self.roles[base].own is None:
            return self.statistics[base].buffers()
        names = self.bases[base].state_dict().keys()
        return {name: buffer for name, buffer in self.bases[base].named_buffers() if name in names}

    def add_frozen(self, other: "Networks") -> None:
        """Add the roles of `other`, none of which may train."""
        self.roles = {**self.roles, **other.roles}
        for name in ("bases", "heads", "adapters", "statistics", "configs", "fingerprints", "base_of", "_trained"):
            getattr(self, name).update(getattr(other, name))
        self.plans |= other.plans

    def reinitialise(self, role: str, module: str, part: str, seed: int) -> None:
        """Reset one submodule of a fully trained network to its random initial values."""
        fresh, network = random_weights(self.roles[role].architecture(part).build, seed, role), self.network(role)
        parameters = dict(network.get_submodule(module).named_parameters(module)).items()
        self._restore(Restored(self.hooks.local(p), p, fresh[name]()) for name, p in parameters)
        statistics = self.statistics[role].buffers().items()
        self._write((buffer, fresh[name]()) for name, buffer in statistics if name.startswith(f"{module}."))
        if role in self.averages:
            self.update_average(role, keep=0.0)

    def set_weights(self, role: str, tensors: Readers) -> None:
        """Load trained weights into the role's LoRA, or without one into its whole network."""
        parameters = self.trained_parameters(role) or dict(self.network(role).named_parameters())
        self._write((parameter.detach(), tensors[name]()) for name, parameter in parameters.items())

    def network(self, role: str) -> nn.Module:
        return self.bases[self.base_of[role]]

    @contextmanager
    def with_adapter(self, role: str) -> Iterator[Any]:
        """Yield the role's network, with only that role's adapter active."""
        with self.adapters[self.base_of[role]].use([role] if self.roles[role].lora else []):
            yield self.network(role)

    def call(self, role: str, /, *given: Any, **inputs: Any) -> Any:
        if role in self.plans:
            inputs["plan"] = self.plans[role]
        with self.with_adapter(role) as network:
            if self.roles[role].frozen_dtype == "float32":
                return network(*given, **inputs)
            with torch.autocast(next(network.parameters()).device.type, torch.bfloat16, cache_enabled=False):
                return network(*given, **inputs)

    def _find_trained(self, role: str) -> dict[str, nn.Parameter]:
        parameters = dict(self.network(role).named_parameters())
        if self.roles[role].shares_base:
            matches = {name: _ADAPTER.fullmatch(name) for name in parameters}
            own = {f"{m['layer']}.weight": parameters[name] for name, m in matches.items() if m and m["role"] == role}
            full = (name for name in parameters if belongs(name, self.roles[role].full))
            return own | {
                _stock_name(name): parameters[name] for name in filter(kind_of(self.configs[role]).trains, full)
            }
        return parameters

    def trained_parameters(self, role: str) -> dict[str, nn.Parameter]:
        """Return the parameters that the role trains in its network, under their diffusers names."""
        return self._trained[role]

    def _learnt_statistics(self, role: str) -> dict[str, Tensor]:
        return {} if self.roles[role].shares_base else self._stored_buffers(role)

    def commit_batch_norm(self, role: str, keep: bool) -> None:
        """Fold an update's batch statistics into BatchNorm's running ones, or drop them if it was skipped."""
        self.statistics[self.base_of[role]].commit(keep)

    def _result(self, role: str) -> dict[str, nn.Parameter]:
        """Return `trained_parameters`, followed by the parameters of any kept heads."""
        return self.trained_parameters(role) | (
            dict(self.heads[role].named_parameters("heads")) if role in self._kept else {}
        )

    def trainees(self) -> list[Trainee]:
        return self._trainees

    def trainable(self, role: str) -> list[nn.Parameter]:
        """Return the parameters that the role's optimizer steps."""
        return [p for trainee in self._trainees if trainee.name == role for p in trainee.parameters()]

    def _averaged(self, role: str) -> tuple[list[Tensor], list[Tensor]]:
        return list(self.averages[role].buffers()), [self.hooks.local(p) for p in self._result(role).values()]

    @torch.no_grad()
    def update_average(self, role: str, keep: float) -> None:
        averages, parameters = self._averaged(role)
        torch._foreach_lerp_(averages, [parameter.float() for parameter in parameters], 1 - keep)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap in the EMA weights, and restore the trained ones exactly afterwards."""
        pairs = [pair for role in self.averages for pair in zip(*self._averaged(role), strict=True)]
        kept = [parameter.clone() for _, parameter in pairs]
        self._write((parameter, average) for average, parameter in pairs)
        try:
            yield
        finally:
            self._write((parameter, value) for (_, parameter), value in zip(pairs, kept, strict=True))

    def _write(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.hooks.release()
        for local, value in pairs:
            local.copy_(value)

    def _restore(self, entries: Iterable[Restored]) -> None:
        self.hooks.release()
        self.hooks.restore(entries)

    def trained_keys(self, role: str, live: bool = False) -> dict[str, str]:
        """Map each tensor that the role trains to its state-dict key: that of its EMA, if any, unless `live`."""
        keys = {
            name: key for name, key in self._parameter_keys(role, live).items() if name in self.trained_parameters(role)
        }
        return keys | {name: f"bases.{role}.{name}" for name in self._learnt_statistics(role)}

    def kept_keys(self, role: str, live: bool = False) -> dict[str, str]:
        """Map each tensor of the role's kept heads to its state-dict key, as `trained_keys` does."""
        keys = self._parameter_keys(role, live).items()
        return {name.removeprefix("heads."): key for name, key in keys if name not in self.trained_parameters(role)}

    def _parameter_keys(self, role: str, live: bool = False) -> dict[str, str]:
        """Map each name in `_result` to the state-dict key of its EMA, or its own if `live` or without one."""
        if role in self.averages and not live:
            return {name: f"averages.{role}.{index}" for index, name in enumerate(self._result(role))}
        keys = {id(parameter): key for key, parameter in self.named_parameters()}
        return {name: keys[id(parameter)] for name, parameter in self._result(role).items()}

    def _checkpoint_tensors(self) -> Iterator[tuple[str, Tensor, nn.Parameter]]:
        """Yield (key, local shard, parameter that it is sharded like) for each trained parameter and EMA."""
        trained = {id(parameter) for trainee in self._trainees for parameter in trainee.parameters()}
        trained |= {
            id(parameter) for trainee in self._trainees for parameter in self.trained_parameters(trainee.name).values()
        }
        for key, parameter in self.named_parameters():
            if id(parameter) in trained:
                yield key, self.hooks.local(parameter), parameter
        for role in self.averages:
            keys, like = self._parameter_keys(role).values(), self._result(role).values()
            yield from zip(keys, self.averages[role].buffers(), like, strict=True)

    def _unsharded(self) -> dict[str, Tensor]:
        """Return the buffers that training changes, which are the same on every rank."""
        return {f"bases.{r}.{name}": value for r in self.roles for name, value in self._learnt_statistics(r).items()}

    def saved(self) -> dict[str, Tensor | Piece]:
        """Return the networks' checkpoint entries. Frozen weights are left out."""
        return {
            key: self.hooks.stored(local, like) for key, local, like in self._checkpoint_tensors()
        } | self._unsharded()

    def load(self, saved: Mapping[str, Tensor | Sharded]) -> None:
        keys = [*(key for key, _, _ in self._checkpoint_tensors()), *self._unsharded()]
        if missing := [key for key in keys if key not in saved]:
            raise UserError(f"the checkpoint lacks {missing[0]}; resume with the settings that the run began with")
        self._restore(Restored(local, like, saved[key]) for key, local, like in self._checkpoint_tensors())
        self._write((buffer, whole(saved[key])) for key, buffer in self._unsharded().items())

    def merged(self, role: str) -> Readers:
        """Return a role's current weights, or their EMA, under the stock names. The role must have no adapter."""
        state = self.state_dict()
        trained = {name: state[key].cpu for name, key in self.trained_keys(role).items()}
        base = {_stock_name(k): v.cpu for k, v in self.network(role).state_dict().items() if not _ADAPTER.fullmatch(k)}
        return base | trained
