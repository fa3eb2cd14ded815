"""Which rows of the whole batch DataParallel has given each GPU."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from keel._guard.patch import wrap


class Part(NamedTuple):
    first: int
    rows: int
    total: int
    axis: int


parts: dict[torch.device, Part] = {}  # While DataParallel runs.


def _apply(original: Callable[..., Any], self: Any, replicas: Any, inputs: Any, kwargs: Any) -> Any:
    shares = [
        next((x for x in tree_leaves(each) if isinstance(x, Tensor) and x.dim() > self.dim), None)
        for each in zip(inputs, kwargs or [{}] * len(inputs), strict=True)
    ]
    sizes = {x.device: x.shape[self.dim] for x in shares if x is not None}
    first = 0
    for device, rows in sizes.items():
        parts[device] = Part(first, rows, sum(sizes.values()), self.dim)
        first += rows
    try:
        return original(self, replicas, inputs, kwargs)
    finally:
        for device in sizes:
            parts.pop(device, None)


def install(stack: ExitStack) -> None:
    wrap(stack, torch.nn.DataParallel, "parallel_apply", _apply)
