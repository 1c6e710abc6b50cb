"""The base data module of image removal, and its synthetic scenes."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import about
from lightning_video.core.option import Count, Probability, Whole, described
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.learner import Learner
from lightning_video.media.video_in import DEFAULT_FPS
from lightning_video.media.video_out import to_frames
from lightning_video.methods.removal.paste import dilate
from lightning_video.methods.removal.random_masks import RandomMasks
from lightning_video.methods.removal.video.scenes import SIZE, World, scene


class Still(NamedTuple):
    source: Tensor  # uint8 [H, W, 3]: the input picture
    target: Tensor  # the wanted output
    mask: Tensor  # bool [H, W], true in the hole
    foreground: bool = False  # the target has an object in the hole


class StillBatch(NamedTuple):
    source: Tensor
    target: Tensor
    mask: Tensor
    foreground: Tensor
    sample_index: Tensor
    valid: Tensor


class _TrainingSet(Dataset[Any]):
    def __init__(self, data: "StillData", seed: int) -> None:
        self.sample, self.seed = data.training_sample, seed

    def __getitem__(self, index: int) -> Any:
        still: Any = self.sample(index, self.seed, random.Random(seed_of(self.seed, "still", index)))
        return StillBatch._make((*still, index, True))


class _ValidationSet(Dataset[Any]):
    def __init__(self, sample: Callable[[int], Still], count: int) -> None:
        self.sample, self.count = sample, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return StillBatch._make((*self.sample(index % self.count), index, index < self.count))


class StillData(RegimeData):
    """Square pictures of one size, each with a hole."""

    @property
    def has_foreground(self) -> bool:
        """Whether any training sample teaches the foreground tokens."""
        raise NotImplementedError

    @property
    def held_out(self) -> int:
        raise NotImplementedError

    def training_sample(self, index: int, seed: int, rng: random.Random) -> Still:
        raise NotImplementedError

    def validation_sample(self, index: int) -> Still:
        raise NotImplementedError

    def datasets(self, regime: Learner) -> tuple[Dataset[Any], Dataset[Any]]:
        return _TrainingSet(self, regime.seed), _ValidationSet(self.validation_sample, self.held_out)


def _still(split: str, number: int, world: World) -> Still:
    source, target, mask = scene(split, number, world=world)
    return Still(to_frames(source)[0], to_frames(target)[0], mask[0])


class ImageScenes(StillData):
    """Endless 64x64 scenes of an object on a textured background, whose pixels behind it are known exactly.

    Args:
        world: In `waves` the object lies on the background. In `discs` it hides the core of a disc, so that the fill
            can be inferred, but not interpolated.
        foreground: The share of samples that teach the model to draw the object, which guidance steers away from.
        masks: The holes of a tenth of the other samples. The rest have the object's shape, 1 or 2 pixels wider.
        validation_scenes: Held-out scenes.
    """

    @described
    def __init__(
        self,
        *,
        world: World = "waves",
        foreground: Probability = 0.0625,
        masks: RandomMasks = RandomMasks(area=(0.0, 0.2)),
        validation_scenes: Count = 192,
        batch_size: Count = 16,
        validation_batch_size: Count = 48,
        workers: Whole = 0,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.world, self.foreground, self.masks, self.validation_scenes = world, foreground, masks, validation_scenes

    @property
    def has_foreground(self) -> bool:
        return self.foreground > 0

    @property
    def held_out(self) -> int:
        return self.validation_scenes

    def check(self) -> ClipFormat:
        with about("data.masks"):
            self.masks.check(SIZE, SIZE)
        return ClipFormat(SIZE, SIZE, DEFAULT_FPS)

    def training_sample(self, index: int, seed: int, rng: random.Random) -> Still:
        source, target, mask, _ = _still(f"training {seed}", index, self.world)
        mask = dilate(mask, 1 + 2 * rng.randint(1, 2))
        # Spaced evenly, since BatchNorm pools a batch's tokens and a varying share would make its statistics noisy.
        if int((index + 1) * self.foreground) > int(index * self.foreground):
            return Still(source, source, mask, foreground=True)
        return Still(target, target, self.masks.draw(SIZE, SIZE, rng) if rng.random() < 0.1 else mask)

    def validation_sample(self, index: int) -> Still:
        return _still("validation", index, self.world)
