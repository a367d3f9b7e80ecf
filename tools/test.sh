#!/usr/bin/env bash
# ./run test [--full]
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

case "$*" in
  "") selection="not full" left_out=(--label-exclude full) ;;
  --full) selection="" left_out=() ;;
  *)
    echo "usage: ./run test [--full]" >&2
    exit 2
    ;;
esac

cuda_environments
build_release all
TEST_CUDA_MODULE=$(build_module 90a 120a)
export TEST_CUDA_MODULE
[[ $* != --full ]] || build_module 80 89 100a 103a >/dev/null
environment test environments/test.yml
[[ $(uname -m) != x86_64 ]] || environment browser environments/browser.yml
in_build_environment ctest --preset release --parallel "$jobs" "${left_out[@]}"
"$envs/test/bin/python" -m pytest -m "$selection"
