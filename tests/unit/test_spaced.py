import torch
from safetensors.torch import save_file

from lightning_video.backbones.stored import Stored, open_weights


def test_a_fingerprint_is_the_same_from_a_file_as_from_memory(tmp_path):
    tensors = {"a": torch.randn(37, 111), "b": torch.randn(1000).bfloat16(), "c": torch.arange(5), "d": torch.ones(())}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text("{}")
    in_memory = Stored({}, {name: tensor.clone for name, tensor in tensors.items()})
    assert open_weights(str(tmp_path), "vae").fingerprint() == in_memory.fingerprint()
