#!/usr/bin/env bash
# Unpacks the GPU bundle somewhere else, and runs what can run without a GPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh
PYTHON=$(keel_test_python)
export PYTHON CUDA_VISIBLE_DEVICES=
./bazelw build //tools:gpu_bundle
archive=$PWD/bazel-bin/tools/keel_gpu_bundle.tar.gz
bytes=$(stat -L -c %s "$archive")
echo "The bundle has $bytes bytes, and may have 50 million."
((bytes < 50000000))
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
tar -xzf "$archive" --strip-components=1
ls keel_kernels-*-cp312-abi3-*.whl peers/compare.py python/tests/conftest.py

# exits STATUS COMMAND...
exits() {
  local status=0
  "${@:2}" >/dev/null || status=$?
  ((status == $1)) || { echo "${*:2} gave $status, and not $1" >&2 && exit 1; }
}

# Without a GPU no step is "ok", whether or not one is required.
exits 1 ./run.sh required
grep -q 'KEEL_REQUIRE_GPU=1' required/cross_entropy_test.log
grep -q '^FAILED  *python: PyTorch sees no GPU' required/summary.txt
KEEL_REQUIRE_GPU=0 exits 3 ./run.sh optional tests
grep -q '^NOT RUN  *repeat_test' optional/summary.txt
exits 1 grep '^ok' required/summary.txt optional/summary.txt

# That has unpacked the programs. Every library but the system's must come from the bundle.
if LD_LIBRARY_PATH=$PWD/lib ldd bin/* | grep ' => ' | grep -vF " => $PWD/lib/" |
  grep -vE 'lib(c|m|dl|rt|pthread|nccl)\.so'; then
  exit 1
fi
LD_LIBRARY_PATH=lib bin/compare --quick --devices=cpu --benchmark_filter=forward/f32

# A test in which everything ran is "ok", and the archive names today's kernels.
rm bin/*_test
printf '#!/bin/sh\necho "[       OK ] Suite.Case/gpu0 (1 ms)"\nprintenv LD_LIBRARY_PATH\n' >bin/a_test
chmod +x bin/a_test
exits 0 ./run.sh passed tests
grep -q nvidia/nccl/lib passed/a_test.log
ls "$(grep -o '[^:]*nvidia/cu13/lib' passed/a_test.log)/libcublasLt.so.13"
cp "$root/docs/benchmarks.md" page.md
"$PYTHON" "$root/tools/bundle/figures.py" passed.tar.gz --page page.md
exits 1 grep Stale page.md
"$PYTHON" "$root/tools/bundle/figures.py" --check
