#!/usr/bin/env bash
# archive.sh PROGRAM MODULE FOLDER: writes an archive that runs wherever it is unpacked, and prints its path.
set -euo pipefail
program=$1 module=$2
name=dunlin-$("$program" --version | cut -d ' ' -f 2)-linux-$(uname -m)
archive=$(readlink -f "$3")/$name.tar.gz
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
top=$scratch/$name
mkdir -p "$top"/{bin,lib,share}

cp "$program" "$top/bin/dunlin"
cp "$module" "$top/bin/libdunlin-cuda.so"
cp -r "$(dirname "$0")"/../{README.md,docs} "$top"

ldd "$program" "$module" | sed -n 's/^\t\(.*\) => \(.*\) (0x.*/\1 \2/p' | sort -u -k 1,1 | while read -r library path; do
  case $library in
    libc.so.* | libm.so.* | libdl.so.* | libpthread.so.* | librt.so.* | libresolv.so.* | libutil.so.*) ;; # glibc
    libicudata.so.*)
      # libcurl links these 33 MB of tables for the domains of cookies, and Dunlin keeps none.
      echo "char icudt${library##*.}_dat[64];" |
        "${CXX:-c++}" -x c - -shared -fPIC -nostdlib "-Wl,-soname,$library" -o "$top/lib/$library"
      ;;
    libcurl.so.*)
      cp "$path" "$top/lib/$library"
      [[ ! -f ${path%/*}/../ssl/cacert.pem ]] || cp "${path%/*}/../ssl/cacert.pem" "$top/share"
      ;;
    libtinfo.so.*)
      cp "$path" "$top/lib/$library"
      # It cannot read the system's descriptions of terminals, whose folders are named otherwise.
      if [[ -d ${path%/*}/../share/terminfo/78 ]]; then
        (cd "${path%/*}/../share" &&
          cp -L --parents terminfo/*/{xterm,screen,tmux}{,-256color} terminfo/*/{linux,vt100} "$top/share")
      fi
      ;;
    *) cp "$path" "$top/lib/$library" ;;
  esac
done

chmod u+w "$top"/lib/*
"${STRIP:-strip}" --strip-unneeded "$top"/{bin,lib}/*
for file in "$top"/bin/*; do
  echo "file(RPATH_SET FILE [[$file]] NEW_RPATH [[\$ORIGIN/../lib]])"
done >"$scratch/relocate.cmake"
cmake -P "$scratch/relocate.cmake" >/dev/null

tar -C "$scratch" --owner=0 --group=0 -czf "$archive" "$name"
glibc=$(grep -aoh 'GLIBC_2\.[0-9]*' "$top"/{bin,lib}/* | sort -V | tail -1)
echo "$(du -m "$archive" | cut -f 1) MB, $(du -sm "$top" | cut -f 1) MB unpacked. It needs glibc ${glibc#GLIBC_} or newer." >&2
echo "$archive"
