#!/usr/bin/env bash
# Install what is missing into the pinned .venv. With `test`, also what only the tests need.
# With `gpu-run`, or `gpu` for the tests, make .venv-gpu on top of the machine's own packages.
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

mode=${1:-run} venv=.venv packages=(--requirement requirements-dev.txt)
if [ "$mode" = test ] || [ "$mode" = gpu ]; then
  need cmake cmake cmake || fail "install cmake"
fi
if [ "$mode" = test ]; then
  need git git git || fail "install git"
  packages+=(--requirement requirements-test.txt)
  # The tests that need one of these say so when they skip.
  need ip iproute2 || true
  need fusermount3 fuse3 || true
  need shellcheck shellcheck shellcheck || true
  need promtool prometheus prometheus || true
  # Ubuntu's chromium is only a stub for a snap.
  if grep -qs '^ID=debian' /etc/os-release; then need chromium chromium || true; fi
elif [ "$mode" != run ]; then
  venv=.venv-gpu packages=()
fi

wanted=$({
  pwd
  find pyproject.toml setup.py requirements-*.txt ncclprobe -type f -print0 | sort -z | xargs -0 cat
} | sha256sum)
[ "$(cat "$venv/.installed-$mode" 2>/dev/null)" = "$wanted" ] && exit 0

has() {
  "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2"
}

make_venv() {
  has "$python" ensurepip ||
    apt_install "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')" ||
    fail "install Python's venv module"
  "$python" -m venv "$venv"
}

# --system-site-packages would miss those of an environment that $python itself belongs to.
borrow_packages() {
  if has "$python" pip; then "$python" -m venv --without-pip "$venv"; else make_venv; fi
  "$python" - >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/machine.pth" <<'END'
import os, site
# This tree comes before any copy of failslow that the machine has.
print(os.path.abspath("supervisor"), os.getcwd(), sep="\n")
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")
END
}

computes_on_gpu() {
  "$venv/bin/python" -c 'import torch; (torch.ones(1, device="cuda") + 1).item()'
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet "$@"
}

echo "setup: installing failslow and its packages in $venv"
if [ "$venv" = .venv ]; then
  [ -x "$venv/bin/pip" ] || make_venv
  pip_install "${packages[@]}" --editable .
  echo "$wanted" >"$venv/.installed-run"
else
  borrow_packages
  if torch=$("$python" scripts/cuda_torch.py) && ! computes_on_gpu 2>/dev/null; then
    echo "setup: installing $torch, as no PyTorch here can use the GPU"
    pip_install "$torch"
    computes_on_gpu ||
      fail "$torch cannot use this GPU. Delete $venv, install a PyTorch that can, and try again"
  fi
  has "$venv/bin/python" megatron || packages+=("$(grep ^megatron-core requirements-dev.txt)")
  [ "$mode" = gpu-run ] || has "$venv/bin/python" pytest || packages+=(pytest pytest-timeout)
  # The network is used only if something is missing.
  pip_install --no-index --no-build-isolation "${packages[@]}" --editable . >/dev/null 2>&1 ||
    pip_install "${packages[@]}" --editable .
fi
echo "$wanted" >"$venv/.installed-$mode"
