# Every target does its own set-up. It needs Python 3.10+ and Rust 1.88+.

PYTHON ?= python3
VENV ?= .venv
OLDEST_TORCH := torch==2.6.0
# Python 3.10 from the PATH or from pyenv; failing that, the default one.
OLDEST_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' \
	2>/dev/null || echo $(PYTHON))
UV := .tools/bin/uv
RUN := $(VENV)/bin
SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
NATIVE := python/dcpfast/_native.abi3.so
INTEGRATIONS := $(foreach name,frameworks composer libraries,.venv-$(name)/.installed)
COMMANDS := $(or $(CARGO_TARGET_DIR),target)/release/dcpfast

.PHONY: build test test-rust test-python test-model test-integrations test-compat test-package
.PHONY: test-matrix soak lint format bench bench-subclasses demo demo-gpt2

build: $(NATIVE) $(COMMANDS)

test: test-rust test-python

test-rust:
	cargo test --locked

test-python: build
	$(RUN)/pytest -n 2 $(ARGS)

test-model: build
	$(UV) pip install --quiet --python $(VENV) --group demo
	DCPFAST_MODEL=distilbert/distilgpt2 $(RUN)/pytest tests/tools/test_real_model.py

test-integrations: build $(INTEGRATIONS)
	tests/integrations/run.sh $(ARGS)

test-matrix: build .venv-libraries/.installed
	DCPFAST_ALL_CELLS=1 PYTHONPATH=python .venv-libraries/bin/pytest -n auto \
		tests/integrations/libraries/test_matrix.py $(ARGS)

soak: build
	PYTHONPATH=tests $(RUN)/python tests/soak/run.py $(ARGS)

# The abi3 wheel that the default Python built is what the oldest one installs.
test-compat: export PYTHONPATH = tests
test-compat: build .venv-oldest/.installed
	rm -rf target/compat
	$(RUN)/maturin build --quiet --release --locked --interpreter $(RUN)/python --out target/compat
	$(UV) pip install --quiet --python .venv-oldest --reinstall --no-deps target/compat/*.whl
	.venv-oldest/bin/pytest -n 2 $(ARGS)
	$(RUN)/python tests/compat/exchange.py write target/compat/newest
	.venv-oldest/bin/python tests/compat/exchange.py write target/compat/oldest
	$(RUN)/python tests/compat/exchange.py check target/compat/oldest
	.venv-oldest/bin/python tests/compat/exchange.py check target/compat/newest

test-package: | $(UV)
	tests/package.sh $(OLDEST_PYTHON) $(OLDEST_TORCH)

lint: build
	$(RUN)/ruff check
	$(RUN)/ruff format --check
	$(RUN)/mypy
	$(RUN)/lint-imports --no-cache --no-logo
	tests/layers.sh
	$(RUN)/stubtest dcpfast._native --allowlist tests/stubtest.txt --ignore-unused-allowlist
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(RUN)/python) cargo clippy --locked --workspace --all-targets -- -D warnings

format: $(VENV)/.installed
	$(RUN)/ruff check --fix-only
	$(RUN)/ruff format
	cargo fmt --all

bench: build
	$(RUN)/python benches/throughput.py $(ARGS)

bench-subclasses: build .venv-libraries/.installed
	PYTHONPATH=python .venv-libraries/bin/python benches/subclasses.py $(ARGS)

demo: build
	$(RUN)/python examples/demo.py $(ARGS)

demo-gpt2: build
	$(UV) pip install --quiet --python $(VENV) --group demo
	$(RUN)/python examples/demo.py --model distilbert/distilgpt2 $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

# Where Python may not write bytecode, each test that starts a process would compile torch again.
$(VENV)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) -r pyproject.toml --group dev
	touch $@

.venv-oldest/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python $(OLDEST_PYTHON) .venv-oldest
	$(UV) pip install --quiet --compile-bytecode --python .venv-oldest $(OLDEST_TORCH) --group test
	touch $@

$(INTEGRATIONS): .venv-%/.installed: tests/integrations/%.txt | $(VENV)/.installed
	$(UV) venv --quiet --allow-existing --python $(RUN)/python .venv-$*
	$(UV) pip install --quiet --compile-bytecode --python .venv-$* -r $< --group test
	touch $@

$(COMMANDS): $(SOURCES)
	cargo build --locked --release
	touch $@

$(NATIVE): $(SOURCES) $(VENV)/.installed
	VIRTUAL_ENV=$(abspath $(VENV)) PATH="$(abspath .tools/bin):$$PATH" \
		$(RUN)/maturin develop --release --uv
	touch $@
