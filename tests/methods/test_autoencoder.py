import pytest
import torch

from lightning_video.methods.autoencoder import resized

WAN = {"_class_name": "AutoencoderKLWan", "z_dim": 12, "scale_factor_spatial": 8}
VQ = {"_class_name": "VQModel", "block_out_channels": [4] * 4}


@pytest.mark.parametrize(("config", "kept"), [(WAN, 2 * 4 * 6), (VQ, 5 * 2 * 3)])
def test_the_resized_baseline_keeps_as_many_values_as_the_codec(config, kept):
    """Twelve channels are four RGB pixels."""
    basis = torch.eye(5 * 16 * 24).view(-1, 1, 5, 16, 24)
    assert torch.linalg.matrix_rank(resized(basis, config).flatten(1)) == kept
    torch.testing.assert_close(resized(grey := torch.full((1, 3, 5, 16, 24), 0.3), config), grey)
