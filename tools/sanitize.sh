#!/usr/bin/env bash
# ./run sanitize
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

build_in asan asan "" concurrency_tests emulated_tests fuzz
in_build_environment ctest --preset asan --parallel "$jobs" --label-regex 'concurrency|emulated'
for target in reply safetensors template; do
  in_build_environment build/asan/bin/fuzz "$target" 1500
done
build_in tsan tsan "" concurrency_tests
in_build_environment ctest --preset tsan --label-regex concurrency
