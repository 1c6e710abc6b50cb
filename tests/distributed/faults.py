"""Things that go wrong, on one rank or on all. Each is a context around one run, and takes the rank."""

import errno
import os
import re
import signal
import threading
import time
import zipfile
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from lightning_video.backbones import recompute
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.backbones.lean import keeping
from lightning_video.backbones.recompute import Budget
from lightning_video.core.batches import History
from lightning_video.core.checkpoint_file import Sharded, shard_name
from lightning_video.engine import DDP, DeepSpeed, checkpoint_io, networks
from lightning_video.engine.callbacks import checkpoints
from lightning_video.engine.stepping import Stepper
from lightning_video.engine.strategies import shard_files
from lightning_video.engine.strategies.deepspeed import GatedAdamW
from lightning_video.regimes import HistoryRegime, Regime
from lightning_video.training import directory
from lightning_video.weights.lora import Adapters


def none(rank):
    return nullcontext()


def around(owner, name, wrapper):
    """Replace a function with `wrapper(original, ...)`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextmanager
def before_step(step, action):
    def iterate(original, self, regime, batch):
        if regime.global_step == step:
            action()
        original(self, regime, batch)

    with around(Stepper, "iterate", iterate):
        yield


def sigterm_on_rank_1(rank):
    return before_step(2, lambda: rank == 1 and os.kill(os.getpid(), signal.SIGTERM))


def exception_on_rank_1(rank):
    return before_step(1, lambda: 1 / (rank != 1))


@contextmanager
def bad_loss_on_rank_1(rank):
    """From step 2 on. The gradient itself stays finite."""

    def losses(original, self, *args):
        extra = torch.inf if rank == 1 and self.global_step >= 2 else 0
        return {name: loss + extra for name, loss in original(self, *args).items()}

    with around(HistoryRegime, "losses", losses):
        yield


@contextmanager
def _history_changed(change):
    def call(original, self, noisy, sigma, text, history):
        return original(self, noisy, sigma, text, change(history))

    with around(Denoiser, "__call__", call):
        yield


def empty_history_on_rank_1(rank):
    return _history_changed(lambda history: History(*(x * False for x in history)) if rank == 1 else history)


def no_history_tokens_on_rank_1(rank):
    return _history_changed(lambda history: None if rank == 1 else history)


@contextmanager
def long_caption_on_rank_1(rank):
    """No fault. That rank keeps every row of its text. Notes what each draw on the budget gets."""
    notes = {"kept": []}

    def take(original, *args):
        notes["kept"].append(original(*args))
        return notes["kept"][-1]

    def conditions(original, self, text, *rest):
        return original(self, text.rows if rank == 1 else text, *rest)

    with around(Denoiser, "_conditions", conditions), around(Budget, "take", take):
        yield notes


@contextmanager
def free_memory_on_rank_1(rank):
    """No fault. That rank keeps all that it can, and both run the feed-forward layers in slices."""
    with (
        mock.patch.object(recompute, "free_bytes", lambda _: 1e9 * rank),
        mock.patch.object(keeping, "SLICE_TOKENS", 2),
    ):
        yield


@contextmanager
def disk_full_on_the_last_writer(rank):
    """At the second save."""
    saves = []

    def write(original, value, path):
        saves.append(path)
        if len(saves) > 1 and (rank == 1 or path.suffix == ".ckpt"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(value, path)

    with around(checkpoint_io, "write_file", write):
        yield


@contextmanager
def slow_disk_on_rank_1(rank):
    """Its third save waits for the end of the fourth step. Notes what is published at that time."""
    notes, saves, trained = {}, [], threading.Event()

    def write(original, value, path):
        saves.append(path)
        if rank == 1 and len(saves) == 3:
            assert trained.wait(60), "training has waited for the save"
        original(value, path)

    def iterate(original, self, regime, batch):
        original(self, regime, batch)
        if regime.global_step == 4:
            notes["published"] = sorted(path.name for path in regime.run_dir.glob("checkpoints/step_*"))
            trained.set()

    with around(checkpoint_io, "write_file", write), around(Stepper, "iterate", iterate):
        yield notes


@contextmanager
def saves_outlast_validations(rank):
    """Notes, for each checkpoint that is named the best, whether it is on disk by then."""
    notes = {"on_disk": []}

    def write(original, value, path):
        time.sleep(0.5 * rank)
        original(value, path)

    def name(original, path, best):
        notes["on_disk"].append(path.with_name(best["checkpoint"]).exists())
        original(path, best)

    with around(checkpoint_io, "write_file", write), around(checkpoints, "write_json", name):
        yield notes


@contextmanager
def newest_shard_of_rank_1_rots(rank):
    """Notes the shards that this rank verifies, and the number of saved tensors that it joins."""
    notes = {"verified": [], "joined": 0}

    def find(original, start, launch):
        if rank == 1:
            file = start.run.checkpoints()[-1] / shard_name(1)
            largest = max(
                (each for each in zipfile.ZipFile(file).filelist if "/data/" in each.filename),
                key=lambda each: each.file_size,
            )
            (content := bytearray(file.read_bytes()))[largest.header_offset + 256] ^= 1
            file.write_bytes(content)
        return original(start, launch)

    def verify(original, archive):
        notes["verified"] += re.findall(r"shard_\d+", archive.filename)
        return original(archive)

    def join(original, saved):
        notes["joined"] += isinstance(saved, Sharded)
        return original(saved)

    with (
        around(directory, "find_checkpoint", find),
        around(zipfile.ZipFile, "testzip", verify),
        around(shard_files, "whole", join),
    ):
        yield notes


def _groups_of(strategy):
    if isinstance(strategy, DeepSpeed):
        return [strategy.model.seq_data_parallel_group]
    return strategy.mesh.get_all_groups() if hasattr(strategy, "mesh") else [torch.distributed.group.WORLD]


@contextmanager
def prefetches_watched(rank):
    """No fault. Counts ZeRO-3's gathers: those that a layer waits for, and those that begin ahead of it."""
    from deepspeed.runtime.zero.partitioned_param_profiler import PartitionedParameterProfiler

    notes = {"fetch": 0, "prefetch": 0}

    def stop(original, self, name, count):
        if name.endswith("fetch_submit"):
            notes[name.split("_")[1]] += 1

    with around(PartitionedParameterProfiler, "stop_event", stop):
        yield notes


