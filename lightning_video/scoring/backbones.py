"""Pretrained image models from transformers, as the networks behind `FrechetDistance` and `TextSimilarity`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.scoring.base import check_video, midpoints

PAIRS = 4  # pairs of neighbouring frames that are embedded from each clip
JUDGED_FRAMES = 8  # as in HeliosBench
_BICUBIC = 3  # PIL.Image.BICUBIC


@contextmanager
def _reading(source: str, example: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the errors of transformers and of the Hub client have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"'{source}' cannot be loaded ({type(error).__name__}: {cause}); give a folder or Hub id such as {example}"
        ) from error


def _preprocessing(source: str) -> dict[str, Any]:
    """Read the image processor's settings without building it, since that may need torchvision."""
    from transformers import ImageProcessingMixin

    settings = dict(ImageProcessingMixin.get_image_processor_dict(source)[0])
    if not (isinstance(size := settings.get("size"), int) or {"shortest_edge", "height"} & set(size or ())):
        raise UserError(f"'{source}' has the picture size {json.dumps(size)}; give a model with one fixed size")
    return settings


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2


class _Backbone:
    """A frozen image model with its preprocessing. It moves to the device of each input."""

    example: str

    def __init__(self, source: str | Path) -> None:
        from transformers import AutoConfig, AutoModel

        self.source = source = str(Path(source).expanduser() if str(source).startswith("~") else source)
        with _reading(source, self.example):
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            self.check(config)
            self.settings = _preprocessing(source)
            self.model, found = AutoModel.from_pretrained(
                source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        missing = sorted(name for name in found["missing_keys"] if not name.startswith("pooler."))
        if missing:
            raise UserError(f"'{source}' lacks the weight {missing[0]}, which would stay random; give a whole model")
        self.has_pooler = not found["missing_keys"]
        self.model.eval().requires_grad_(False)

    def check(self, config: Any) -> None:
        if hasattr(getattr(config, "vision_config", config), "num_frames"):
            raise UserError(f"'{self.source}' takes whole videos; give a model of pictures, such as {self.example}")

    def pixels(self, clip: Tensor, frames: Sequence[int], whole: bool = False) -> Tensor:
        """Some frames of `[3, T, H, W]`, prepared as the model was trained. If `whole`, they are squeezed, not cut."""
        settings, x = self.settings, (clip[:, frames].transpose(0, 1).float().clamp(-1, 1) + 1) / 2
        self.model.to(x.device)
        kept = size = _sides(settings["size"])
        cropped = settings.get("do_center_crop") and settings.get("crop_size")
        if "shortest_edge" in str(settings["size"]) or (cropped and isinstance(settings["size"], int)):
            short = int(size[0] / (settings.get("crop_pct") or 1))
            size = short * x.shape[2] // min(x.shape[2:]), short * x.shape[3] // min(x.shape[2:])
        rows, columns = _sides(cropped) if cropped else kept
        size = (rows, columns) if whole else size
        x = F.interpolate(
            x, size, mode="bicubic" if settings.get("resample") == _BICUBIC else "bilinear", antialias=True
        )
        top, left = (size[0] - rows) // 2, (size[1] - columns) // 2
        x = x[:, :, top : top + rows, left : left + columns].clamp(0, 1)
        if not settings.get("do_normalize", True):
            return x
        mean, std = (x.new_tensor(settings.get(f"image_{name}", 0.5)).view(-1, 1, 1) for name in ("mean", "std"))
        return (x - mean) / std


class VideoFeatures(_Backbone):
    """A clip's features from an image model: its frames' mean embedding, then their mean absolute change.

    It sees four pairs of neighbouring frames, spread over the clip, so the second half tells frozen clips from others.

    Args:
        source: A folder or Hub id that transformers' `AutoModel` loads. A CLIP-class model gives its vision tower.
    """

    example = "facebook/dinov2-small"

    @property
    def _vision(self) -> Any:
        return getattr(self.model, "vision_model", self.model)

    def _embedded(self, pixels: Tensor) -> Tensor:
        output = self._vision(pixel_values=pixels)
        pooled = getattr(output, "pooler_output", None) if self.has_pooler else None
        return torch.as_tensor(output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1)

    @torch.no_grad()
    def __call__(self, video: Tensor) -> Tensor:
        check_video(video)
        last = video.shape[2] - 1
        wanted = [[min(first + step, last) for step in (0, 1)] for first in midpoints(last, PAIRS)]
        frames, places = torch.tensor(wanted).unique(return_inverse=True)
        pairs = torch.stack([self._embedded(self.pixels(clip, frames.tolist())) for clip in video])[:, places]
        return torch.cat([pairs.mean((1, 2)), pairs.diff(dim=2).abs().mean((1, 2))], 1)

    @torch.no_grad()
    def layers(self, clip: Tensor) -> list[Tensor]:
        """Each layer's output `[frames, places, channels]` for up to four frames of `[3, T, H, W]`, without a crop."""
        pixels = self.pixels(clip, sorted(set(midpoints(clip.shape[1], PAIRS))), whole=True)
        states = self._vision(pixel_values=pixels, output_hidden_states=True).hidden_states
        return [state.flatten(2).mT if state.ndim == 4 else state for state in states]


class ClipJudge(_Backbone):
    """The cosine between a caption and the mean embedding of eight frames. It sees what is shown, not how it moves.

    Args:
        source: A folder or Hub id of a CLIP-class model, with its tokenizer. Captions that are too long are cut.
    """

    example = "openai/clip-vit-base-patch32"

    def check(self, config: Any) -> None:
        from transformers import AutoTokenizer

        if not (hasattr(config, "text_config") and hasattr(config, "vision_config")):
            raise UserError(f"'{self.source}' does not embed both text and pictures; give one like {self.example}")
        super().check(config)
        self.tokenizer = AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):  # missing files load as an empty one
            raise UserError(f"'{self.source}' has no tokenizer; save it there with save_pretrained")
        self.length = min(config.text_config.max_position_embeddings, self.tokenizer.model_max_length)

    def _cosine(self, clip: Tensor, caption: str) -> Tensor:
        text = self.tokenizer(
            caption, padding="max_length", truncation=True, max_length=self.length, return_tensors="pt"
        )
        given = {name: text[name].to(clip.device) for name in ("input_ids", "attention_mask") if name in text}
        pixels = self.pixels(clip, midpoints(clip.shape[1], JUDGED_FRAMES))
        output = self.model(**given, pixel_values=pixels)
        return F.cosine_similarity(F.normalize(output.image_embeds, dim=1).mean(0), output.text_embeds[0], dim=0)

    @torch.no_grad()
    def __call__(self, video: Tensor, captions: Sequence[str]) -> Tensor:
        check_video(video)
        return torch.stack([self._cosine(clip, caption) for clip, caption in zip(video, captions, strict=True)])
