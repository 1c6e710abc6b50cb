"""Which files of a folder are fetched and read."""

import json

import pytest
import torch
from safetensors.torch import save_file

from lightning_video.weights import shards


@pytest.mark.parametrize(("part", "own"), [("text_encoder", "model"), ("transformer", "diffusion_pytorch_model")])
def test_of_two_sets_of_shards_it_takes_the_one_that_the_stock_loader_would(part, own, tmp_path):
    (folder := tmp_path / part).mkdir()
    for stem in ("model", "diffusion_pytorch_model"):
        save_file({stem: torch.ones(1)}, folder / f"{stem}-1.safetensors")
        index = {"weight_map": {stem: f"{stem}-1.safetensors"}}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    assert list(shards.read_folder(folder)) == [own]
    assert set(shards.wanted(folder)) == {f"{own}-1.safetensors", "model.safetensors"}
