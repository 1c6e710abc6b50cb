"""Small analytic networks with the Helios call signature, to put in the real regimes."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from lightning_video.options import Role

CONFIG = {"_class_name": "HeliosTransformer3DModel"}


class Formula(nn.Module):
    def __init__(self, formula, values):
        super().__init__()
        self.formula, self.p, self.times = formula, nn.Parameter(torch.tensor(values, dtype=torch.float64)), []

    def forward(self, hidden_states, timestep, encoder_hidden_states, return_dict, **history):
        self.times.append(timestep)
        return (self.formula(self.p, hidden_states, timestep.view(-1, 1, 1, 1, 1), encoder_hidden_states, history),)


class FormulaArchitecture:
    def __init__(self, formula, values):
        self.formula, self.values = formula, values

    def config(self):
        return CONFIG

    def build(self):
        return Formula(self.formula, self.values)


def trained(formula, values, optim):
    return Role(model=FormulaArchitecture(formula, values), optim=optim, lean=False)


def frozen(formula, values, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({"p": torch.tensor(values, dtype=torch.float64)}, folder / "model.safetensors")
    return Role(model=FormulaArchitecture(formula, values), weights=folder, lean=False)


def mean(x):
    """Over all but the batch axis, shaped to broadcast over latents."""
    return x.flatten(1).mean(1).view(-1, 1, 1, 1, 1)
