"""`simulated_gpu_test`: a C++ test whose CUDA code runs on simulated GPUs."""

load("@rules_cc//cc:cc_test.bzl", "cc_test")

def simulated_gpu_test(name, deps = [], **kwargs):
    """A `cc_test` that sees four simulated GPUs, and fails if it misuses one.

    Bring your own `main` or test framework, and compile kernels with `cuda_library`. The test is
    skipped in CPU-only builds. simulated_gpus.h says what is checked.

    Args:
      name: The test.
      deps: C++ or CUDA libraries. The simulator is added, in place of the CUDA runtime.
      **kwargs: Other attributes of `cc_test`, except `linkstatic`.
    """
    cc_test(name = name, deps = [Label(":simulated_gpus")] + deps, linkstatic = True, **kwargs)
