#!/usr/bin/env bash
# ./run lint
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

environment lint environments/lint.yml
configure release
PATH=$envs/lint/bin:$PATH

shellcheck -x run .ci/run tools/*.sh
ruff check .
ruff format --check .
mypy
find src tests benchmarks \( -name '*.cc' -o -name '*.h' \) -print0 | xargs -0 clang-format --dry-run --Werror
find src tests benchmarks -name '*.cc' -print0 |
  xargs -0 -n 1 -P "$jobs" clang-tidy -p build/release --quiet \
    --extra-arg="--gcc-toolchain=$envs/build" --extra-arg="--target=$(uname -m)-conda-linux-gnu" \
    --extra-arg="--sysroot=$envs/build/$(uname -m)-conda-linux-gnu/sysroot" \
    --extra-arg="-isystem$envs/build/include" --extra-arg=-Wno-error
echo "Lint passed."
