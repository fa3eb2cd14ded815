"""Cases of cross-entropy, from logits or from a linear layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case, Function, bind, compiled, make_case
from torch import Tensor

import keel


def liger() -> Function:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


def quack() -> Function:
    from quack.cross_entropy import cross_entropy

    return partial(cross_entropy, reduction="mean")


def cross_entropy(shape: list[int], name: str, backward: bool, **like: Any) -> Case:
    x = torch.randn(shape, **like)
    y = torch.randint(shape[1], [shape[0], *shape[2:]], device=x.device)
    peers: dict[str, Callable[[], Function]] = {"PyTorch": lambda: F.cross_entropy}
    peers["torch.compile"] = compiled(lambda x, y: F.cross_entropy(x, y))
    if x.is_cuda and len(shape) == 2:
        peers |= {"Liger": liger, "quack": quack}
    case = make_case(name, backward, [x, y], keel.cross_entropy, peers)
    if not backward:
        case.yardsticks["one read (torch.sum)"] = x.sum
    elif x.is_cuda:
        spare = x.clone()
        case.yardsticks["keel, one pass in place"] = lambda: keel.cross_entropy_with_grad(
            spare, y, inplace=True
        )[1]
    return case


def capped_cross_entropy(shape: list[int], name: str, backward: bool, **like: Any) -> Case:
    def plain(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(30 * torch.tanh(x / 30), y)

    x = 8 * torch.randn(shape, **like)
    y = torch.randint(shape[1], shape[:1], device=x.device)
    peers = {"PyTorch": lambda: plain, "torch.compile": compiled(plain)}
    case = make_case(name, backward, [x, y], partial(keel.cross_entropy, softcap=30), peers)
    uncapped = make_case(name, backward, [x, y], keel.cross_entropy, {})
    case.yardsticks["keel without the cap"] = uncapped.keel
    return case


def liger_head() -> Function:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda x, w, y: loss(w, x, y)


def chunked_head() -> Function:
    return partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def head(shape: list[int], name: str, backward: bool, **like: Any) -> Case:
    """`shape` is the rows, the width and the classes."""
    rows, width, classes = shape
    x, w = torch.randn(rows, width, **like), torch.randn(classes, width, **like) / width**0.5
    y = torch.randint(classes, [rows], device=x.device)
    peers: dict[str, Callable[[], Function]] = {
        "PyTorch": lambda: lambda x, w, y: F.cross_entropy(F.linear(x, w), y),
        "PyTorch, chunked": chunked_head,
    }
    if x.is_cuda:
        peers["Liger"] = liger_head
    case = make_case(name, backward, [x, w, y], keel.linear_cross_entropy, peers, memory=True)
    logits, by_x, by_w = x.new_empty(rows, classes), torch.empty_like(x), torch.empty_like(w)

    def products() -> Tensor:
        torch.mm(x, w.T, out=logits)
        torch.mm(logits.T, x, out=by_w)
        return torch.mm(logits, w, out=by_x)

    half = y.masked_fill(torch.arange(rows, device=x.device) % 2 == 0, -100)
    skipping = partial(keel.linear_cross_entropy, skip_ignored=True)
    case.yardsticks["three bare products"] = products
    case.yardsticks["keel, half ignored"] = bind(skipping, backward, x, w, half)
    return case
