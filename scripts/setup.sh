#!/usr/bin/env bash
# Install what is missing. With `test`, also what only the tests need. With `gpu`, make
# .venv-gpu on top of the system's own PyTorch, in place of the pinned .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PATH=$PATH:$PWD/.tools/conda/bin

fail() {
  echo "setup: $*" >&2
  exit 2
}

apt_install() {
  local root=()
  command -v apt-get >/dev/null || return 1
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || return 1
    root=(sudo)
  fi
  "${root[@]}" apt-get update -qq &&
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

conda_install() {
  local conda verb=install
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  [ -d .tools/conda ] || verb=create
  "$conda" "$verb" --yes --quiet --prefix "$PWD/.tools/conda" --override-channels -c conda-forge "$@"
}

# need PROGRAM DEBIAN_PACKAGE [CONDA_PACKAGE]
need() {
  command -v "$1" >/dev/null && return
  echo "setup: installing $2"
  apt_install "$2" || { [ -n "${3:-}" ] && conda_install "$3"; } || return 1
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "failslow needs Python 3.11 or later. Name one with: make PYTHON=python3.11 ..."
need redis-server redis-server redis-server || fail "install redis-server from apt or conda-forge"
need g++ g++ || fail "install g++, which builds the NCCL probe"

mode=${1:-run} venv=.venv options=() packages=(--requirement requirements-dev.txt)
if [ "$mode" != run ]; then
  need cmake cmake cmake || fail "install cmake"
  need git git git || fail "install git"
fi
if [ "$mode" = test ]; then
  packages+=(--requirement requirements-test.txt)
  # The tests that need one of these say so when they skip.
  need ip iproute2 || true
  need shellcheck shellcheck shellcheck || true
  need promtool prometheus prometheus || true
  # Ubuntu's chromium is only a stub for a snap.
  if grep -qs '^ID=debian' /etc/os-release; then need chromium chromium || true; fi
elif [ "$mode" = gpu ]; then
  venv=.venv-gpu options=(--system-site-packages) packages=(pytest pytest-timeout)
fi

wanted=$({
  pwd
  find pyproject.toml setup.py requirements-*.txt ncclprobe -type f -print0 | sort -z | xargs -0 cat
} | sha256sum)
[ "$(cat "$venv/.installed-$mode" 2>/dev/null)" = "$wanted" ] && exit 0

echo "setup: installing failslow and its packages in $venv"
if [ ! -x "$venv/bin/pip" ]; then
  "$python" -c 'import ensurepip' 2>/dev/null ||
    apt_install "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')" ||
    fail "install Python's venv module"
  "$python" -m venv "${options[@]}" "$venv"
fi
"$venv/bin/pip" install --quiet "${packages[@]}" --editable .
echo "$wanted" | tee "$venv/.installed-run" >"$venv/.installed-$mode"
