"""A table of each role's parameters. Lightning's summary cannot tell apart roles that share a network."""

from collections.abc import Iterable

from torch import nn

from lightning_video.core.tables import aligned
from lightning_video.engine.networks import Networks
from lightning_video.weights.four_bits import weights_in


def _count(parameters: Iterable[nn.Parameter]) -> str:
    return (
        f"{sum(getattr(p, 'ds_numel', weights_in(p)) for p in parameters):,}"  # ZeRO-3 leaves an empty tensor in place
    )


def role_table(networks: Networks) -> str:
    rows = [["Role", "Trained", "Frozen", "Network"]]
    for role, base in networks.base_of.items():
        network = networks.network(role)
        kind = networks.configs[role]["_class_name"] if base == role else f"shared with {base}"
        frozen = (parameter for parameter in network.parameters() if not parameter.requires_grad)
        rows.append([role, _count(networks.trainable(role)), _count(frozen), kind])
    return aligned(rows)
