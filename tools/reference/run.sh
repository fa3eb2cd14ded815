#!/usr/bin/env bash
# Checks that docs/reference is current and has every public name. With --fix, writes it instead.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=tools/environment.sh
source tools/environment.sh
tools=$(keel_environment reference tools/reference/environment.yml)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
PATH="$tools/bin:$PATH" python tools/reference/pages.py "$scratch"

if [[ ${1:-} == --fix ]]; then
  rm -rf docs/reference
  cp -r "$scratch/pages" docs/reference
elif ! diff -ru docs/reference "$scratch/pages"; then
  echo "docs/reference is stale. Run tools/reference/run.sh --fix." >&2
  exit 1
fi
