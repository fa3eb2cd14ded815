#!/usr/bin/env bash
# Runs the binding's GPU tests from PyPI's CUDA build of PyTorch, on simulated GPUs. It fails on any
# violation, and if no GPU case ran. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh
python=$(keel_test_python)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

./bazelw build //python:simulated/_core.so //tests/sim:libcuda.so.1
cp -r python/keel "$scratch"
cp bazel-bin/python/simulated/_core.so "$scratch/keel"
cp bazel-bin/tests/sim/libcuda.so.1 "$scratch"
cd "$scratch"

simulated() {
  env -u CUDA_VISIBLE_DEVICES KEEL_REQUIRE_GPU=1 LD_PRELOAD="$scratch/libcuda.so.1" \
    PYTHONPATH="$scratch:$root/python/tests/simulator" \
    "$python" -m pytest -q -p no:cacheprovider "$root/python/tests" --gpu=cuda:1 "$@"
}
# Without PyTorch's cache each tensor is an allocation of its own, so that overruns and unwritten
# results show. But freeing one then waits for the GPU, which hides missing dependencies.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 simulated -m "not streams" "$@"
simulated -m streams "$@"
