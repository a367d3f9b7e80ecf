#!/usr/bin/env bash
# ./run fuzz TARGET RUNS [SEED [FILE...]]
set -euo pipefail
root=$PWD
# shellcheck source=tools/environment.sh
source tools/environment.sh

build_in fuzz fuzz "" fuzz
in_build_environment build/fuzz/bin/fuzz "$@"
