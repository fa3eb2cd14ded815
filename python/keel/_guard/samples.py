"""Remembers the indices and the integer tensors of the last few batches that DataLoaders gave.

Searching those for a bad value survives shuffling, reshaping and splitting.
"""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from keel._guard.patch import wrap

# A step may run this far ahead of its GPU's faults, or of a loader that fetches ahead.
_BATCHES = 8


class Batch(NamedTuple):
    serial: int
    dataset: Any
    indices: list[int]
    tensors: list[Tensor]  # Each has a row for each index.
    in_order: bool  # Known to be. A collate_fn may sort or transpose.


_recent: deque[Batch] = deque(maxlen=_BATCHES)
_serials = itertools.count(1)


def latest() -> int:
    return _recent[-1].serial if _recent else 0


def up_to(serial: int) -> list[Batch]:
    """Newest first."""
    return [batch for batch in reversed(tuple(_recent)) if batch.serial <= serial]


def _integers(batch: Any, rows: int) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        integer = batch.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8)
        image = batch.dtype is torch.uint8 and batch.dim() == 4
        dense = batch.layout == torch.strided and not batch.is_nested
        if integer and dense and not image and batch.shape[:1] == (rows,):
            yield batch
    elif isinstance(batch, Mapping | tuple | list):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _integers(each, rows)


def _next_index(original: Callable[..., Any], loader: Any) -> Any:
    """Workers get their indices early, numbered in order."""
    indices = original(loader)
    number = getattr(loader, "_send_idx", 0)
    if number == 0 or not hasattr(loader, "_keel_indices"):
        loader._keel_indices = {}
    if getattr(loader, "_in_order", True):
        loader._keel_indices[number] = indices
    return indices


def _next(original: Callable[..., Any], loader: Any) -> Any:
    batch = original(loader)
    given = getattr(loader, "_keel_indices", {}).pop(getattr(loader, "_rcvd_idx", 1) - 1, None)
    try:
        indices = [operator.index(i) for i in given]
    except TypeError:  # A stream has no indices, and a loader without batches no list of them.
        indices = []
    tensors = list(_integers(batch, len(indices))) if indices else []
    in_order = loader._collate_fn is torch.utils.data.default_collate
    _recent.append(Batch(next(_serials), loader._dataset, indices, tensors, in_order))
    return batch


def install(stack: ExitStack) -> None:
    _recent.clear()  # Not at the block's end, since faults may still be on their way.
    wrap(stack, _BaseDataLoaderIter, "_next_index", _next_index)
    wrap(stack, _BaseDataLoaderIter, "__next__", _next)
