#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and tests it. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh
python=$(keel_test_python)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() { "$python" -m pip install --quiet --root-user-action=ignore --no-deps --target "$scratch/$1" "$2"; }
# with FOLDER PYTHON ARGUMENT... runs away from the checkout, with that installation.
with() { (cd "$scratch" && PYTHONPATH="$scratch/$1" "${@:2}"); }

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .
install wheel "$scratch"/keel_kernels-*.whl
with wheel "$python" -m pytest -q -p no:cacheprovider "$root/python/tests" "$@"
with wheel "$python" "$root/benchmarks/peers/compare.py" --quick --rounds 1 --svg peers.svg --json peers.json
with wheel "$python" "$root/benchmarks/peers/guard.py" --quick

# From a virtual environment whose Python, too, is in the temporary folder, which Bazel's sandbox hides.
cp -a "$(keel_environment bare-python /dev/null python=3.12 pip)" "$scratch/python"
"$scratch/python/bin/python" -m venv "$scratch/venv"
"$scratch/venv/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps --target "$scratch/folder" .
install git "git+file://$root"
for route in folder git; do
  with "$route" "$python" -m pytest -q -p no:cacheprovider "$root/python/tests/test_cross_entropy.py"
done

# The same wheel under an older PyTorch.
older=$(keel_environment older-python /dev/null python=3.12 pytorch-cpu=2.10 pytest numpy)/bin/python
with wheel "$older" -m pytest -q -p no:cacheprovider -k "not compiles" \
  "$root"/python/tests/test_{correlation,cross_entropy,gathers,guard,integration,modes}.py
