#!/usr/bin/env bash
# ./run test [--full]
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

case "$*" in
  "") selection="not full" ;;
  --full) selection="" ;;
  *)
    echo "usage: ./run test [--full]" >&2
    exit 2
    ;;
esac

build release all
environment test environments/test.yml
in_build_environment ctest --preset release
"$envs/test/bin/python" -m pytest -m "$selection"
