"""Where the zero padding of a text `[B, rows, width]` begins, as a number on the host.

Reading it from a GPU would wait for that device, and a fake tensor has no values. So it is noted beside the tensor, and
handed on to the tensors that are made from it. A text without a note is read, once.
"""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_NOTE = "_used_rows"


def _version(text: Tensor) -> int:
    return 0 if text.is_inference() else text._version


def padded_from(text: Tensor, row: int) -> Tensor:
    """Note that every sample of `text` is zero from this row on."""
    setattr(text, _NOTE, (row, _version(text)))
    return text


def _noted(text: Tensor) -> int | None:
    row, version = getattr(text, _NOTE, (None, None))
    return row if version == _version(text) else None


def used_rows(text: Tensor) -> int:
    """Every sample is zero from this row on. Rows that need a gradient, or cannot be read, count as used."""
    if text.requires_grad:
        return text.shape[1]
    if (row := _noted(text)) is None:
        row = text.shape[1]
        if not (is_fake(text) or text.is_meta):
            used = torch.linalg.vector_norm(text, dim=2).ne(0).any(0)
            row = int((used * torch.arange(1, row + 1, device=text.device)).max())
        padded_from(text, row)
    return row


def padded_like(text: Tensor, *sources: Tensor) -> Tensor:
    """Note that each sample of `text` is one of the samples of `sources`."""
    return padded_from(text, max(map(used_rows, sources)))


def sliced(batch: Tensor, index: slice) -> Tensor:
    """Some samples of any batch, with its note if it has one."""
    return batch[index] if (row := _noted(batch)) is None else padded_from(batch[index], row)
