"""Puts every Python that run_simulated.sh starts on simulated GPUs, child processes too."""

import atexit
import os
import sys

import simulated_gpus


@atexit.register  # First in, so it runs after the program's own handlers.
def _fail_on_violations():
    if violations := simulated_gpus.take_violations():
        print("simulated GPUs:", *violations, sep="\n", file=sys.stderr, flush=True)
        os._exit(70)


import simulated_kernels  # noqa: E402

simulated_kernels.install()
