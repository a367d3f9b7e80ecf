#!/usr/bin/env bash
# ./run sanitize
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

for preset in asan tsan; do
  build "$preset" concurrency_tests
  in_build_environment ctest --preset "$preset" --label-regex concurrency
done
