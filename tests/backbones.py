"""Small random models of the classes that `VideoFeatures` and `ClipJudge` load."""

import json

import torch
import transformers

_SIZE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURES = {"image_size": 32, "patch_size": 8, **_SIZE}
PREPROCESSING = {
    "size": {"shortest_edge": 36},
    "crop_size": {"height": 32, "width": 32},
    "do_center_crop": True,
    "resample": 3,
    "image_mean": [0.48, 0.46, 0.41],
    "image_std": [0.27, 0.26, 0.28],
}


def _saved(model, folder):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING))
    return folder


def tiny_dino(folder):
    torch.manual_seed(0)
    return _saved(transformers.Dinov2Model(transformers.Dinov2Config(**_PICTURES)), folder)


def tiny_clip(folder):
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    text = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "max_position_embeddings": 24, **_SIZE}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=_PICTURES, projection_dim=8)
    return _saved(transformers.CLIPModel(config), folder)
