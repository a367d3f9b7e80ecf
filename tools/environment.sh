# shellcheck shell=bash
# Creates the conda environments and builds in them. The caller sets $root. All progress goes to stderr.
: "${root:?}"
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
    rm -rf "$prefix"
    # Configured builds hold paths into the old toolchain.
    [[ $1 != build ]] || rm -rf "$root"/build/{release,asan,tsan}
    create_environment "$prefix" "$file"
    echo "$stamp" >"$prefix/created-from"
  ) >&2 9>"$envs/lock"
}

in_build_environment() {
  PATH=$envs/build/bin:$PATH CXX=$envs/build/bin/g++ CMAKE_PREFIX_PATH=$envs/build "$@"
}

# configure PRESET
configure() {
  environment build environment.yml
  [[ $root/build/$1/build.ninja -nt $root/CMakePresets.json ]] ||
    in_build_environment cmake -S "$root" --preset "$1" --log-level=WARNING >&2
}

# build PRESET TARGET: silent when there is nothing to do. The lock lets several ./run start at once.
build() {
  mkdir -p "$envs"
  (
    flock 8
    configure "$1"
    local pending
    pending=$("$envs/build/bin/ninja" -C "$root/build/$1" -n "$2")
    [[ $pending == *"no work to do"* ]] || in_build_environment ninja -C "$root/build/$1" -j "$jobs" "$2"
  ) >&2 8>"$envs/build.lock"
}
