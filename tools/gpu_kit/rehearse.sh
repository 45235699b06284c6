#!/usr/bin/env bash
# Runs a kit outside the checkout, with nothing but Python and torch: its jobs on the CPU, and the
# rest on the simulated device. Run it as `make test-gpu-kit`.
#
#     rehearse.sh PYTHON TORCH_REQUIREMENT GLIBC WHEEL [ARGUMENTS OF run.py]
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
tools="$root/.tools/bin"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

version=$("$1" -c 'import sys; print(*sys.version_info[:2], sep=".")')
"$tools/python" "$root/tools/gpu_kit/pack.py" --python "$version" --glibc "$3" "$4" "$work/kit"
"$tools/uv" venv --quiet --python "$1" "$work/env"
"$tools/uv" pip install --quiet --python "$work/env" "$2"
cd "$work"
if env/bin/python -I -c 'import numpy' 2>/dev/null; then
    echo "the environment should not have numpy" >&2
    exit 1
fi

# Two shared cores are slower than a GPU's host, so the budget is not the usual one.
status=0
env -i PATH="$work/env/bin" python3 kit/run.py --device sim --size 0.002 --repeats 1 \
    --budget 2400 --out out --dir scratch "${@:5}" || status=$?
if [ "$status" != 0 ]; then
    cat out/gpu-report.md
    exit "$status"
fi
grep -q 'figures mean nothing' out/gpu-report.md
diff <(ls -A out scratch) <(printf 'out:\ngpu-report.md\n\nscratch:\n')
