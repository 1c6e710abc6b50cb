"""The sizes of the published 19B model. What is left out is the default of its class."""

from typing import Any

LTX2 = "Lightricks/LTX-2"
TRANSFORMER: dict[str, Any] = {"_class_name": "LTX2VideoTransformer3DModel", "rope_type": "split"}
_GEMMA_12B = {
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
PARTS: dict[str, dict[str, Any]] = {
    "vae": {
        "_class_name": "AutoencoderKLLTX2Video",
        "decoder_causal": False,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    },
    "text_encoder": {"model_type": "gemma3", "text_config": _GEMMA_12B, "vision_config": _SIGLIP},
    "connectors": {"_class_name": "LTX2TextConnectors", "rope_type": "split"},
}
