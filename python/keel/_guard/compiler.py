"""Kernels that Inductor generates never pass the dispatcher. So in a block nothing is compiled."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch

from keel._guard.patch import wrap


def install(stack: ExitStack) -> None:
    from torch._dynamo import eval_frame

    warned = False

    def eagerly(original: Callable[[object], object], callback: object) -> object:
        nonlocal warned
        if callback and not warned:
            warned = True
            warnings.warn(
                "torch.compile is off inside keel.checked(): compiled code runs eagerly there, so "
                "that it is guarded.",
                RuntimeWarning,
                stacklevel=4,
            )
        return None  # Whatever stance the program sets meanwhile.

    stack.enter_context(torch.compiler.set_stance("force_eager"))
    wrap(stack, eval_frame, "_callback_from_stance", eagerly)
