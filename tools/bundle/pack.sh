#!/usr/bin/env bash
# pack.sh OUTPUT INPUT... packs the GPU bundle. Bazel calls it.
set -euo pipefail
output=$1
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bundle=$scratch/keel_gpu_bundle
mkdir -p "$bundle"/{bin,lib,peers,python/tests}

for file in "$@"; do
  case $file in
    *bundle/run.sh) cp "$file" "$bundle/run.sh" ;;
    *.cc | *.h | *.cu | *.cuh) sha256sum "$file" >>"$bundle/kernels.sha256" ;;
    *wheel.tar) tar -xf "$file" -C "$bundle" ;;
    */peers/*.py) cp "$file" "$bundle/peers/" ;;
    *.py) cp "$file" "$bundle/python/tests/" ;;
    *)
      strip -o "$bundle/bin/$(basename "$file")" "$file"
      # The C library is the machine's own, and NCCL is too large to bring.
      ldd "$file" | awk '/ => \// && !/lib(c|m|dl|rt|pthread|nccl)\.so/ { print $1, $3 }' |
        while read -r name path; do
          [[ -e $bundle/lib/$name ]] || strip -o "$bundle/lib/$name" "$path"
        done
      ;;
  esac
done
# The programs share most of their code, which only a window as large as this one can see.
tar -c -C "$bundle" --remove-files bin | xz --lzma2=preset=1,dict=128MiB >"$bundle/bin.tar.xz"
tar -czf "$output" -C "$scratch" keel_gpu_bundle
