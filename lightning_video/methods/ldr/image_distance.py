"""Multi-scale image losses over a Gaussian pyramid, on pixels or on the features of a frozen ImageNet network."""

import functools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_video.backbones.stored import Stored, is_hub_id, root_of
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, option

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_VGG_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 1))  # (width, convolutions), up to relu5_1
_SAFETENSORS = "model.safetensors"


def _blur(size: int, step: int, like: Tensor) -> Tensor:
    """The matrix that blurs an axis, with zeros beyond its ends, and keeps every `step`-th pixel."""
    reach, spread = 2 * (step - 1), (step - 1) / 2
    axis, taps = (torch.arange(*ends, device=like.device, dtype=like.dtype) for ends in ((size,), (-reach, reach + 1)))
    offset = axis[::step, None] - axis
    return (-0.5 * (offset / spread) ** 2).exp() * (offset.abs() <= reach) / (-0.5 * (taps / spread) ** 2).exp().sum()


def pyramid(images: Tensor, levels: int) -> Iterator[Tensor]:
    """Yield `[..., H, W]` at full, half, quarter... size. Each level is a separable blur of the full-size image."""
    yield images
    for level in range(1, levels):
        rows, columns = (_blur(size, 2**level, images) for size in images.shape[-2:])
        with torch.autocast(images.device.type, enabled=False):
            blurred = rows @ (images @ columns.T)
        yield blurred


class VggFeatures(nn.Module):
    """The first ReLU of each of VGG-19's five stages. The tensors have the names that torchvision and timm use."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        self.taps, channels = [], 3
        for width, count in _VGG_STAGES:
            self.taps.append(len(layers) + 1)
            for _ in range(count):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
                channels = width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> list[Tensor]:
        found = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            found += [x] if index in self.taps else []
        return found


class ResNetFeatures(nn.Module):
    """The stem and the stages of a transformers `ResNetModel`."""

    def __init__(self, resnet: nn.Module) -> None:
        super().__init__()
        self.resnet = resnet

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return list(self.resnet(x, output_hidden_states=True).hidden_states)


@option
class _Pyramid:
    levels: Count = 4  # sizes at which pictures are compared, each half the last
    smallest: ClassVar[int] = 1  # the least size of the coarsest level, in pixels

    def check(self, size: int) -> None:
        most = sum(math.ceil(size / 2**level) >= self.smallest for level in range(size.bit_length()))
        if self.levels > most:
            fix = f"set levels={most}, or raise data.size" if most else "raise data.size"
            raise UserError(f"levels={self.levels} leaves under {self.smallest} px of data.size={size}; {fix}")


@option
class PixelPyramid(_Pyramid):
    """The mean absolute difference of the pixels, summed over the levels."""


@option
class _FeaturePyramid(_Pyramid):
    weights: Location

    def check(self, size: int) -> None:
        super().check(size)
        if not is_hub_id(self.weights):
            self.local_path()

    def local_path(self) -> Path:
        if is_hub_id(self.weights):
            try:
                return root_of(self.weights, ["config.json", _SAFETENSORS])
            except UserError as error:
                problem = f"is not here, and the Hub does not give it ({error})"
        elif (path := absolute(self.weights)).exists():
            return path
        else:
            problem = "does not exist"
        raise UserError(f"weights={self.weights} {problem}; give a local copy, or choose regime/distance=pixel")


def _tensors(path: Path, names: Sequence[str]) -> dict[str, Any]:
    """Read the tensors in `names` that the file has, without unpickling anything else."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in set(names) & set(file.keys())}
        stored = torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, OSError, RuntimeError, pickle.UnpicklingError, EOFError, LookupError) as error:
        raise UserError(f"{path} is missing, damaged or no file of tensors; copy or download it again") from error
    return {name: stored[name] for name in names if name in stored} if isinstance(stored, Mapping) else {}


