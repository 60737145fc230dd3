#!/usr/bin/env bash
# Build .venv-compat: Python 3.12 with the newest megatron-core, failslow and pytest.
# Does nothing when it is up to date. Delete the folder to look for a newer megatron-core.
set -euo pipefail
cd "$(dirname "$0")/.."

target=$PWD/.venv-compat
stamp=$target/built-from
wanted=$({ pwd; cat scripts/compat-env.sh pyproject.toml setup.py; } | sha256sum)
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi

if [[ ! -f $target/created ]]; then
    rm -rf "$target"
    if command -v micromamba >/dev/null; then
        # This PyTorch comes without the gigabytes of CUDA libraries.
        micromamba create --yes --quiet --prefix "$target" --channel conda-forge \
            python=3.12 pytorch-cpu pip
    elif command -v python3.12 >/dev/null; then
        python3.12 -m venv "$target"
    else
        echo "The compatibility tests need micromamba or python3.12. Install either." >&2
        exit 1
    fi
    touch "$target/created"
fi

"$target/bin/python" -m pip install --quiet --upgrade \
    megatron-core pytest pytest-timeout pytest-xdist hypothesis einops --editable '.[cpu]'
echo "$wanted" >"$stamp"
