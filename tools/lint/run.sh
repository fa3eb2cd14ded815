#!/usr/bin/env bash
# Runs every linter. With --fix, formats the sources instead.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=tools/environment.sh
source tools/environment.sh
linters=$(keel_environment lint tools/lint/environment.yml)
python=$(keel_test_python)

lint() { PATH="$linters/bin:$PATH" "$@"; }
tracked() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t cpp < <(tracked '*.cc' '*.h' '*.cu' '*.cuh')
mapfile -t starlark < <(tracked '*.bazel' '*.bzl' '*WORKSPACE')
mapfile -t shell < <(tracked '*.sh' bazelw .ci/run)

if [[ ${1:-} == --fix ]]; then
  lint clang-format -i "${cpp[@]}"
  lint buildifier -lint=fix "${starlark[@]}"
  lint ruff format
  lint ruff check --fix
  exit
fi

lint clang-format --dry-run --Werror "${cpp[@]}"
lint buildifier -mode=check -lint=warn "${starlark[@]}"
lint shellcheck -x "${shell[@]}"
lint ruff format --check
lint ruff check
"$python" -m mypy

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
./bazelw query 'kind("cc_.* rule", //...)' --output=xml >"$scratch/targets.xml"
"$python" tools/lint/check_deps.py "$scratch/targets.xml"

# The build lays out the headers that clang-tidy reads.
./bazelw build //... //python:_core.so
./bazelw aquery 'mnemonic("(Cpp|Cuda)Compile", //...)' --output=jsonproto >"$scratch/actions.json"
lint "$python" tools/lint/tidy.py "$scratch/actions.json" \
  "$(./bazelw info execution_root)" "$KEEL_CACHE/tidy"