@option
class VggPyramid(_FeaturePyramid):
    """The paper's distance: the mean absolute difference of five VGG-19 features, summed over them and the levels."""

    weights: Location = "timm/vgg19.tv_in1k"  # a Hub id, a .safetensors or .pth file, or a folder as on the Hub
    smallest: ClassVar[int] = 16

    def load(self) -> nn.Module:
        with torch.device("meta"):
            network = VggFeatures()
        needed = network.state_dict()
        path = self.local_path()
        tensors = _tensors(path / _SAFETENSORS if path.is_dir() else path, list(needed))
        for name, on_meta in needed.items():
            if getattr(tensors.get(name), "shape", None) != on_meta.shape:
                raise UserError(
                    f"weights={self.weights} has no {name} of shape {list(on_meta.shape)}; "
                    "give a VGG-19 without batch norm, as torchvision or timm saves it"
                )
        network.load_state_dict(tensors, assign=True)
        return network


@option
class ResNetPyramid(_FeaturePyramid):
    """The mean absolute difference of a ResNet's stem and four stages, summed over them and the levels."""

    weights: Location = "microsoft/resnet-50"  # a Hub id or a folder, in the layout of transformers

    def load(self) -> nn.Module:
        from transformers import ResNetModel, logging

        folder = self.local_path()
        fix = "give a ResNet as transformers saves it, with config.json and model.safetensors"
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # hides the warning about the unused classifier
        try:
            if ResNetModel.config_class.get_config_dict(folder)[0].get("model_type") != "resnet":
                raise ValueError("its config.json is of another model")
            network, report = ResNetModel.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(f"weights={self.weights} cannot be loaded ({error}); {fix}") from error
        finally:
            logging.set_verbosity(verbosity)
        if report["missing_keys"]:  # transformers would leave them random
            raise UserError(f"weights={self.weights} lacks {min(report['missing_keys'])}; {fix}")
        return ResNetFeatures(network)


class Distance:
    """Computes the distance that a pyramid option describes. Its network loads on first use and is never sharded."""

    def __init__(self, kind: PixelPyramid | VggPyramid | ResNetPyramid) -> None:
        self.kind = kind

    @functools.cached_property
    def network(self) -> nn.Module | None:
        return None if isinstance(self.kind, PixelPyramid) else self.kind.load().float().requires_grad_(False).eval()

    @functools.cached_property
    def fingerprint(self) -> str | None:
        if self.network is None:
            return None
        readers: dict[str, Callable[[], Tensor]] = {k: v.cpu for k, v in self.network.state_dict().items()}
        return Stored({}, readers).fingerprint()

    def __call__(self, truth: Tensor, *predictions: tuple[Tensor, slice]) -> list[Tensor]:
        """Return each prediction's distance from its slice of `truth`. All are `[B, 3, T, H, W]` in [-1, 1]."""
        target, *clips = ((x.clamp(-1, 1).transpose(1, 2) + 1) / 2 for x in (truth, *(x for x, _ in predictions)))
        pairs = [(clip, span) for clip, (_, span) in zip(clips, predictions, strict=True)]
        if self.network is None:  # a blur is linear, so the difference is blurred once
            parts = [list(pyramid((clip - target[:, span]).contiguous(), self.kind.levels)) for clip, span in pairs]
            return [torch.stack([level.abs().mean() for level in levels]).sum() for levels in parts]
        with torch.no_grad():
            wanted = list(self._features(target))
        distances = []
        for clip, span in pairs:
            differences = (ours - theirs[:, span] for ours, theirs in zip(self._features(clip), wanted, strict=True))
            distances.append(torch.stack([each.abs().mean(dtype=target.dtype) for each in differences]).sum())
        return distances

    def _features(self, clips: Tensor) -> Iterator[Tensor]:
        assert self.network is not None
        network, (mean, std) = self.network.to(clips.device), clips.new_tensor([_MEAN, _STD])[..., None, None]
        for level in pyramid(clips.flatten(0, 1), self.kind.levels):
            yield from (found.unflatten(0, clips.shape[:2]) for found in network((level - mean) / std))
