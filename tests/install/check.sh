#!/usr/bin/env bash
# Installs the working tree from a wheel and from a git URL into a new environment, and runs the main job.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

# A repository of its own holds uncommitted changes too, and no stale build folder.
git init -q source
git -C source --work-tree="$repo" add -A
git -C source -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -qm snapshot
git -C source checkout -q .

"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --quiet "$@"; }

check() {
    env/bin/python -m ddtree.run data.limit=1 sampling.max_tokens=24 target.device=cpu "hydra.run.dir=$1"
    env/bin/python "$repo/tests/install/verify.py" "$work/source" "$1"
}

pip wheel --no-deps --wheel-dir dist ./source
pip install --no-compile "${TORCH:-torch}"
pip install --no-compile dist/ddtree-*.whl
pip uninstall --yes triton 2>/dev/null  # CUDA builds of torch bring it, and macOS has none
check from-wheel

pip uninstall --yes ddtree
pip install --no-compile --no-deps "git+file://$work/source"
check from-git
