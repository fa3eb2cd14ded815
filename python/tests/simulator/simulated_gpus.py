"""Looks inside the simulated GPUs, through tests/sim/preload.cc."""

import contextlib
import ctypes
from dataclasses import dataclass, field

library = ctypes.CDLL(None)
library.keel_sim_take_violations.restype = library.keel_sim_take_launches.restype = ctypes.c_char_p
library.keel_sim_host_waits.restype = ctypes.c_int64
library.keel_sim_started.restype = ctypes.c_bool

found_in_python = []  # Violations in PyTorch's own operations.


def take_violations():
    found = found_in_python + library.keel_sim_take_violations().decode().splitlines()
    found_in_python.clear()
    return found


def started(gpu):
    return library.keel_sim_started(gpu)


@dataclass
class Counts:
    waits: int = 0
    launches: list = field(default_factory=list)  # (GPU, mangled name), of Keel's kernels alone.


@contextlib.contextmanager
def counting(*devices):
    """Counts the host's waits in the block, and the kernels that it launches on those devices."""
    import torch

    counts = Counts()
    for device in devices:
        torch.cuda.synchronize(device)
    library.keel_sim_record_launches()
    before = library.keel_sim_host_waits()
    yield counts
    counts.waits = library.keel_sim_host_waits() - before
    for device in devices:
        torch.cuda.synchronize(device)
    lines = library.keel_sim_take_launches().decode().splitlines()
    counts.launches = [(int(gpu), name) for gpu, name in map(str.split, lines)]
