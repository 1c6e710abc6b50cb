"""The blocks of the lean pass: the same modules and results as stock, for less work and memory.

Modulation is two rows for each sample instead of one for each token. The text's padding is a few rows, which attention
counts as many. The last block updates the target alone. Several texts for one input share the first self-attention.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as fx_config
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_video.backbones.lean.activations import spares_history
from lightning_video.backbones.lean.attention import KeyCache, Keys, SelfAttention, TextAttention, text_keys
from lightning_video.backbones.lean.fused import gated, modulated, rms_normed
from lightning_video.backbones.lean.keeping import Keep, choose, is_watched
from lightning_video.backbones.lean.replay import Replay, Tape, is_attention
from lightning_video.backbones.recompute import Budget, Plan
from lightning_video.backbones.sequence import Split

_MOST_GRAPHS = 64  # torch's own limit is 8
_TEXT_STEP = 64  # text rows; cuDNN builds a graph for each shape of attention


class Reused:
    """A cache shared by no-grad calls, valid while the conditions and the weights stay the same."""

    def __init__(self) -> None:
        self.text: KeyCache = {}
        self.history: KeyCache | None = None  # only restricted attention allows it
        self.rotary: dict[tuple[Any, ...], Tensor] = {}


class Context(NamedTuple):
    """The text that the blocks attend to."""

    rows: Tensor
    bias: Tensor | None  # added to the logits
    length: int  # the number of rows before the padding was cut
    picture: Tensor | None = None  # the embedded rows of an image encoder


def _feed_forward(block: Any, past: int, replay: Replay | None, x: Tensor, rows: Tensor) -> Tensor:
    shift, scale, gate = rows.unbind(2)
    normed = modulated(x, 1 + scale, shift, past, block.norm3.eps)
    with replay.running() if replay else nullcontext():
        update = block.ffn(normed)
    return gated(x, update, gate, past)


def _in_slices(block: Any, past: int, tape: Tape, x: Tensor, rows: Tensor) -> Tensor:
    """Checkpoint each slice of the feed-forward layers. A block that is recomputed only hands them their inputs."""
    results = []
    for part, replay in zip(x.tensor_split(len(tape.feed_forward), 1), tape.feed_forward, strict=True):
        run = partial(_feed_forward, block, min(max(past, 0), part.shape[1]), replay)
        results.append(tape.checkpoint((lambda part, _: part) if replay.runs else run, part, rows))
        past -= part.shape[1]
    return torch.cat(results, 1)


def _update(
    block: Any,
    x: Tensor,
    keys: Keys,
    bias: Tensor | None,
    modulation: Tensor,
    rotary: Tensor,
    past: int,
    target_only: bool,
    history: KeyCache | None,
    split: Split,
    tape: Tape | None = None,
) -> Tensor:
    rows, ffn_rows = (block.scale_shift_table + modulation).chunk(2, 2)
    shift, scale, gate = rows.unbind(2)
    normed = modulated(x, 1 + scale, shift, past, block.norm1.eps)
    how = {"target_only": target_only, "cache": history, "split": split}
    with tape.attention.running() if tape else nullcontext():
        attended = block.attn1(normed, None, None, rotary, original_context_length=x.shape[1] - past, **how)
    if target_only:
        x, past = x[:, past:], 0
    x = gated(x, attended, gate, past)
    if (copies := len(keys[0]) // len(x)) > 1:
        x, ffn_rows = x.repeat(copies, 1, 1), ffn_rows.repeat(copies, 1, 1, 1)

    unread, reading = x.split([past, x.shape[1] - past], 1) if past and spares_history(block) else (None, x)
    reading = reading.contiguous()
    with tape.text.running() if tape else nullcontext():
        reading = reading + block.attn2(block.norm2(reading), keys, bias)
    x = reading if unread is None else torch.cat([unread, reading], 1)
    if tape and len(tape.feed_forward) > 1:
        return _in_slices(block, past, tape, x, ffn_rows)
    return _feed_forward(block, past, tape.feed_forward[0] if tape else None, x, ffn_rows)


def _attention_alone(_: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    has_bias = any(isinstance(each, Tensor) for each in (*args[3:], *kwargs.values()))  # as the text's has
    return CheckpointPolicy.MUST_SAVE if is_attention(operation) and not has_bias else CheckpointPolicy.PREFER_RECOMPUTE


_KEEPING_ATTENTION = partial(create_selective_checkpoint_contexts, _attention_alone)


def _checkpointed_update(*arguments: Any) -> Tensor:
    result: Tensor = checkpoint(_update, *arguments, use_reentrant=False, context_fn=_KEEPING_ATTENTION)
    return result


@cache
def _compiled_update(checkpointed: bool) -> Callable[..., Tensor]:
    """Compile one function for the blocks of all networks, with dynamic batch, token and text sizes."""
    compiled = torch.compile(_checkpointed_update if checkpointed else _update, dynamic=True, fullgraph=True)

    def update(*arguments: Any) -> Tensor:
        with (
            # Sizes that are equal in the first call need not stay so.
            fx_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, specialize_float=True),
        ):
            return torch.as_tensor(compiled(*arguments))

    return update


def _block(
    block: Any,
    x: Tensor,
    text: Tensor,
    modulation: Tensor,
    rotary: Tensor,
    split: Split,
    bias: Tensor | None,
    last: bool,
    compiled: bool,
    reused: Reused | None,
    picture: Tensor | None,
    keep: Keep,
) -> Tensor:
    known = reused.text if reused else {}
    keys = known[block] = known.get(block) or text_keys(block.attn2, text, picture)
    past, history = split.own_past, reused.history if reused else None
    if compiled:  # a first or last block that differed from the others would need a graph of its own
        x = x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()
        update = _compiled_update(keep.attention and not keep.whole)
        return update(block, x, keys, bias, modulation, rotary, past, False, None, split)
    return _update(block, x, keys, bias, modulation, rotary, past, last, history, split, keep.tape)


def default_plan(network: Any) -> Plan:
    return Plan(Budget(network.gradient_checkpointing), compiled=False, exact_padding=True)


def trimmed(network: nn.Module, text: Tensor, text_rows: int | None, plan: Plan) -> Context:
    """Cut the text's zero padding, which begins at `text_rows`, to a few rows with an attention bias.

    A logit raised by ln(n) weighs as much as n equal ones; masking them would not.
    """
    length = text.shape[1]
    used = length if text_rows is None else max(text_rows, 1)  # a single row would need a graph of its own
    left = _TEXT_STEP - used % _TEXT_STEP if length > _TEXT_STEP else 1
    if used + left >= length or (network.training and not plan.exact_padding):
        return Context(text, None, length)
    raised = math.log((length - used) / left)
    coarse = round(16 * raised) / 16  # which bf16 holds exactly; the other logits are lowered by the rest
    bias = F.pad(text.new_full((1, 1, 1, left), coarse, dtype=torch.float32), (used, 0), value=coarse - raised)
    return Context(text[:, : used + left], bias, length)


def run_blocks(
    network: Any,
    x: Tensor,
    text: Context,
    modulation: Tensor,
    rotary: Tensor,
    split: Split,
    plan: Plan,
    reused: Reused | None,
    targets_only: bool = True,
) -> Tensor:
    """Run all blocks on `split.own` of the tokens `[B, N, width]`, whose last `split.targets` are being denoised.

    `modulation` is `[B, 2, 6, width]`: that of the other tokens, then the targets'. `text` may hold several texts for
    each sample, a whole batch after another. The result then has a row for each. With `targets_only` it may lack
    the other tokens.
    """
    rotary = split.own(rotary)
    blocks, bias, copies = network.blocks, text.bias, len(text.rows) // len(x)
    length = text.length + (0 if text.picture is None else text.picture.shape[1])
    keeps = [Keep(whole=True)] * len(blocks)
    if torch.is_grad_enabled():
        keeps = choose(network, x, modulation, copies, length, split, plan)
    compiled = plan.compiled and (reused is None or reused.history is None)
    if compiled:
        x, modulation = x.repeat(copies, 1, 1), modulation.repeat(copies, 1, 1, 1)
        bias = modulation.new_zeros(1, 1, 1, text.rows.shape[1]) if bias is None else bias
    for index, (block, keep) in enumerate(zip(blocks, keeps, strict=True)):
        if len(modulation) < len(x):
            modulation = modulation.repeat(copies, 1, 1, 1)
        compiles = compiled and not is_watched(block)  # compiled code would skip a hook
        # A compiled block that keeps its attention checkpoints itself.
        run = (
            block
            if keep.whole or (compiles and keep.attention)
            else partial(network._gradient_checkpointing_func, block)
        )
        how = targets_only and index == len(blocks) - 1, compiles, reused, text.picture, keep
        x = run(x, text.rows, modulation, rotary, split, bias, *how)
    return x


def as_latents(network: Any, tokens: Tensor, grid: Sequence[int], split: Split, plan: Plan) -> Tensor:
    """Unpatchify the output layer's tokens. A backward pass through the result frees the plan's budget."""
    x = split.joined(tokens).view(len(tokens), *grid, *network.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    velocity = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
    if velocity.requires_grad:
        velocity.register_hook(plan.budget.free)
    return velocity


def all_tokens(inputs: Sequence[Any], output: Any) -> Tensor:
    """Return the tokens that a forward hook saw leave any backbone's block, joined with those of the other ranks."""
    split = next((each for each in inputs if isinstance(each, Split)), Split())
    return split.joined(output[0] if isinstance(output, tuple) else output)


def make_lean(network: Any, forward: Callable[..., Any]) -> None:
    """Give a transformer this `forward`, and its blocks the lean pass. No module or weight changes."""
    network.forward = MethodType(forward, network)
    for block in network.blocks:
        block.forward = MethodType(_block, block)
        if not isinstance(block.attn1.processor, SelfAttention):
            block.attn1.set_processor(SelfAttention())
        block.attn2.set_processor(TextAttention())
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            norm.forward = MethodType(rms_normed, norm)


def is_lean(network: Any) -> bool:
    layers = (layer for name, layer in network.named_modules() if name.endswith(".attn2"))
    return isinstance(getattr(next(layers, None), "processor", None), TextAttention)
