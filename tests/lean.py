"""A small Helios transformer, as the stock class runs it and as the engine does."""

import copy

import torch
from peft import LoraConfig

from lightning_video import options as o
from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.denoiser import Denoiser
from lightning_video.core.batches import History, Text
from lightning_video.engine.networks import Networks
from lightning_video.engine.strategy_hooks import StrategyHooks

SIZE = o.Helios(
    num_layers=3,
    num_attention_heads=2,
    attention_head_dim=12,
    ffn_dim=64,
    in_channels=4,
    text_dim=8,
    freq_dim=16,
    rope_dim=(4, 4, 4),
)
WINDOW = o.HistoryWindow(chunk=3, long=5, mid=3, short=1)  # neither tier fills its last patch


def backbone_for(network):
    return backbone_of({**network.config, "_class_name": type(network).__name__})


def make_lean(network):
    backbone_for(network).prepare(network, lean=True)


def denoiser_for(network, window=WINDOW, call=None):
    return Denoiser(backbone_for(network), call or network, network, window)


def assert_close(found, expected, tolerance=1e-5):
    """Relative to each tensor's largest value. Where terms cancel, that is a hundredth of the largest of all."""
    found, expected = (each if isinstance(each, dict) else {"": each} for each in (found, expected))
    assert found.keys() == expected.keys()
    floor = max(value.abs().max() for value in expected.values()) / 100
    for name, value in expected.items():
        error = (found[name] - value).abs().max() / max(value.abs().max(), floor)
        assert error <= tolerance, f"{name} differs by {error:.1e}"


def inputs(lengths=(5, 3)):
    """What a denoiser is called with. The text has 12 rows."""
    stream = torch.Generator().manual_seed(1)
    noisy, frames = (torch.randn(2, 4, count, 6, 8, generator=stream) for count in (3, 10))
    text = torch.randn(2, 12, 8, generator=stream) * (torch.arange(12) < torch.tensor(lengths)[:, None])[..., None]
    return noisy, torch.tensor([0.3, 0.9]), Text.padded(text, 12), History(frames, torch.ones(2, 10, dtype=torch.bool))


def stock_network(**flags):
    """No weight is left at 0 or 1."""
    torch.manual_seed(0)
    network = Stock(SIZE.config() | flags, "transformer").build()
    for name, parameter in network.named_parameters():
        # At the usual amplification of 7.6, one unit of rounding in an input moves stock's own gradient by 2e-5.
        parameter.data += 0.1 * torch.randn_like(parameter) - 3 * name.endswith("history_key_scale")
    return network


def pair(**flags):
    make_lean(lean := copy.deepcopy(stock := stock_network(**flags)))
    return stock, lean


def adapted(folder, roles=("net",), lora=o.Lora(rank=2, alpha=6), **settings):
    """peft's LoRA on the stock class, and the engine's networks, in which the first role has the same adapter."""
    (stock := stock_network()).save_pretrained(folder)
    role = o.Role(weights=folder, lora=lora, optim=o.Optim(), **settings)
    networks = Networks(dict.fromkeys(roles, role), "transformer", StrategyHooks(), 0, {})
    stock.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=lora.layers(stock)))
    stock.enable_gradient_checkpointing()
    for own in reversed(roles):
        for name, parameter in networks.trained_parameters(own).items():
            parameter.data = 0.2 * torch.randn_like(parameter)
            if ".lora_" in name:
                stock.get_parameter(name.replace(".weight", ".default.weight")).data.copy_(parameter)
    return stock, networks


def rows_seen(network, *layers):
    """For each layer, a list that gets the samples and rows of each of its inputs."""
    seen = {layer: [] for layer in layers}
    for layer, calls in seen.items():
        network.get_submodule(layer).register_forward_pre_hook(lambda _, x, calls=calls: calls.append(x[0].shape[:2]))
    return seen
