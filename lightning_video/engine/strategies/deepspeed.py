"""DeepSpeed ZeRO. It has one engine and one optimizer, so the roles are groups of it that take turns."""

import importlib.util
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal, cast

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.core.checkpoint_file import Piece, Sharded, whole
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Positive, described
from lightning_video.engine.optim import fused, stepping_only
from lightning_video.engine.role import Role
from lightning_video.engine.strategies.sharded import ShardingHooks
from lightning_video.engine.strategy_hooks import Buffers, Read, Restored, Sizes, Trainee, blocks_of, fill

_AUTOCAST = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}


class GatedAdamW(torch.optim.AdamW):
    """AdamW that steps only `active` groups. ZeRO gives idle ones zero gradients, so momentum would move them."""

    def step(self, closure: Any = None) -> Any:
        with stepping_only(self, "active"):
            return super().step(closure)


class DeepSpeed(ShardingHooks, DeepSpeedStrategy):
    """DeepSpeed ZeRO. Mixed precision is autocast over fp32 weights, since DeepSpeed's own would cast every batch.

    Args:
        stage: 1 splits the optimizer states, 2 also the gradients, and 3 also the weights.
        offload: Keep the optimizer states, and step, on the CPU.
        sequence: Ranks that share each sample of a Wan or Helios model, and each hold a part of its tokens.
        timeout: Seconds that a rank waits for the others before the run fails.
    """

    model: Any
    config: Any

    @described
    def __init__(
        self, *, stage: Literal[1, 2, 3] = 2, offload: bool = False, sequence: Count = 1, timeout: Positive = 1800
    ) -> None:
        if importlib.util.find_spec("deepspeed") is None:
            raise UserError("DeepSpeed is not installed; install this package with its extra, as '.[deepspeed]'")
        if not torch.cuda.is_available():
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        zero: dict[str, Any] = {
            "stage": stage,
            "reduce_bucket_size": 50_000_000,
            # A weight is dropped once it is used, and gathered ahead while a step repeats the recorded calls.
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 50_000_000,
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # gradients add up until we step
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
        }
        super().__init__(config=config, timeout=timedelta(seconds=timeout), logging_level=logging.ERROR)
        self.stage, self.offload, self.sequence = stage, offload, sequence
        self.scale, self.good_steps = 2.0**16, 0  # the fp16 loss scale, and the steps since it changed

    def check(self, roles: Mapping[str, Role], part: str) -> None:
        for name, role in roles.items():
            if role.optim and role.optim.kind != "adamw":
                raise UserError(
                    f"ZeRO flattens the weights, and cannot step {role.optim.kind}; set regime.{name}.optim.kind=adamw"
                )
            if role.compile and self.stage == 3:
                raise UserError(
                    f"regime.{name}.compile would skip the hooks by which ZeRO-3 gathers weights; "
                    "remove it, or use strategy.stage=2 or strategy=fsdp"
                )
        super().check(roles, part)

    def layout(self, ranks: int) -> str:
        return f"deepspeed stage {self.stage} on {ranks} ranks"

    def shares(self, devices: int, nodes: int) -> dict[str, float]:
        split = ["optimizer", *["gradients"] * (self.stage > 1), *["frozen", "trained", "averages"] * (self.stage > 2)]
        moved = {"optimizer", "gradients"}.intersection(split) if self.offload else ()
        return dict.fromkeys(split, 1 / (devices * nodes)) | dict.fromkeys(moved, 0)

    def buffers(self, networks: Sequence[Sizes], devices: int, nodes: int) -> Buffers:
        """Count the optimizer's copy of this rank's weights, and in stage 2 of their gradient."""
        part = sum(network.whole.trained for network in networks) / (devices * nodes)
        bucket, ahead = (self.config["zero_optimization"][f"{n}_bucket_size"] for n in ("reduce", "stage3_prefetch"))
        gathered = max(2 * sum(network.layer) + min(4 * ahead, network.whole.all) for network in networks)
        passing = 4 * bucket + gathered * (self.stage == 3)
        if self.offload:  # the copy, its gradient and Adam's two moments
            return Buffers(passing=passing, host=4 * part)
        return Buffers(part * (2 if self.stage == 2 else 1), passing)

    @property
    def writers(self) -> int:
        return self.world_size

    def setup_environment(self) -> None:
        import deepspeed

        if self.root_device.type == "cpu":
            self._setup_cpu_ranks()
        else:
            super().setup_environment()
        self.setup_groups()
        # It would make this copy of the world's group itself, with torch's default timeout.
        deepspeed.utils.groups._WORLD_GROUP = self.own_group([range(self.world_size)])

    def _setup_cpu_ranks(self) -> None:
        import deepspeed

        if deepspeed.get_accelerator().device_name() != "cpu":
            raise UserError(
                "DeepSpeed has chosen the GPU; for CPU ranks set the environment variable DS_ACCELERATOR=cpu"
            )
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles an extension for minutes
        self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
        for name in ("reduce_bucket_size", "stage3_prefetch_bucket_size"):  # a bucket is allocated for every pass
            self.config["zero_optimization"][name] = 2_000_000
        DDPStrategy.setup_environment(self)

    def _format_config(self) -> None:
        plugin: Any = self.precision_plugin
        if plugin.precision in _AUTOCAST:
            autocast = {"dtype": _AUTOCAST[plugin.precision], "lower_precision_safe_modules": []}
            self.config["torch_autocast"] = {"enabled": True, **autocast}
        plugin._desired_dtype = torch.float32  # what it casts batches to

    def init_deepspeed(self) -> None:
        super().init_deepspeed()
        for module in self.lightning_module.modules():  # ZeRO-3's identity functions would refuse a dual tensor
            for name in vars(module).keys() & {"pre_bwd_fn", "post_bwd_fn"}:
                getattr(module, name).jvp = staticmethod(lambda _, tangent: tangent.detach())
        if self._scales and self.lightning_module.trainer.training:
            # With autocast, ZeRO would clip the gradient before its own scaler had undone the scale.
            self.model.optimizer.torch_autocast_gradscaler = None
            self.model.optimizer.override_loss_scale(self.scale)

    @property
    def _scales(self) -> bool:
        return bool(self.precision_plugin.precision == "16-mixed")

    def _rescale(self, overflow: bool) -> None:
        """Update the fp16 loss scale as torch's GradScaler does."""
        self.good_steps = 0 if overflow else (self.good_steps + 1) % 2000
        self.scale *= 0.5 if overflow else 2.0 if self.good_steps == 0 else 1.0
        self.model.optimizer.override_loss_scale(self.scale)

    def model_sharded_context(self) -> Any:
        """Skip `zero.Init`, inside which loading fails and peft leaves adapters random. `place` shards instead."""
        self._init_config_if_needed()
        return nullcontext()

    def place(self, network: nn.Module, read: Read) -> None:
        import deepspeed

        if not self.zero_stage_3:
            return fill(network, read)
        for name, unit in (*blocks_of(network).items(), *network.named_children(), ("", network)):
            fill(unit, read, f"{name}." if name else "")
            deepspeed.zero.Init(module=unit, config_dict_or_path=self.config, mem_efficient_linear=False)
        network.to(self.root_device)  # its buffers

    def local(self, parameter: Any) -> Tensor:
        return torch.as_tensor(parameter.ds_tensor if self.zero_stage_3 else parameter).detach()

    def stored(self, local: Tensor, like: Any) -> Tensor | Piece:
        return Piece(local, like.ds_shape) if self.zero_stage_3 else local

    def restore(self, entries: Iterable[Restored]) -> None:
        if not self.zero_stage_3:
            return super().restore(entries)
        for local, _, saved in entries:
            is_alike = isinstance(saved, Sharded) and saved.writers == self.world_size
            if not is_alike or (part := cast(Sharded, saved).piece(self.global_rank)).shape != local.shape:
                part = whole(saved).flatten()[self.global_rank * len(local) :][: len(local)]
            local.copy_(F.pad(part, (0, len(local) - len(part))))

    def release(self) -> None:
        if self.zero_stage_3 and hasattr(self.model, "optimizer"):
            self.model.optimizer.empty_partition_cache()

    @contextmanager
    def probing(self, network: nn.Module) -> Iterator[None]:
        """Restore ZeRO-3's call counts afterwards, as it gathers weights for only one backward pass per call."""
        names = ("applied_pre_backward_ref_cnt", "ds_grads_remaining")
        counts = [(vars(m), {name: vars(m)[name] for name in names if name in vars(m)}) for m in network.modules()]
        yield
        for attributes, before in counts:
            attributes.update(before)

    def make_optimizers(self, trainees: Sequence[Trainee]) -> list[torch.optim.Optimizer]:
        return [fused(GatedAdamW, [group | {"active": False} for trainee in trainees for group in trainee.groups()])]

    def update(self, module: LightningModule, trainee: Trainee, rate: float, counted: bool) -> float:
        zero = self.model.optimizer
        zero.clip_grad = trainee.optim.clip or 0.0
        for group in zero.optimizer.param_groups:
            group["lr"] = rate * group.get("lr_factor", 1)
            group["active"] = group["role"] == trainee.name and module.global_step >= group["start"]
        self._step(module, module.optimizers(), counted)
        if self._scales:
            self._rescale(zero.overflow)
        return float("inf") if zero.overflow else float(zero._global_grad_norm)

    def clip(self, module: LightningModule) -> None:
        """Do nothing: ZeRO clips the gradient itself, and skips one that is not finite."""

    def _partitions(self) -> list[Tensor]:
        """Return this rank's flat fp32 copies of the trained weights, which the optimizer steps."""
        zero = self.model.optimizer
        return list(zero.fp32_partitioned_groups_flat if self.zero_stage_3 else zero.single_partition_of_fp32_groups)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return the state as plain tensors. DeepSpeed's own checkpoints are pickles, and repeat the weights."""
        zero = self.model.optimizer
        states = [zero.optimizer.state.get(partition, {}) for partition in self._partitions()]
        return {
            "partitions": [
                {k: v if k == "step" else Piece(v, [self.world_size * len(v)]) for k, v in state.items()}
                for state in states
            ],
            "scale": [self.scale, self.good_steps],
        }

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        zero, (saved,) = self.model.optimizer, checkpoint["optimizer_states"]
        zero.refresh_fp32_params()
        for partition, state in zip(self._partitions(), saved["partitions"], strict=True):
            zero.optimizer.state[partition] = {
                k: (v if k == "step" else v.piece(self.global_rank)).to(partition.device, copy=True)
                for k, v in state.items()
            }
        self.scale, self.good_steps = saved["scale"]
        if self._scales:
            zero.override_loss_scale(self.scale)
