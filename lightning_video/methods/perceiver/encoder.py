"""The encoder of Uni-Perceiver (arXiv 2112.01522), with experts and prompts.

Every call uses each weight once and in the same order, so that weights can be sharded across ranks on different tasks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.methods.perceiver.batches import TEMPERATURES
from lightning_video.methods.perceiver.experts import Choice, ExpertLinear, Gate, linear, table
from lightning_video.methods.perceiver.joint import cosines, scale_of
from lightning_video.methods.perceiver.options import PromptTuning
from lightning_video.methods.perceiver.packing import Layout, Segment, Tokens
from lightning_video.methods.perceiver.routing import Experts

_NO_PROMPTS = PromptTuning(deep=0)


def sincos(grid: int, width: int, scale: float) -> Tensor:
    """The 2-D sine-cosine position table `[grid * grid, width]`, in row-major order."""
    angles = scale * torch.arange(grid)[:, None] * 10000 ** (-torch.arange(width // 4) / (width // 4))
    waves = torch.cat([angles.sin(), angles.cos()], 1)
    return torch.cat([waves.repeat_interleave(grid, 0), waves.repeat(grid, 1)], 1)


def _spatial_table(config: Any) -> Tensor:
    grid = config.size // config.patch
    built = config.position_grid or grid
    planes = sincos(built, config.width, config.position_scale).T.reshape(1, -1, built, built)
    return F.interpolate(planes, (grid, grid), mode="bilinear")[0].flatten(1).T.contiguous()


class Embedding(nn.Module):
    spatial_table: Tensor

    def __init__(self, config: Any, prompts: PromptTuning) -> None:
        super().__init__()
        width, self.side, self.spe, self.prompts = config.width, config.patch, config.spe, prompts
        self.token_table = table(config.vocabulary, width)
        self.text_position_table = table(config.text_positions, width)
        self.text_type = table(1, width)
        self.temporal_table = table(config.frames, width, std=config.temporal_std)
        self.register_buffer("spatial_table", _spatial_table(config), persistent=False)
        self.patch = linear(3 * config.patch**2, width)  # equal to a convolution whose stride is its kernel size
        self.ln_embed = nn.LayerNorm(width)
        self.ln_visual = None if config.shared_norm else nn.LayerNorm(width)
        self.spe_prompt = nn.Parameter(torch.zeros(width)) if prompts.spe_bias else None
        self.input_prompt = table(prompts.input, width) if prompts.input else None
        self.target_prompt = table(prompts.target, width) if prompts.target else None
        self.label_prompt = (
            nn.Parameter(torch.zeros(prompts.classes or 0, prompts.label, width)) if prompts.label else None
        )

    def _patches(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return each patch's pixels, and its index in the flattened (frame, position) table."""
        assert tokens.pixels is not None
        area, frames = len(self.spatial_table), tokens.pixels.shape[2]
        if tokens.first_frame + frames > len(self.temporal_table):
            raise UserError(f"{frames} frames are more than the encoder's {len(self.temporal_table)}; give fewer")
        cut = tokens.pixels.unflatten(4, (-1, self.side)).unflatten(3, (-1, self.side))
        numbers = torch.arange(frames * area, device=cut.device) + tokens.first_frame * area
        return cut.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(0, 3), numbers.repeat(tokens.size)

    def _prompt_rows(self, tokens: Tokens) -> Tensor:
        """`[B, length]` indices into the concatenation of the input, target and label prompts."""
        sizes, device = self.prompts, self.spatial_table.device
        if tokens.target and tokens.classes and sizes.label:
            members = (torch.arange(tokens.size, device=device) + (tokens.first or 0)) % (sizes.classes or 1)  # padding
            own = members[:, None] * sizes.label + torch.arange(sizes.label, device=device)
            return sizes.input + sizes.target + own
        span = (sizes.input, sizes.input + sizes.target) if tokens.target else (0, sizes.input)
        return torch.arange(*span, device=device).expand(tokens.size, -1)

    def _words(self, batches: Sequence[Tokens]) -> Tensor:
        """Embed one SPE, followed by the ids of every batch."""
        device = self.spatial_table.device
        ids, positions = [torch.tensor([self.spe], device=device)], [torch.zeros(0, dtype=torch.long, device=device)]
        for tokens in batches:
            if tokens.ids is not None:
                own = torch.arange(tokens.ids.shape[1], device=device) if tokens.positions is None else tokens.positions
                ids.append(tokens.ids.flatten())
                positions.append(own.repeat(tokens.size))
        position_rows = F.embedding(torch.cat(positions), self.text_position_table) + self.text_type
        words = F.embedding(torch.cat(ids), self.token_table) + F.pad(position_rows, (0, 0, 1, 0))
        return words if self.spe_prompt is None else words + (torch.cat(ids) == self.spe)[:, None] * self.spe_prompt

    def _visual(self, batches: Sequence[Tokens]) -> Tensor:
        none = self.spatial_table.new_zeros(0, 3 * self.side**2), self.spatial_table.new_zeros(0).long()
        pixels, numbers = zip(none, *(self._patches(t) for t in batches if t.pixels is not None), strict=True)
        position_rows = (self.temporal_table[:, None] + self.spatial_table).flatten(0, 1)
        return torch.as_tensor(self.patch(torch.cat(pixels))) + F.embedding(torch.cat(numbers), position_rows)

    def arranged(self, batches: Sequence[Tokens]) -> tuple[list[list[Segment]], Tensor]:
        """Return the segments, and each packed row's index into the embedded words, patches and prompts."""
        device, area = self.spatial_table.device, len(self.spatial_table)
        counts = [0 if t.ids is None else t.ids.numel() for t in batches]
        counts += [0 if t.pixels is None else t.size * t.pixels.shape[2] * area for t in batches]
        numbers, segments, order = torch.arange(1, 1 + sum(counts), device=device).split(counts), [], []
        for tokens, words, patches in zip(batches, numbers, numbers[len(batches) :], strict=False):
            runs = {
                visual: rows.view(tokens.size, -1) for visual, rows in ((True, patches), (False, words)) if len(rows)
            }
            if tokens.memory is None or not tokens.memory.length:
                first = next(iter(runs))
                lead = words.new_zeros(tokens.size, 1), 1 + sum(counts) + self._prompt_rows(tokens)
                runs[first] = torch.cat([*lead, runs[first]], 1)
            segments.append([Segment(tokens, rows.shape[1], visual) for visual, rows in runs.items()])
            order += [rows.flatten() for rows in runs.values()]
        return segments, torch.cat(order)

    def forward(self, *, batches: Sequence[Tokens], order: Tensor) -> Tensor:
        words, patches = self._words(batches), self._visual(batches)
        if self.ln_visual is None:
            rows = [self.ln_embed(torch.cat([words, patches]))]
        else:
            rows = [self.ln_embed(words), self.ln_visual(patches.float())]
        rows += [p.flatten(0, -2) for p in (self.input_prompt, self.target_prompt, self.label_prompt) if p is not None]
        return torch.cat(rows).index_select(0, order)