@contextmanager
def watched(rank):
    """No fault. Notes this rank's weights at the end, its timeouts, and the most of a network that it has held."""
    notes = {"most_held": 0}

    def held(network):
        local = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in network.parameters()]
        full = sum(getattr(p, "ds_numel", p.numel()) for p in network.parameters())
        return sum(p.numel() for p in local if not p.is_meta) / full

    def build(original, self, base, *args):
        place = self.hooks.place

        def watching(network, read):
            def reading(*read_args):
                notes["most_held"] = max(notes["most_held"], held(network))
                return read(*read_args)

            place(network, reading)
            notes["most_held"] = max(notes["most_held"], held(network))

        with mock.patch.object(self.hooks, "place", watching):
            original(self, base, *args)

    def end(original, self):
        local = [self.networks.hooks.local(p) for t in self.networks.trainees() for p in t.parameters()]
        notes["sum"] = sum(p.double().sum().item() for p in local)
        backends = (group._get_backend(self.device) for group in _groups_of(self.trainer.strategy))
        notes["timeouts"] = [backend.options._timeout.total_seconds() for backend in backends]
        original(self)

    with around(networks.Networks, "_build", build), around(Regime, "on_train_end", end):
        yield notes


@contextmanager
def types_watched(rank):
    """No fault. Notes the types that the network computes in, and those of what must stay exact."""
    notes = {}

    def call(original, self, noisy, *args):
        block = self.network.blocks[0]
        hooks = [
            self.network.condition_embedder.register_forward_pre_hook(lambda _, x: notes.update(time=str(x[0].dtype))),
            block.register_forward_pre_hook(lambda _, x: notes.update(rotary=str(x[3].dtype))),
            block.ffn.register_forward_hook(lambda _, x, y: notes.update(compute=str(y.dtype))),
            block.ffn.net[2].register_forward_pre_hook(
                lambda layer, _: notes.update(matrix=str(layer.weight.dtype), table=str(block.scale_shift_table.dtype))
            ),
        ]
        notes["latents"], notes["frequencies"] = str(noisy.dtype), str(self.network.rope.freqs_base_t.dtype)
        result = original(self, noisy, *args)
        for hook in hooks:
            hook.remove()
        return result

    with around(Denoiser, "__call__", call):
        yield notes


# Mistakes that raise no error. The comparison with one process must show each of them.


def idle_role_is_stepped(rank):
    return mock.patch.object(GatedAdamW, "step", torch.optim.AdamW.step)


def idle_role_is_not_frozen(rank):
    return mock.patch.object(DeepSpeed, "phase", DDP.phase)


def plain_backward(rank):
    return mock.patch.object(Regime, "manual_backward", lambda self, loss: loss.backward())


def first_adapter_frozen_when_wrapped(rank):
    def wrap(original, self):
        student = self.lightning_module.networks.trainable("student")
        with networks.StrategyHooks().phase(student):
            original(self)

    return around(DDP, "configure_ddp", wrap)


def recomputed_with_the_wrong_adapter(rank):
    def checkpointed(self, block, *args):
        first = [self.active]

        def run(*inputs):
            with self.use(first.pop() if first else ["critic"]):
                return block(*inputs)

        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)

    return mock.patch.object(Adapters, "checkpointed", checkpointed)


@contextmanager
def root_stays_gathered_while_frozen(rank):
    from lightning_video.engine.strategies import fsdp

    def shard(original, unit, **settings):
        return original(unit, **settings | {"reshard_after_forward": not hasattr(unit, "blocks")})

    def saved(original, self):
        """Gathered weights cannot be saved, and the run must end for its weights to be compared."""
        for module in self.modules():
            if hasattr(module, "reshard"):
                module.reshard()
        return original(self)

    with (
        around(fsdp, "fully_shard", shard),
        around(networks.Networks, "saved", saved),
        mock.patch.object(fsdp.FSDP, "phase", networks.StrategyHooks.phase),
    ):
        yield
