#!/usr/bin/env bash
# Makes .arm/python: Debian's arm64 Python under qemu-user, with this clone and aarch64 wheels.
# It needs no root and installs nothing: apt reads the machine's sources and writes only to .arm/.
set -euo pipefail
host_python=${1:?usage: tools/arm_python.sh PYTHON_WITH_PIP}
cd "$(dirname "$0")/.."
arm=$PWD/.arm
root=$arm/root

fail() {
  echo "test-arm: $*" >&2
  exit 1
}

for tool in apt-get dpkg dpkg-deb; do
  command -v $tool >/dev/null || fail "$tool is missing; run this on Debian, or in its container"
done

# unpack ARCHITECTURE FOLDER PACKAGE...: with all that they depend on.
unpack() {
  local architecture=$1 folder=$2 state=$arm/apt-$1 deb
  shift 2
  mkdir -p "$state"/{lists,archives}/partial "$folder/usr/lib"
  ln -s usr/lib "$folder/lib"
  touch "$state/status"
  cat >"$state/apt.conf" <<END
#clear APT::Update;  // the machine's hooks, which refresh or empty its own caches
#clear APT::Architectures;
APT::Architecture "$architecture";
APT::Architectures { "$architecture"; };
APT::Sandbox::User "$(id -un)";
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
END
  local apt=(apt-get -qq --config-file "$state/apt.conf")
  { "${apt[@]}" update --error-on=any &&
    "${apt[@]}" install --download-only --no-install-recommends "$@"; } ||
    fail "apt cannot fetch $* for $architecture; it needs a network, and sources that" \
      "carry $architecture, as Debian's do"
  for deb in "$state"/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$folder"
  done
  rm -r "$state"
}

rm -rf "$arm"
echo "Fetching qemu, a cross compiler, Debian's arm64 Python and the aarch64 wheels into .arm/."
unpack "$(dpkg --print-architecture)" "$arm/qemu" qemu-user-static
find "$arm/qemu/usr/bin" -name 'qemu-*' ! -name qemu-aarch64-static -delete
unpack "$(dpkg --print-architecture)" "$arm/gcc" gcc-aarch64-linux-gnu libc6-dev-arm64-cross
cat >"$arm/cc" <<'END'
#!/bin/sh
gcc=$(dirname "$(readlink -f "$0")")/gcc
libraries=$(dirname "$(find "$gcc/usr/lib" -name 'libisl.so.*' -print -quit)")
LD_LIBRARY_PATH=$libraries exec "$gcc/usr/bin/aarch64-linux-gnu-gcc" --sysroot="$gcc" "$@"
END
chmod +x "$arm/cc"
unpack arm64 "$root" python3 libstdc++6

# Python takes the script for its executable, so its children are emulated too, without binfmt_misc.
# The processor is a Raspberry Pi 5's, since qemu's default has instructions that most boards lack.
cat >"$root/usr/bin/emulated-python" <<'END'
#!/bin/sh
self=$(readlink -f "$0")
root=${self%/usr/bin/*}
unset PYTHONDONTWRITEBYTECODE  # compiling at every start is slow here
exec "$root/../qemu/usr/bin/qemu-aarch64-static" -cpu cortex-a76 -L "$root" -0 "$self" \
  "$root/usr/bin/python3" -s "$@"
END
chmod +x "$root/usr/bin/emulated-python"

versions=$("$root/usr/bin/emulated-python" -c 'import os, sys
print("%d.%d" % sys.version_info[:2], os.confstr("CS_GNU_LIBC_VERSION").split(".")[1])') ||
  fail "qemu-user cannot run the arm64 Python on this machine"
read -r python_version glibc_minor <<<"$versions"
mapfile -t platforms < <(seq -f --platform=manylinux_2_%g_aarch64 "$glibc_minor" -1 17)
"$host_python" -m pip install --quiet --constraint constraints.txt --only-binary :all: \
  --no-warn-conflicts --python-version "$python_version" \
  "${platforms[@]}" --platform manylinux2014_aarch64 \
  --target "$root/usr/lib/python3/dist-packages" --editable . hypothesis pytest pytest-timeout ||
  fail "pip cannot fetch the aarch64 wheels for Python $python_version; see its message above"

ln -s root/usr/bin/emulated-python "$arm/python"
touch "$arm/python"
