"""One piece of work, as Keel and its peers do it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

Run = Callable[[], Tensor]
Function = Callable[..., Tensor]


@dataclass
class Case:
    name: str
    keel: Run
    peers: dict[str, Callable[[], Run]]  # Made late, since one may not be installed.
    yardsticks: dict[str, Run] = field(default_factory=dict)  # Timed, but computing something else.
    memory: bool = False  # Whether to measure peak memory too.


def bind(function: Function, backward: bool, *inputs: Tensor) -> Run:
    """Returns the value, or with `backward` the first input's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs if x.is_floating_point()]
    upstream: list[Tensor] = []

    def both() -> Tensor:
        value = function(*leaves, *inputs[len(leaves) :])
        if not upstream:
            upstream.append(torch.ones_like(value))
        return torch.autograd.grad(value, leaves, upstream[0])[0]

    return both if backward else partial(function, *inputs)


def make_case(
    name: str,
    backward: bool,
    inputs: list[Tensor],
    ours: Function,
    peers: dict[str, Callable[[], Function]],
    memory: bool = False,
) -> Case:
    def late(make: Callable[[], Function]) -> Run:
        # Copies, because some peers overwrite their input.
        return bind(make(), backward, *(x.clone() for x in inputs))

    return Case(
        name,
        bind(ours, backward, *inputs),
        {n: partial(late, p) for n, p in peers.items()},
        memory=memory,
    )


def compiled(function: Function) -> Callable[[], Function]:
    def make() -> Function:
        torch.compiler.reset()  # Past eight shapes it would silently stop compiling.
        return torch.compile(function, dynamic=False)

    return make
