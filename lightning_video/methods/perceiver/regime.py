"""Multi-task understanding (Uni-Perceiver, arXiv 2112.01522): every task picks the target closest to its input."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, NonNegative, described
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.listing import Sample
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.media.video_in import fitted, frames_at
from lightning_video.media.video_out import comparison, to_frames
from lightning_video.methods.base import Losses, Regime
from lightning_video.methods.perceiver.batches import TEMPERATURES, Examples, TaskBatch
from lightning_video.methods.perceiver.beam import BeamSearch
from lightning_video.methods.perceiver.data.mix import TaskData
from lightning_video.methods.perceiver.data.order import SHARED_MIXES
from lightning_video.methods.perceiver.data.plain import PlainTasks
from lightning_video.methods.perceiver.data.visuals import windows_of
from lightning_video.methods.perceiver.encoder import Encoded
from lightning_video.methods.perceiver.joint import contrastive, cross_entropy, drawn_labels, mixed_targets
from lightning_video.methods.perceiver.options import PART, Rate
from lightning_video.methods.perceiver.packing import Tokens
from lightning_video.methods.perceiver.reader import MAX_VIEWS, QUESTION, Reader
from lightning_video.methods.perceiver.role import PerceiverRole
from lightning_video.methods.perceiver.scores import TaskScores
from lightning_video.methods.perceiver.tokens import TaskTokens
from lightning_video.methods.perceiver.vocabulary import TOKENIZER

OUTPUT_SIZE = 256  # the height and width of the video that `generate` writes


class PerceiverRegime(Regime):
    """One encoder that classifies, retrieves, captions and answers, trained on a mix of tasks.

    Args:
        encoder: The network.
        drop_path: The chance that a sample skips a branch of a block.
        drop_path_rises: Raise that chance linearly from 0 in the first block to `drop_path` in the last.
        dropout: The dropout rate on the output of each branch.
        random_first_frame: Start a batch's frames at a random row of the temporal table.
        gather: Gather retrieval's negatives from all ranks, which must then be on the same task.
        balance_weight: The weight of the loss that spreads tokens evenly over the experts.
        importance_weight: The weight of the loss that evens out the experts' summed probabilities.
        search: How captions are decoded.
    """

    part = PART
    data_kind = TaskData
    plain_kind = PlainTasks
    baselines = ("ema",)

    @described
    def __init__(
        self,
        *,
        encoder: PerceiverRole | Role,
        drop_path: Rate = 0.1,
        drop_path_rises: bool = False,
        dropout: Rate = 0.0,
        random_first_frame: bool = True,
        gather: bool = False,
        balance_weight: NonNegative = 0.0,
        importance_weight: NonNegative = 0.0,
        search: BeamSearch = BeamSearch(),
        accumulate: Count = 1,
    ) -> None:
        super().__init__({"encoder": PerceiverRole.of(encoder)}, accumulate)
        self.drop_path, self.drop_path_rises, self.dropout = drop_path, drop_path_rises, dropout
        self.random_first_frame, self.gather, self.search = random_first_frame, gather, search
        self.load_weights = {"balance": balance_weight, "importance": importance_weight}

    @cached_property
    def reader(self) -> Reader:
        config = self.networks.configs["encoder"] if hasattr(self, "networks") else self.config_of("encoder")
        return Reader(self._encode, config, lambda: self.device)

    def _encode(self, **inputs: Any) -> Encoded:
        encoded: Encoded = self.networks.call("encoder", **inputs)
        return encoded

    def check(self, data: TaskData) -> None:
        config = self.reader.config
        data.fit(config["size"], config["frames"])
        super().check(data)
        self.tasks = TaskTokens(self.reader, data)
        if self.gather and len(data.trained) > 1 and data.mix not in SHARED_MIXES:
            raise UserError(f"regime.gather needs all ranks on one task, unlike data.mix={data.mix}; set data.mix=sync")
        if self.gather and not any(task.kind == "retrieval" for task in data.trained.values()):
            raise UserError("regime.gather is for retrieval, and no such task trains; set it to false")
        for name, weight in self.load_weights.items():
            if weight and (config["experts"] or {}).get("routing") not in ("token", "context"):
                raise UserError(f"regime.{name}_weight is for experts with token or context routing; set it to 0")
        if self.search.steps > config["text_positions"]:
            raise UserError(f"regime.search.steps must be at most the encoder's {config['text_positions']} positions")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        _ = self.reader.vocabulary.eot  # refuses an unusable tokenizer before the weights are built

    def restore(self, run: RunDir) -> Self:
        super().restore(run)
        network: Any = self.networks.network("encoder")
        network.keep_merged_experts()
        return self

    # Training.

    def on_fit_start(self) -> None:
        """Record in the encoder's config what inference needs to know about the training data."""
        super().on_fit_start()
        data, role, config = self.tasks.data, self.roles["encoder"], self.networks.configs["encoder"]
        on_video = {task.kind for task in self.tasks.trained if task.video}
        on_pictures = {task.kind for task in self.tasks.trained if task.route.startswith("image")}
        known: dict[str, Any] = {"picture_kinds": sorted(set(config["picture_kinds"]) - on_video | on_pictures)}
        if (config["prompts"] or {}).get("classes") is not None:
            known["class_names"] = [list(synonyms) for synonyms in next(iter(self.tasks.sets.values()))]
        if PerceiverRole.of(role).window is None and (gap := data.gap()) is not None:
            known["window"] = max(round(config["frames"] * gap), config["frames"], 2)
        self.reader.config = self.networks.configs["encoder"] = config | known

    def _gathered(self, features: Tensor) -> Tensor:
        """All-gather with gradients, to `[ranks, rows, width]`."""
        gathered: Any = self.all_gather(features.float(), sync_grads=True)
        return torch.as_tensor(gathered).reshape(-1, *features.shape)

    def _drop_path_rates(self) -> list[float]:
        layers = self.reader.config["layers"]
        return [self.drop_path * (n / max(layers - 1, 1) if self.drop_path_rises else 1) for n in range(layers)]

    def _draws(self, name: str, indices: Sequence[int] = ()) -> Draws:
        return Draws((self.seed, self.global_step, name), indices, self.device)

    def _inputs(self, examples: Examples, draws: Draws) -> tuple[Tokens, Tensor | None]:
        """Return the augmented training inputs and their labels."""
        task = self.tasks[examples.task]
        tokens, labels = self.tasks.inputs(examples, draws)
        if tokens.pixels is not None and self.random_first_frame:
            spare = self.reader.config["frames"] - tokens.pixels.shape[2]
            tokens = tokens._replace(first_frame=draws.shared.randint(0, spare))
        if (scores := examples.scores) is not None and task.mixup is not None:
            assert tokens.pixels is not None
            pixels, share = task.mixup(tokens.pixels, draws.shared)
            tokens, labels = tokens._replace(pixels=pixels), mixed_targets(scores, share, task.label_smoothing)
        elif scores is not None:
            labels = scores if task.binary else drawn_labels(scores, draws.uniform())
        return tokens._replace(draws=draws), labels

    def _task_loss(self, examples: Examples) -> tuple[Tensor, Encoded]:
        """Compute the task's loss with one call of the encoder. Each rank encodes its slice of every sharded set."""
        name, ranks, rank = examples.task, self.trainer.world_size, self.global_rank
        task, draws = self.tasks[name], self._draws(name, examples.sample_index.tolist())
        tokens, labels = self._inputs(examples, draws)
        target_set, batches = self.tasks.set_of(name), [tokens]
        sharded = sorted({self.tasks.set_of(n) or "" for n in examples.running if self.tasks[n].shard_targets})
        if target_set is None:
            captions = self.tasks.captions(name, [texts[0] for texts in examples.texts])
            batches.append(captions._replace(draws=draws.branch("captions")))
        elif target_set not in sharded:
            span = range(self.tasks.count(target_set))
            batches.append(self.tasks.members(target_set, span, self._draws(f"{target_set} set")))
        for key in sharded:
            per_rank = math.ceil(self.tasks.count(key) / ranks)
            span = range(rank * per_rank, (rank + 1) * per_rank)
            batches.append(self.tasks.members(key, span, self._draws(f"{key} set")))
        encoded = self._encode(batches=batches, dropout=self.dropout, drop_path=self._drop_path_rates())
        inputs, targets, zero = encoded.features[0], encoded.features[1], torch.zeros((), device=self.device)
        if sharded:
            parts = encoded.features[-len(sharded) :]
            whole = self._gathered(torch.cat(parts))
            zero = 0 * whole.sum()  # so that a rank that uses none of it still joins the backward pass
            if target_set in sharded:
                part = whole.split(list(map(len, parts)), 1)[sharded.index(target_set)]
                targets = part.flatten(0, 1)[: self.tasks.count(target_set)]
        if target_set is None and self.gather:
            inputs, targets = self._gathered(torch.cat([inputs, targets], 1)).flatten(0, 1).chunk(2, 1)
        logits = encoded.logits(inputs, targets, task.scale_name)
        if labels is None:
            loss = contrastive(logits, task.label_smoothing)
        elif task.binary:
            loss = F.binary_cross_entropy_with_logits(logits, labels)
        else:
            loss = cross_entropy(logits, labels, 0.0 if task.mixup else task.label_smoothing)
        return task.loss_weight * loss + zero, encoded

    def losses(self, batch: TaskBatch, role: str, draws: Draws) -> Losses:
        """Every rank returns a value for the tasks of all ranks, so that the logged values can be averaged."""
        (examples,) = batch.parts
        loss, encoded = self._task_loss(examples)
        losses: dict[str, Tensor | Figure] = {"tasks": loss}
        for name in dict.fromkeys(examples.running):
            losses[f"{name}_loss"] = Figure(loss * (name == examples.task) / examples.share)
        for name in sorted({task.scale_name for task in self.tasks.trained}):
            losses[f"temperature_{name}"] = Figure(1 / encoded.scales[TEMPERATURES.index(name)])
        if encoded.load is not None:
            losses |= {name: w * encoded.load[n] for n, (name, w) in enumerate(self.load_weights.items()) if w}
            losses |= {f"expert{n}_usage": Figure(share) for n, share in enumerate(encoded.load[2:])}
        return losses

    # Validation. The trained weights give the plain names, and their moving average those that end in `_ema`.

    def on_validation_epoch_start(self) -> None:
        self.scores.begin(at_start=self.global_step == 0 and self.trainer.sanity_checking)
        subjects = ["", "ema"] if "encoder" in self.networks.averages else [""]
        keep_going = partial(_on_any_rank, self)
        self._scorers = {each: TaskScores(self.tasks, self.scores, each, self.search, keep_going) for each in subjects}

    def validate(self, batch: TaskBatch, draws: Draws) -> None:
        for examples in batch.parts:
            self._scorers[""].add(examples, draws)
            if "ema" in self._scorers:
                with self.networks.averaged():
                    self._scorers["ema"].add(examples, draws)

    def on_validation_epoch_end(self) -> None:
        while self._scorers and not self.scores.interrupted:
            self._scorers.popitem()[1].finish()
        super().on_validation_epoch_end()

    # Using the result.

    def similarity(self, videos: Tensor, captions: Sequence[str]) -> Tensor:
        """The cosine `[B]` of each clip with its caption. Clips are `[B, 3, T, H, W]` in [-1, 1], of any size."""
        self.result.check_built()
        with self.networks.averaged():
            return self.reader.similarity(videos, captions)

    def caption(self, videos: Tensor) -> list[str]:
        """A caption for each clip."""
        self.result.check_built()
        return list(self._captions(self.reader.views(videos)))

    def caption_files(self, samples: Iterable[Sample]) -> Iterator[str]:
        """Caption clips on disk, keeping only the frames that are needed in memory."""
        self.result.check_built()
        size, frames, window = (self.reader.config[key] for key in ("size", "frames", "window"))
        return self._captions(windows_of(sample, size, frames, window) for sample in samples)

    @torch.no_grad()
    def _captions(self, clips: Iterable[Tensor]) -> Iterator[str]:
        """Caption each clip's windows `[N, C, T, size, size]`, and yield its most frequent caption."""
        reader = self.reader
        with self.networks.averaged():
            words = reader.encoded_set(reader.words, reader.vocabulary.size)
            for windows in clips:
                found = list[str]()
                route, windows = reader.routed("caption", windows.to(self.device))
                for part in windows.split(MAX_VIEWS):
                    ids, _ = reader.decoded(Tokens(route, part), words, "caption", self.search)
                    found += map(reader.vocabulary.decode, ids.tolist())
                yield max(found, key=found.count)

    @torch.no_grad()
    def classify(self, videos: Tensor, names: Sequence[str], question: str | None = None) -> Tensor:
        """The probability `[B, names]` of each class name, or with a `question` of each answer."""
        self.result.check_built()
        reader, indices = self.reader, self.reader.class_indices(names)
        route, views = reader.routed("classification" if question is None else "vqa", reader.views(videos))
        scale = {"video_classification": "video_cls", "image_classification": "img_cls"}.get(route, "downstream")
        names, found = [name for _, name in sorted(zip(indices, names, strict=True))], []
        with self.networks.averaged():
            targets = reader.features(reader.targets(route, names, classes=True, first=0))
            for part in views.flatten(0, 1).split(MAX_VIEWS):
                tokens = Tokens(route, part, classes=True)
                if question is not None:
                    tokens = reader.templates(
                        route, [reader.vocabulary.filled(QUESTION, [question])] * len(part), pixels=part, classes=True
                    )
                encoded = self._encode(batches=[tokens])
                found.append(encoded.logits(encoded.features[0], targets, scale).softmax(-1))
        return torch.cat(found).unflatten(0, views.shape[:2]).mean(1)[:, indices].to(videos.device)

    def check_request(self, request: Request) -> None:
        if request.source is None:
            raise UserError("this encoder describes a clip; give input=<clip>")
        super().check_request(request)

    def stream(self, request: Request) -> Iterator[Tensor]:
        """Yield the input's frames, titled with its caption."""
        assert request.source is not None
        with about("input"):
            (caption,) = self.caption_files([Sample(request.source, "")])
            for pixels in itertools.islice(frames_at(request.source, self.clip_format.fps), request.frames):
                yield comparison({caption: to_frames(fitted(pixels, OUTPUT_SIZE, OUTPUT_SIZE)[None, :, None])}, [])[0]

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.reader.vocabulary.source is not None:
            self.reader.vocabulary.tokenizer.save_pretrained(folder / TOKENIZER)


def _on_any_rank(regime: Regime, flag: Tensor) -> bool:
    return regime.on_any_rank(flag[None])[0]
