# Every target does its own set-up. It needs Python 3.10+ and Rust 1.88+.

PYTHON ?= python3
VENV ?= .venv
OLDEST_TORCH := torch==2.6.0
UV := .tools/bin/uv
RUN := $(VENV)/bin
SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
NATIVE := python/dcpfast/_native.abi3.so
COMMANDS := $(or $(CARGO_TARGET_DIR),target)/release/dcpfast

.PHONY: build test test-rust test-python test-model test-integrations test-compat test-package
.PHONY: lint format bench demo demo-gpt2

build: $(NATIVE) $(COMMANDS)

test: test-rust test-python

test-rust:
	cargo test --locked

test-python: build
	$(RUN)/pytest -n 2 $(ARGS)

test-model: build
	$(UV) pip install --quiet --python $(VENV) --group demo
	DCPFAST_MODEL=distilbert/distilgpt2 $(RUN)/pytest tests/tools/test_real_model.py

test-integrations: build
	tests/integrations/run.sh $(ARGS)

test-compat: build .venv-oldest/.installed
	PYTHONPATH=python .venv-oldest/bin/pytest -n 2 $(ARGS)
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; export PYTHONPATH=python:tests; \
	$(RUN)/python tests/compat/exchange.py write $$folder/newest; \
	.venv-oldest/bin/python tests/compat/exchange.py write $$folder/oldest; \
	$(RUN)/python tests/compat/exchange.py check $$folder/oldest; \
	.venv-oldest/bin/python tests/compat/exchange.py check $$folder/newest

test-package: build
	tests/package.sh $(OLDEST_TORCH)

lint: build
	$(RUN)/ruff check
	$(RUN)/ruff format --check
	$(RUN)/mypy
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(RUN)/python) cargo clippy --locked --workspace --all-targets -- -D warnings

format: $(VENV)/.installed
	$(RUN)/ruff check --fix-only
	$(RUN)/ruff format
	cargo fmt --all

bench: build
	$(RUN)/python benches/throughput.py $(ARGS)

demo: build
	$(RUN)/python examples/demo.py $(ARGS)

demo-gpt2: build
	$(UV) pip install --quiet --python $(VENV) --group demo
	$(RUN)/python examples/demo.py --model distilbert/distilgpt2 $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --python $(VENV) -r pyproject.toml --group dev
	touch $@

.venv-oldest/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest $(OLDEST_TORCH) --group test
	touch $@

$(COMMANDS): $(SOURCES)
	cargo build --locked --release
	touch $@

$(NATIVE): $(SOURCES) $(VENV)/.installed
	VIRTUAL_ENV=$(abspath $(VENV)) PATH="$(abspath .tools/bin):$$PATH" \
		$(RUN)/maturin develop --release --uv
	touch $@
