# shellcheck shell=bash
# Creates the conda environments and builds in them. The caller sets $root. All progress goes to stderr.
: "${root:?}"
shopt -s inherit_errexit
envs=$root/.envs
# A container may see all the cores of its host, but have memory for few compilers.
jobs=$(($(nproc) < 8 ? $(nproc) : 8))

fetch_micromamba() {
  local platform
  case "$(uname -sm)" in
    "Linux x86_64") platform=linux-64 ;;
    "Linux aarch64") platform=linux-aarch64 ;;
    *)
      echo "Dunlin runs on Linux x86_64 and aarch64, not on $(uname -sm)." >&2
      return 1
      ;;
  esac
  echo "Downloading micromamba..." >&2
  if ! curl -fsSL -o "$envs/micromamba.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform"; then
    echo "Could not download micromamba. Put micromamba, mamba or conda on PATH, and try again." >&2
    return 1
  fi
  chmod +x "$envs/micromamba.part"
  mv "$envs/micromamba.part" "$envs/micromamba"
}

# create_environment PREFIX FILE
create_environment() {
  if command -v micromamba >/dev/null; then
    micromamba create --yes --prefix "$1" --file "$2"
  elif command -v mamba >/dev/null; then
    MAMBA_ALWAYS_YES=true mamba env create --prefix "$1" --file "$2"
  elif command -v conda >/dev/null; then
    CONDA_ALWAYS_YES=true conda env create --prefix "$1" --file "$2"
  else
    [[ -x $envs/micromamba ]] || fetch_micromamba
    "$envs/micromamba" create --yes --root-prefix "$envs/packages" --prefix "$1" --file "$2"
  fi
}

# environment NAME FILE: makes $envs/NAME match FILE. It holds absolute paths, so a moved one is made again too.
environment() {
  local prefix=$envs/$1 file=$root/$2 stamp
  mkdir -p "$envs"
  stamp=$(readlink -f "$envs" && cat "$file")
  (
    flock 9
    [[ -f $prefix/created-from && $(<"$prefix/created-from") == "$stamp" ]] && exit
    echo "Creating the $1 environment from $2..."
    # Configured builds hold paths into the old toolchain.
    if [[ $1 == build || ($1 == cuda && -d $prefix) ]]; then rm -rf "$root"/build/{release,asan,tsan,lint,cuda-*/}; fi
    rm -rf "$prefix"
    create_environment "$prefix" "$file"
    echo "$stamp" >"$prefix/created-from"
  ) >&2 9>"$envs/lock"
}

in_build_environment() {
  PATH=$envs/build/bin:$PATH CXX=$envs/build/bin/g++ CMAKE_PREFIX_PATH=$envs/build "$@"
}

# Fetches XGrammar and compiles it, once for all builds.
build_xgrammar() {
  local prefix=$envs/xgrammar stamp
  stamp=$(cat "$envs/build/created-from" "$root"/{environments/xgrammar.txt,cmake/xgrammar/*})
  [[ -f $prefix/created-from && $(<"$prefix/created-from") == "$stamp" ]] && return
  environment pip environments/pip.yml
  echo "Compiling XGrammar..."
  rm -rf "$prefix"
  "$envs/pip/bin/python" -m pip download --quiet --no-deps --no-build-isolation --require-hashes \
    --requirement "$root/environments/xgrammar.txt" --dest "$prefix"
  tar -xzf "$prefix"/xgrammar-*.tar.gz -C "$prefix" --strip-components=1 --touch --no-same-owner
  in_build_environment cmake -S "$root/cmake/xgrammar" -B "$prefix/build" -G Ninja --log-level=WARNING \
    -DCMAKE_CXX_FLAGS=-DNDEBUG "-DXGRAMMAR_DIR=$prefix"
  in_build_environment ninja -C "$prefix/build" -j "$jobs" | progress
  echo "$stamp" >"$prefix/created-from"
}

cuda_architectures=(80 89 90a 100a 103a 120a)

# Prints the architectures of this machine's GPUs, as a CMake list. For any other chip or driver, dunlin gives the cause.
local_architectures() {
  local chip driver known
  command -v nvidia-smi >/dev/null || return 0
  { nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null || true; } | sort -u |
    while IFS=', ' read -r chip driver; do
      for known in "${cuda_architectures[@]}"; do
        if [[ ${known%a} == "${chip/./}" && ${driver%%.*} -ge 580 ]]; then echo "$known"; fi
      done
    done | paste -sd ';'
}

# Prints the path of the machine's nvcc, if it is the release that the kernels are held to: another may spill registers.
system_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-}" nvcc "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    if [[ $("$nvcc" --version 2>/dev/null) == *"release 13.0,"* ]]; then
      readlink -f "$(command -v "$nvcc")"
      return
    fi
  done
  return 1
}

cuda_environments() {
  environment cutlass environments/cutlass.yml
  system_nvcc >/dev/null || environment cuda environments/cuda.yml
}

# configure FOLDER PRESET ARCHITECTURES
configure() {
  local folder=$root/build/$1 flags=("-DDUNLIN_CUDA_ARCHITECTURES=$3") nvcc
  environment build environment.yml
  build_xgrammar >&2
  # Once they have been fetched, the tests use CUDA's headers too.
  if [[ -n $3 || -d $envs/cutlass ]]; then
    cuda_environments
    nvcc=$(system_nvcc) || nvcc=$envs/cuda/bin/nvcc
    flags+=("-DCUDAToolkit_ROOT=${nvcc%/bin/nvcc}" "-DCUTLASS_INCLUDE_DIR=$envs/cutlass/include")
    [[ -z $3 ]] || flags+=("-DCMAKE_CUDA_COMPILER=$nvcc")
  fi
  [[ $folder/flags -nt $root/CMakePresets.json && $(<"$folder/flags") == "${flags[*]}" ]] && return
  in_build_environment cmake -S "$root" -B "$folder" --preset "$2" --fresh --log-level=WARNING "${flags[@]}" >&2
  echo "${flags[*]}" >"$folder/flags"
}

# build_in FOLDER PRESET ARCHITECTURES TARGET...: the lock lets several ./run start at once.
build_in() {
  mkdir -p "$envs"
  (
    flock 8
    configure "${@:1:3}"
    in_build_environment ninja -C "$root/build/$1" -j "$jobs" "${@:4}" | progress
  ) >&2 8>"$envs/build.lock"
}

# Shows ninja's output, on one line at a terminal, and nothing of a build with nothing to do.
progress() {
  local line shown=
  while IFS= read -r line; do
    case $line in
      "ninja: Entering"* | "ninja: no work"* | *"Re-checking globbed"*) ;;
      \[[0-9]*) if [[ -t 1 ]]; then printf '\r%.79s\033[K' "$line" && shown=yes; else echo "$line"; fi ;;
      *) printf '%s%s\n' "${shown:+$'\n'}" "$line" && shown= ;;
    esac
  done
  [[ -z $shown ]] || echo
}

# build_release TARGET...: with the CUDA module for this machine's GPUs, if it has any.
build_release() {
  local architectures=${DUNLIN_CUDA_ARCHITECTURES-$(local_architectures)}
  build_in release release "$architectures" "$@" ${architectures:+dunlin_cuda}
}

# build_module ARCHITECTURE...: builds it apart from the program, and prints its path.
build_module() {
  local folder
  folder=cuda-$(IFS=- && echo "$*")
  build_in "$folder" release "$(IFS=';' && echo "$*")" dunlin_cuda
  echo "$root/build/$folder/bin/libdunlin-cuda.so"
}
