#!/usr/bin/env bash
# ./run lint
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

environment lint environments/lint.yml
configure lint release 90a
PATH=$envs/lint/bin:$PATH

shellcheck -x run .ci/run tools/*.sh
ruff check .
ruff format --check .
mypy
find src tests benchmarks \( -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror
# Kernels are checked as the emulator compiles them. That leaves out only what nvcc alone can read.
python tools/host_commands.py build/lint/compile_commands.json build/lint/host |
  xargs -d '\n' -n 1 -P "$jobs" clang-tidy -p build/lint/host --quiet \
    --extra-arg="--gcc-toolchain=$envs/build" --extra-arg="--target=$(uname -m)-conda-linux-gnu" \
    --extra-arg="--sysroot=$envs/build/$(uname -m)-conda-linux-gnu/sysroot" \
    --extra-arg="-isystem$envs/build/include" --extra-arg=-Wno-error
echo "Lint passed."
