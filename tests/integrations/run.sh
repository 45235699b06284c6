#!/usr/bin/env bash
# Builds the frameworks' environments and runs their tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PYTHONPATH=$PWD/python

environment() {
    local venv=.venv-$1 list=tests/integrations/$1.txt
    if [ ! "$venv/.installed" -nt "$list" ]; then
        .tools/bin/uv venv --quiet --allow-existing --python .venv/bin/python "$venv"
        .tools/bin/uv pip install --quiet --compile-bytecode --python "$venv" -r "$list" --group test
        touch "$venv/.installed"
    fi
}

# pytest's 5 says that the arguments selected nothing in one environment, which is no failure.
run() { "$@" || { [ $? = 5 ] && [ -n "$selecting" ]; }; }
selecting="$*"

environment frameworks
environment composer
environment libraries
composer=tests/integrations/test_composer.py
libraries=tests/integrations/libraries
run .venv-frameworks/bin/pytest tests/integrations --ignore $composer --ignore $libraries "$@"
run .venv-libraries/bin/pytest -n 2 $libraries "$@"
run .venv-composer/bin/pytest $composer "$@"
