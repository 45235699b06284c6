#!/usr/bin/env bash
# The rules of docs/architecture.md that import-linter cannot check. It prints each line that breaks one.
set -euo pipefail
cd "$(dirname "$0")/.."
status=0

forbid() {
    local rule=$1 pattern=$2
    shift 2
    if grep -rnE --include='*.rs' --include='*.py' --include='*.pyi' "$pattern" "$@"; then
        echo "^ $rule" >&2
        status=1
    fi
}

core=rust/core/src
layers=(geometry format store engine catalog ops)
for ((n = 0; n < ${#layers[@]} - 1; n++)); do
    above=$(IFS='|' && echo "${layers[*]:n+1}")
    forbid "${layers[n]} may not use $above" "crate::(\{.*\b)?($above)\b" "$core/${layers[n]}"
done
forbid "only the file store touches a file system" '\b(std|rustix)::fs\b' \
    "$core"/{geometry,format,engine,catalog,ops} rust/python/src

"${PYTHON:-python3}" tests/rust_cycles.py || status=1

forbid "_native.pyi describes the core, which knows nothing of the layers above _io" \
    'dcpfast\.(training|plugin|integrations)' python/dcpfast/_native.pyi
forbid "Python leaves files to the core" \
    '\bos\.(fsync|rename|replace|link|unlink|remove|rmdir|mkdir|makedirs|listdir|open)\(|\.(unlink|rmdir|mkdir|touch|glob|read_bytes|write_bytes)\(|import (zipfile|shutil)' \
    python/dcpfast
forbid "import from the module that defines it, where import-linter sees it" \
    '^\s*(import dcpfast$|from dcpfast import .*\b([A-Z]|save|load|patch))' python/dcpfast
exit $status
