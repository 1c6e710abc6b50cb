import pytest

from tests.tiny import train


@pytest.fixture(scope="session")
def micro(tmp_path_factory):
    """A run with random weights, small enough for many ranks. Its odd sizes do not split evenly."""
    size = ["num_layers=2", "num_attention_heads=3", "attention_head_dim=6", "ffn_dim=17", "rope_dim=[2,2,2]"]
    return train("history", tmp_path_factory.mktemp("micro"), "weights=null", "steps=1", *(f"model.{s}" for s in size))
