#!/usr/bin/env bash
# Installs WHEEL, an sdist and a git URL of the last commit, each outside the checkout and beside
# a torch that is already there, and uses each. Run it as `make test-package`.
#
#     package.sh PYTHON TORCH_REQUIREMENT GLIBC WHEEL
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv="$root/.tools/bin/uv"
glibc=$3
wheel=$(realpath "$4")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The builds share their compiled dependencies, and optimizing them would prove nothing here.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}/package" CARGO_PROFILE_RELEASE_OPT_LEVEL=0
sdist_files='^(PKG-INFO|README\.md|pyproject\.toml|Cargo\.(toml|lock))$'
sdist_files+='|^python/dcpfast/.*(\.pyi?|py\.typed)$|^rust/.*(\.rs|Cargo\.toml)$'

"$uv" build --quiet --sdist --out-dir "$work" "$root"
cd "$work"
if tar -tzf dcpfast-*.tar.gz | cut -d/ -f2- | grep -Ev "$sdist_files"; then
    echo "the sdist should not have those files" >&2
    exit 1
fi

# The tag is a promise, and the versions of the symbols are what the loader checks.
"$1" -m zipfile --extract "$wheel" unpacked
grep -Ex "Tag: cp310-abi3-manylinux_${glibc/./_}_$(uname -m)" unpacked/*.dist-info/WHEEL
needed=$(find unpacked -name '*.so*' -exec readelf --wide --version-info {} + |
    grep -Po 'Name: GLIBC_\K\S+' | sort --version-sort | tail -1)
if ! printf '%s\n' "$needed" "$glibc" | sort --version-sort --check=quiet; then
    echo "the wheel needs GLIBC_$needed, and should need no more than $glibc" >&2
    exit 1
fi
echo "the wheel needs glibc $needed"

"$uv" venv --quiet --python "$1" env
"$uv" pip install --quiet --python env "$2" numpy
others() { "$uv" pip freeze --python env 2>/dev/null | grep -v '^dcpfast'; }
before=$(others)

for source in "$wheel" dcpfast-*.tar.gz "git+file://$root"; do
    "$uv" pip install --quiet --python env "$source"
    diff <(echo "$before") <(others)
    rm -rf saved resharded
    env/bin/python -W ignore - <<'PYTHON'
import pathlib, subprocess, torch, torch.distributed.checkpoint as dcp, dcpfast

package = pathlib.Path(dcpfast.__file__).parent
assert "site-packages" in package.parts
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
saved, found = {"w": torch.randn(7, 3)}, {"w": torch.zeros(7, 3)}
dcp.save(saved, storage_writer=dcpfast.FastWriter("saved"))
subprocess.run(["env/bin/reshard", "saved", "resharded", "--world-size", "3"], check=True)
dcp.load(found, storage_reader=dcpfast.FastReader("resharded"))
assert torch.equal(found["w"], saved["w"])
subprocess.run(["env/bin/dcpfast", "verify", "resharded"], check=True)
model, resumed = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
dcpfast.save("saved", model)
dcpfast.load("saved", resumed)
assert torch.equal(resumed.weight, model.weight)
PYTHON
    echo "works: $source"
    "$uv" pip uninstall --quiet --python env dcpfast
done
