#!/usr/bin/env bash
# Tests and benchmarks Keel on this machine's GPUs, in under 10 minutes.
#
#   ./run.sh [RESULTS_FOLDER [STEP...]]
#
# Steps are devices, tests, benchmarks, sanitizer, python, peers and sweep; by default all. Each has
# a time limit, which KEEL_PATIENCE=3 would triple. RESULTS_FOLDER.tar.gz is written after each.
#
# The exit status is 0 only if everything ran and passed, 1 if something FAILED or was INCOMPLETE,
# and 3 if the rest passed but something was PARTIAL or NOT RUN.
set -uo pipefail
here=$(dirname "$(readlink -f "$0")")
results=$(readlink -m "${1:-keel_results}")
steps=("${@:2}")
((${#steps[@]})) || steps=(devices tests benchmarks sanitizer python peers sweep)
mkdir -p "$results" && : >"$results/summary.txt" && cp -f "$here/kernels.sha256" "$results" || exit 2
if [[ -f $here/bin.tar.xz ]]; then
  tar -xJf "$here/bin.tar.xz" -C "$here" && rm "$here/bin.tar.xz" || exit 2
fi
export KEEL_REQUIRE_GPU=${KEEL_REQUIRE_GPU:-1}
python=${PYTHON:-python3}
# PyTorch's wheels bring an NCCL and a cuBLAS, which are often the machine's only ones.
pips_cublas=$("$python" -c 'import nvidia.cu13 as n; print(f":{list(n.__path__)[0]}/lib")' 2>/dev/null)
pips_nccl=$("$python" -c 'import nvidia.nccl as n; print(f":{list(n.__path__)[0]}/lib")' 2>/dev/null)
bundled=(env "LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}$pips_nccl$pips_cublas")

# note VERDICT TEXT
note() { printf '%-11s %s\n' "$1" "$2" | tee -a "$results/summary.txt"; }

# job NAME SECONDS PASSED SKIPPED COMMAND...
# Lines of its log that match the pattern PASSED show that something ran, and SKIPPED that it did not.
job() {
  local name=$1 log=$results/$1.log status passed skipped
  timeout --kill-after=2 $(($2 * ${KEEL_PATIENCE:-1})) "${@:5}" >"$log" 2>&1
  status=$?
  passed=$(grep -cE "$3" "$log")
  skipped=$(grep -cE "$4" "$log")
  if ((status == 124 || status == 137)); then
    note INCOMPLETE "$name: it reached its time limit"
  elif ((status != 0)); then
    note FAILED "$name: see $name.log"
  elif ((passed == 0)); then
    note "NOT RUN" "$name: nothing in it ran"
  elif ((skipped > 0)); then
    note PARTIAL "$name: $passed ran and $skipped did not; see $name.log"
  else
    note ok "$name"
  fi
}
# These take NAME SECONDS COMMAND...
gtest() { job "$1" "$2" '^\[ +OK \]' '^\[ +SKIPPED \].*ms\)$' "${bundled[@]}" "${@:3}"; }
benchmark() { job "$1" "$2" '^\[[0-9]+/[0-9]+\] ' '^Running on the CPU alone' "${bundled[@]}" "${@:3}"; }

# Some programs need the machine's own NCCL.
usable() {
  [[ -x $here/bin/$1 ]] && ! "${bundled[@]}" ldd "$here/bin/$1" | grep 'libnccl.*not found' >/dev/null && return
  note "NOT RUN" "$1: no NCCL (pip install nvidia-nccl-cu13, or add libnccl.so.2 to LD_LIBRARY_PATH)"
  return 1
}

# with_wheel STEP [MODULE] installs the wheel, and sets `last_gpu`.
with_wheel() {
  local gpus
  if ! gpus=$("$python" -c "import sys, torch${2:+, $2}
assert sys.version_info >= (3, 12); print(torch.cuda.device_count())" 2>/dev/null); then
    note "NOT RUN" "$1: $python is not Python 3.12 or later with PyTorch${2:+ and $2}"
    return 1
  elif ((gpus == 0)); then
    note FAILED "$1: PyTorch sees no GPU"
    return 1
  fi
  last_gpu=cuda:$((gpus - 1))
  "$python" -m zipfile -e "$here"/keel_kernels-*.whl "$here/site"
  export PYTHONPATH="$here/site${PYTHONPATH:+:$PYTHONPATH}"
}

for step in "${steps[@]}"; do
  case $step in
    devices) job devices 20 'cuda:[0-9]+' '^$.' "${bundled[@]}" "$here/bin/devices" --check ;;
    tests)
      for path in "$here"/bin/*_test; do
        name=$(basename "$path")
        if usable "$name"; then gtest "$name" 80 "$path" --gtest_filter='-*/cpu' & fi
      done
      wait
      ;;
    benchmarks)
      benchmark compare 90 "$here/bin/compare" --devices=all --concurrent --heat=0.1 \
        --json="$results/compare.json" --html="$results/compare.html"
      if usable sharded; then
        # Each case connects a new group, so only two fit here. Run bin/sharded for all.
        benchmark sharded 40 "$here/bin/sharded" --json="$results/sharded.json" \
          --benchmark_filter='contrastive|vocab.*cuda:0(\+1)?/'
      fi
      ;;
    sanitizer)
      if sanitizer=$(PATH="$PATH:/usr/local/cuda/bin" command -v compute-sanitizer); then
        # //tests/promises:coverage_test proves that this test launches every kernel.
        for tool in memcheck racecheck synccheck initcheck; do
          gtest "$tool" 90 "$sanitizer" --tool "$tool" --error-exitcode 1 \
            "$here/bin/repeat_test" --gtest_filter='*/gpu0' &
        done
        wait
      else
        note "NOT RUN" "sanitizer: compute-sanitizer is not installed"
      fi
      ;;
    python)
      if with_wheel python pytest; then
        # The last GPU alone, since the tests above ran on each.
        job python 90 ' PASSED' ' SKIPPED' "$python" -u -m pytest -v -p no:cacheprovider \
          "$here/python/tests" --gpu="$last_gpu"
      fi
      ;;
    peers)
      if with_wheel peers; then
        job peers 100 '^  keel ' ' left out: ' "$python" -u "$here/peers/compare.py" --rounds 5 \
          --device="$last_gpu" --json="$results/peers.json" --svg="$results/peers.svg"
      fi
      ;;
    sweep) benchmark sweep 60 "$here/bin/compare" --devices=0 --sweep --json="$results/sweep.json" ;;
    *) note FAILED "$step: there is no such step" ;;
  esac
  tar -czf "$results.tar.gz" -C "$results" .
done
echo "The results are in $results.tar.gz"
if grep -qE '^(FAILED|INCOMPLETE)' "$results/summary.txt"; then exit 1; fi
if grep -qv '^ok ' "$results/summary.txt"; then exit 3; fi