class Block(nn.Module):
    def __init__(self, config: Any, number: int, experts: Experts | None, prompts: PromptTuning) -> None:
        super().__init__()
        width, mlp = config.width, config.mlp
        self.number, self.heads, self.activation = number, config.heads, getattr(F, config.activation)
        in_attention, in_mlp = (
            experts if experts and experts.replaces != other else None for other in ("mlp", "attention")
        )

        def layer(experts: Experts | None, inputs: int, outputs: int, **more: Any) -> nn.Module:
            return (
                linear(inputs, outputs, **more)
                if experts is None
                else ExpertLinear(inputs, outputs, experts.count, **more)
            )

        def gate(experts: Experts | None, inputs: int, name: str) -> Gate | None:
            return None if experts is None else Gate(width, inputs, experts, f"{number}.{name}")

        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv_gate = gate(in_attention, width, "qkv")
        self.qkv = layer(in_attention, width, 3 * width, bias=config.qkv_bias, parts=3)
        self.out = layer(in_attention, width, width)
        self.fc1_gate, self.fc1 = gate(in_mlp, width, "fc1"), layer(in_mlp, width, mlp)
        self.fc2_gate = gate(None if in_mlp is None or in_mlp.share_mlp_choice else in_mlp, mlp, "fc2")
        self.fc2 = layer(in_mlp, mlp, width)
        self.gamma1, self.gamma2 = (
            None if config.layer_scale is None else nn.Parameter(torch.full((width,), config.layer_scale)) for _ in "12"
        )
        self.deep_input_prompt = table(prompts.deep, width) if prompts.deep else None
        self.deep_target_prompt = table(prompts.deep_target, width) if prompts.deep_target else None

    def _with_prompts(self, x: Tensor, layout: Layout) -> Tensor:
        of_targets = self.deep_input_prompt if self.deep_target_prompt is None else self.deep_target_prompt
        sets = [
            of_targets if t.target else self.deep_input_prompt
            for t, n in zip(layout.tokens, layout.deep, strict=True)
            if n
        ]
        return torch.cat([x, *(each for each in sets if each is not None)]) if sets else x

    def _residual(
        self, x: Tensor, branch: Tensor, gamma: Tensor | None, layout: Layout, rates: Sequence[float], name: str
    ) -> Tensor:
        for rate, each_token in zip(rates, (True, False), strict=True):
            if rate:
                key, width = f"{self.number}.{name}.{each_token}", x.shape[1] if each_token else 1
                branch = branch * ((layout.uniform(key, width, each_token=each_token) >= rate) / (1 - rate))
        return x + branch if gamma is None else torch.addcmul(x, gamma, branch)

    def forward(self, x: Tensor, layout: Layout, dropout: float, drop_path: float) -> tuple[Tensor, list[Tensor]]:
        """Return the tokens, and the `routing_stats` of each gate."""
        stats = []

        def chosen(gate: Gate | None, h: Tensor) -> tuple[Choice, ...]:
            if gate is None:
                return ()
            choice, gate_stats = gate(h, layout)
            stats.append(gate_stats)
            return (choice,)

        h = self.ln1(self._with_prompts(x, layout))
        choice = chosen(self.qkv_gate, h)
        attended = layout.attend(self.qkv(h, *choice), self.heads, str(self.number))
        x = self._residual(x, self.out(attended, *choice), self.gamma1, layout, (dropout, drop_path), "attention")
        h = self.ln2(x)
        choice = chosen(self.fc1_gate, h)
        h = self.activation(self.fc1(h, *choice))
        h = self.fc2(h, *(chosen(self.fc2_gate, h) or choice))
        return self._residual(x, h, self.gamma2, layout, (dropout, drop_path), "mlp"), stats


