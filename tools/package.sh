#!/usr/bin/env bash
# ./run package [CHIP...]
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

(($#)) || set -- "${cuda_architectures[@]}"
for chip in "$@"; do
  if [[ " ${cuda_architectures[*]} " != *" $chip "* ]]; then
    echo "usage: ./run package [CHIP...], where each CHIP is one of: ${cuda_architectures[*]}" >&2
    exit 2
  fi
done

module=$(build_module "$@")
build_release dunlin
STRIP=$(uname -m)-conda-linux-gnu-strip in_build_environment bash tools/archive.sh build/release/bin/dunlin "$module" build
