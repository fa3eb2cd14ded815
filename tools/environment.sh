# shellcheck shell=bash
# Creates pinned conda-forge environments outside the checkout. Sourced by ./bazelw and .ci/run.

KEEL_CACHE="${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}"

# Prints the first conda client found; fails if there is none.
keel_conda() {
  command -v micromamba || command -v mamba || command -v conda
}

# keel_environment NAME FILE [PACKAGE...] prints the folder of an environment that holds the
# packages of FILE and the extra ones, and creates it on first use. The folder is named after the
# pins, so changing one makes a new environment and never alters a running build's.
keel_environment() {
  local name=$1 file=$2 packages prefix
  shift 2
  mapfile -t packages < <(sed -n '/^dependencies:/,$s/^  - //p' "$file")
  packages+=("$@")
  prefix="$KEEL_CACHE/$name-$(echo "${packages[*]}" | cksum | cut -d' ' -f1)"
  mkdir -p "$KEEL_CACHE"
  (
    if command -v flock >/dev/null; then flock 9; fi
    [[ -e $prefix/.complete ]] && exit 0
    echo "keel: creating $prefix (first use only)" >&2
    rm -rf "$prefix"
    if ! "$(keel_conda)" create --yes --prefix "$prefix" --override-channels \
      --channel conda-forge "${packages[@]}" >"$prefix.log" 2>&1; then
      tail -n 20 "$prefix.log" >&2
      exit 1
    fi
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" || return 1
  echo "$prefix"
}

# Prints the Python that has the packages of python/tests/requirements.txt, installing them on first
# use. Call it from the root of the checkout.
keel_test_python() {
  local requirements=python/tests/requirements.txt prefix
  prefix=$(keel_environment "python-$(cksum <$requirements | cut -d' ' -f1)" /dev/null python=3.12 pip) || return 1
  if [[ ! -e $prefix/.installed ]]; then
    "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --requirement $requirements >&2 || return 1
    touch "$prefix/.installed"
  fi
  echo "$prefix/bin/python"
}