class Encoded(NamedTuple):
    features: list[Tensor]  # for each batch: [output positions, width], not normalised
    scales: Tensor  # one for each temperature
    fc: tuple[Tensor, Tensor] | None  # the FC prompt's logits for the first batch, and the weight of the similarity
    load: Tensor | None  # `routing_stats`, averaged over the gates

    def logits(self, inputs: Tensor, targets: Tensor, temperature: str) -> Tensor:
        logits = self.scales[TEMPERATURES.index(temperature)] * cosines(inputs, targets)
        return logits if self.fc is None else self.fc[1] * logits + self.fc[0].float()


class PerceiverModel(ModelMixin, ConfigMixin):
    """The Uni-Perceiver encoder. `options.Perceiver` documents all its arguments but two, which training sets.

    Args:
        class_names: The synonyms of each class that label or fc prompts were tuned for.
        picture_kinds: The kinds of task that were trained on pictures, and not only on video.
    """

    _supports_gradient_checkpointing = True
    _repeated_blocks = ("Block",)
    _keep_in_fp32_modules = ["router", "embed"]  # noqa: RUF012  # a gate runs without autocast

    @register_to_config
    def __init__(
        self,
        layers: int = 12,
        width: int = 768,
        heads: int = 12,
        mlp: int = 3072,
        activation: str = "gelu",
        qkv_bias: bool = True,
        layer_scale: float | None = 1e-3,
        size: int = 160,
        patch: int = 16,
        frames: int = 8,
        temporal_std: float = 0.02,
        window: int | None = None,
        position_scale: float = 1.0,
        position_grid: int | None = None,
        text_positions: int = 512,
        tokenizer: str | None = None,
        vocabulary: int = 258,
        spe: int = 257,
        words: Sequence[str] = (),
        shared_norm: bool = True,
        projection: bool = True,
        temperature: float = 0.07,
        learn_temperature: bool = True,
        experts: dict[str, Any] | None = None,
        prompts: dict[str, Any] | None = None,
        class_names: Sequence[Sequence[str]] = (),
        picture_kinds: Sequence[str] = (),
        format: int = 1,
    ) -> None:
        super().__init__()
        if format != 1:
            raise UserError(f"this encoder has format {format}, and this release reads 1; upgrade lightning_video")
        self.gradient_checkpointing = False
        self.tuning = tuning = _NO_PROMPTS if prompts is None else PromptTuning(**prompts)
        mixture = None if experts is None else Experts(**experts)
        mixed = mixture.blocks(layers) if mixture else []
        self.embedding = Embedding(self.config, tuning)
        self.blocks = nn.ModuleList(
            Block(self.config, n, mixture if n in mixed else None, tuning) for n in range(layers)
        )
        self.ln_out = nn.LayerNorm(width)
        self.proj = linear(width, width) if projection else nn.Identity()
        self.log_scale = nn.Parameter(torch.full((len(TEMPERATURES),), -math.log(temperature)))
        if tuning.fc is not None:
            self.fc_prompt = nn.Linear(width, tuning.classes or 0)
            nn.init.zeros_(self.fc_prompt.weight)
            nn.init.zeros_(self.fc_prompt.bias)
        self.similarity_prompt = nn.Parameter(torch.ones(1)) if tuning.fc == "added" else None

    def keep_merged_experts(self) -> None:
        """Cache the merged expert weights between calls. Use this only once the weights no longer change."""
        for layer in self.modules():
            if isinstance(layer, ExpertLinear):
                layer.merged = {}

    def forward(self, batches: Sequence[Tokens], dropout: float = 0.0, drop_path: Sequence[float] = ()) -> Encoded:
        """`drop_path` has a rate for each block."""
        segments, order = self.embedding.arranged(batches)
        of_targets = self.tuning.deep if self.tuning.deep_target is None else self.tuning.deep_target
        layout = Layout(segments, [of_targets if t.target else self.tuning.deep for t in batches], order.device)
        x, stats = self.embedding(batches=batches, order=order), []
        for block, rate in zip(self.blocks, drop_path or [0.0] * len(self.blocks), strict=True):
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x, block_stats = self._gradient_checkpointing_func(block, x, layout, dropout, rate)
            else:
                x, block_stats = block(x, layout, dropout, rate)
            stats += block_stats
        read = layout.read()
        features = self.proj(self.ln_out(x.index_select(0, torch.cat(read)))).split([len(rows) for rows in read])
        fc = None
        if self.tuning.fc is not None and batches[0].classes and not batches[0].target:
            weight = x.new_zeros(1) if self.similarity_prompt is None else self.similarity_prompt.clone()
            fc = self.fc_prompt(features[0]), weight
        return Encoded(list(features), scale_of(self.log_scale), fc, torch.stack(stats).mean(0) if stats else None)
