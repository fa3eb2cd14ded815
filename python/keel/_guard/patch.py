"""Wraps one of PyTorch's or Python's functions for the length of a block."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any


def wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Calls of owner.name become around(original, ...)."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    stack.callback(setattr, owner, name, original)
