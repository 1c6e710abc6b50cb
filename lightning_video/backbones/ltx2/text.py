"""LTX-2's text: every hidden state of Gemma, which its connectors turn into the rows that the video attends to."""

import math
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.architecture import Stock, build_on_meta
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.backbones.text_kinds import TextKind

CONNECTORS = "connectors"


class Gemma(TextKind):
    """Gemma with LTX-2's video connector. It always gives `length` rows, since learnt rows replace the padding."""

    parts = ("text_encoder", CONNECTORS)

    @cached_property
    def _settings(self) -> Any:
        return transformers.AutoConfig.for_model(**self.config)

    @cached_property
    def _connectors(self) -> Stock:
        return Stock(read_config(self.source, CONNECTORS), CONNECTORS)

    @property
    def network_class(self) -> Any:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._settings)]

    @property
    def width(self) -> int:
        config = self._connectors.config()
        return int(config["video_connector_num_attention_heads"] * config["video_connector_attention_head_dim"])

    @property
    def length_unit(self) -> int:
        config = self._connectors.config()
        return math.lcm(*(config[f"{name}_connector_num_learnable_registers"] or 1 for name in ("video", "audio")))

    def on_meta(self) -> Any:
        with init_empty_weights(include_buffers=False):
            model = transformers.AutoModel.from_config(self._settings)
        model.add_module(CONNECTORS, build_on_meta(self._connectors))
        return model.eval()

    def completed(self, network: Any) -> Any:
        """Attach the connectors in place of the language model's head."""
        connectors = self._connectors.filled(open_weights(self.source, CONNECTORS).tensors)
        network.model.add_module(CONNECTORS, connectors.to(network.dtype))
        return network.model

    def rows(self, model: Any, tokens: Tensor, length: int) -> Tensor:
        """Embed the tokens. Stock also runs Gemma on the padding, which is masked and so changes no row."""
        count = tokens.shape[1]
        tokens = tokens if count else tokens.new_zeros(1, 1, dtype=torch.long)  # an empty text may have no token
        states = torch.stack(model(input_ids=tokens, output_hidden_states=True, use_cache=False).hidden_states, -1)
        padded = F.pad(states.flatten(2), (0, 0, length - tokens.shape[1], 0))
        is_word = torch.arange(length, device=tokens.device)[None] >= length - count
        return torch.as_tensor(model.connectors(padded, is_word.long())[0][0])
