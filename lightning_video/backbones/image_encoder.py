"""The frozen CLIP vision model that Wan 2.1's image-to-video models read a picture through."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from lightning_video.backbones.stored import MODEL_INDEX, open_weights, read_config, read_json
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import write_json
from lightning_video.core.option import Location, option

PART, PROCESSOR = "image_encoder", "image_processor"
_PROJECTION = "visual_projection.weight"


@option
class ImageEncoder:
    """A folder or Hub id with `image_encoder` and `image_processor` in it, as Wan 2.1's I2V and FLF2V models have."""

    weights: Location


class FrozenImageEncoder:
    """Runs an `ImageEncoder`, loaded on first use. It stays on the CPU, as a clip has at most two pictures."""

    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def config(self) -> Any:
        with about("regime.image_encoder.weights"):
            if (config := read_config(self.source, PART)).get("model_type") != "clip_vision_model":
                raise UserError(f"'{self.source}' holds no CLIP vision model; give Wan 2.1's I2V or FLF2V model")
        return transformers.CLIPVisionConfig.from_dict(config)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's config, which says how a picture is resized and normalised."""
        if not (settings := read_json(self.source, f"{PROCESSOR}/preprocessor_config.json")):
            raise UserError(f"'{self.source}' has no {PROCESSOR}/preprocessor_config.json; give a whole I2V pipeline")
        return settings

    @cached_property
    def fingerprint(self) -> str:
        weights = open_weights(self.source, PART).fingerprint()
        return hashlib.sha256(repr((weights, sorted(self.settings.items()))).encode()).hexdigest()[:16]

    def parameter_count(self) -> int:
        """Count from the config alone, so that no weights are fetched."""
        with torch.device("meta"):
            return int(transformers.CLIPVisionModel(self.config).num_parameters())

    @cached_property
    def model(self) -> Any:
        state = {name: read().float() for name, read in open_weights(self.source, PART).tensors.items()}
        has_projection = _PROJECTION in state
        kind = transformers.CLIPVisionModelWithProjection if has_projection else transformers.CLIPVisionModel
        with torch.device("cpu"):
            model, report = kind.from_pretrained(
                None, config=self.config, state_dict=state, dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"]:
            raise UserError(f"'{self.source}' lacks {sorted(report['missing_keys'])[0]}; give a complete image encoder")
        return model.eval()

    @torch.no_grad()
    def encode(self, pictures: Tensor) -> Tensor:
        """Return CLIP's penultimate hidden state for pictures `[N, 3, H, W]` in [-1, 1]."""
        pixels = ((pictures.cpu() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
        processor = transformers.CLIPImageProcessorPil.from_dict(dict(self.settings))
        inputs = processor(images=list(map(Image.fromarray, pixels)), return_tensors="pt")
        with torch.autocast("cpu", enabled=False):
            return torch.as_tensor(self.model(**inputs, output_hidden_states=True).hidden_states[-2])

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        """Write both components as they are stored, and return their entries in `model_index.json`."""
        config, tensors = open_weights(self.source, PART)[:2]
        write_json(pipeline / PART / "config.json", config)
        write_json(pipeline / PROCESSOR / "preprocessor_config.json", self.settings)
        state = {name: read().contiguous() for name, read in tensors.items()}
        save_file(state, pipeline / PART / "model.safetensors", {"format": "pt"})
        kind = "CLIPVisionModelWithProjection" if _PROJECTION in tensors else "CLIPVisionModel"
        own = {PART: ["transformers", kind], PROCESSOR: ["transformers", "CLIPImageProcessor"]}
        return {name: read_json(self.source, MODEL_INDEX).get(name) or entry for name, entry in own.items()}

    def unload(self) -> None:
        vars(self).pop("model", None)
