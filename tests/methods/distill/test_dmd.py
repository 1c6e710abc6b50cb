"""The DMD module with real networks: who gets gradient, who shares weights, and who sees which history."""

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

import lightning_video as lv
from lightning_video import options as o
from lightning_video.core.errors import UserError
from lightning_video.data import DemoWorld
from lightning_video.engine.strategy_hooks import hooks_of
from lightning_video.regimes import DMDRegime

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def make(lora=None, student="starter:history", teacher="starter:history", role=(), **settings):
    trained = {"lora": lora, "optim": o.Optim(lr=1e-3, eps=1e-3), **dict(role)}
    return DMDRegime(
        student=o.Role(weights=student, ema=o.Ema(decay=0.5, start=1), **trained),
        critic=o.Role(weights=teacher, **trained),
        teacher=o.Role(weights=teacher, frozen_dtype=trained.get("frozen_dtype", "float32")),
        codec=o.Codec(),
        text=o.TextEncoder(),
        window=o.HistoryWindow(chunk=3, long=4),
        **{"ratio": 2, "gan": o.Gan(blocks=(3, 1), width=64, r1=o.Penalty(), r2=o.Penalty()), **settings},
    )


def fit(regime, steps, *callbacks, **settings):
    trainer = Trainer(
        accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=list(callbacks), **QUIET, **settings
    )
    trainer.fit(regime, DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2))
    return regime


def snapshot(regime, role):
    return torch.cat([p.detach().flatten() for p in regime.networks.trainable(role)])


class Gradients(Callback):
    """Which roles hold a gradient at each optimizer step."""

    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        holders = [name for name, p in module.networks.named_parameters() if p.grad is not None]
        owners = {id(p): role for role in ("student", "critic") for p in module.networks.trainable(role)}
        self.seen.append({owners.get(id(module.networks.get_parameter(name)), "teacher") for name in holders})


@pytest.mark.parametrize("lora", [None, o.Lora(rank=2)])
def test_each_update_gives_gradient_to_its_own_role_alone(lora):
    dmd = fit(make(lora), 3, gradients := Gradients())
    assert gradients.seen == [{"student"}, {"critic"}, {"critic"}, {"student"}, {"critic"}]
    assert dmd.global_step == 3
    assert all(p.grad is None for p in dmd.parameters())


def test_a_shared_base_with_recomputation_equals_separate_copies(tmp_path):
    copy = lv.load("starter:history").export(tmp_path / "copy")
    shared = fit(make(o.Lora(rank=2), role={"recompute": True}), 5)
    separate = fit(make(o.Lora(rank=2), student=copy), 5)
    assert (len(shared.networks.bases), len(separate.networks.bases)) == (1, 2)
    for role in ("student", "critic"):
        torch.testing.assert_close(snapshot(shared, role), snapshot(separate, role), atol=1e-6, rtol=0)
        assert all(p.abs().sum() > 0 for p in shared.networks.trained_parameters(role).values())


def test_the_average_follows_the_student_and_is_swapped_in_exactly():
    class Trace(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            students.append(snapshot(module, "student"))

    students = []
    dmd = fit(make(o.Lora(rank=2), gan=None), 7, Trace())
    expected = torch.lerp(students[6], torch.lerp(students[4], students[2], 2 / 11), 3 / 12)
    with dmd.networks.averaged():
        torch.testing.assert_close(snapshot(dmd, "student"), expected)
    assert torch.equal(snapshot(dmd, "student"), students[6])


def histories_seen(dmd):
    seen, denoiser = [], dmd.denoiser

    def spy(role):
        own = denoiser(role)
        conditions = own._conditions
        own._conditions = lambda *given: seen.append((role, given[1])) or conditions(*given)
        return own

    dmd.denoiser = spy
    fit(dmd, 1)
    last = max(index for index, (role, _) in enumerate(seen) if role == "teacher")
    return dict(seen[: last + 2])  # of the student's update


def test_saturation_reaches_the_student_alone():
    seen = histories_seen(
        make(gan=None, corruption=o.Corruption(probability=1), saturation=o.Saturation(probability=1))
    )
    assert seen["teacher"] is seen["critic"]
    assert not torch.equal(seen["student"].frames, seen["teacher"].frames)
    assert torch.equal(seen["student"].frames[:, :, 0], seen["teacher"].frames[:, :, 0])


def test_a_self_rollout_gives_the_score_networks_no_history():
    seen = histories_seen(make(gan=None, self_rollout=o.SelfRollout(chunks=2)))
    assert seen["teacher"] is seen["critic"] is None
    assert seen["student"].present.sum(1).tolist() == [4, 4]


def test_the_discriminator_s_real_chunk_belongs_to_the_history_that_it_sees():
    dmd, pairs = make(), []
    losses, critic_losses = dmd.losses, dmd.critic_losses
    dmd.losses = lambda batch, *rest: pairs.append(batch.chunks) or losses(batch, *rest)
    dmd.critic_losses = lambda sample, real, *rest: (
        pairs.append((real, sample.history)) or critic_losses(sample, real, *rest)
    )
    fit(dmd, 1)
    (_, second), (real, history) = pairs[-2:]
    assert real is second.latents
    assert history is second.history


@pytest.mark.parametrize("heads_only", [False, True])
def test_only_graphs_that_a_gradient_passes_through_are_built(heads_only):
    dmd, graphs = make(gan=o.Gan(width=64, r1=o.Penalty(), heads_only=heads_only)), []

    def note(network, inputs, outputs):
        if outputs[0].requires_grad:
            graphs.append(used := [])
            outputs[0].register_hook(lambda gradient: used.append(True))

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            for network in module.networks.bases.values():
                network.register_forward_hook(note)

    fit(dmd, 1, Watch())
    assert len(graphs) >= 3
    assert all(graphs)


def test_a_bf16_base_trains_fp32_adapters():
    dmd = fit(make(o.Lora(rank=2), role={"frozen_dtype": "bfloat16"}), 1, precision="bf16-mixed")
    network = dmd.networks.network("teacher")
    assert network.proj_out.base_layer.weight.dtype == torch.bfloat16
    assert network.blocks[0].scale_shift_table.dtype == snapshot(dmd, "student").dtype == torch.float32
    assert all(p.abs().sum() > 0 for p in dmd.networks.trained_parameters("student").values())


def test_stock_strategies_are_refused_with_the_name_of_ours():
    with pytest.raises(UserError, match=r"engine\.DDP"):
        hooks_of(DDPStrategy())
