# Every target does its own set-up. It needs Python 3.10+ and Rust 1.88+.

PYTHON ?= python3
VENV ?= .venv
OLDEST_TORCH := torch==2.6.0
# Python 3.10 from the PATH or from pyenv; failing that, the default one.
OLDEST_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' \
	2>/dev/null || echo $(PYTHON))
# The same for the Python that the GPU kit is packed for, and that Megatron-Core needs.
KIT_VERSION ?= 3.12
KIT_PYTHON ?= $(shell PYENV_VERSION=$(KIT_VERSION) python$(KIT_VERSION) -c \
	'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))
KIT_TORCH := 'torch==2.11.*'
KIT := gpu-kit
NVRX := 'nvidia-resiliency-ext~=0.7.1'
GLIBC := 2.28
MANYLINUX := manylinux_$(subst .,_,$(GLIBC))
WHEEL := dist/dcpfast-*-abi3-$(MANYLINUX)_*.whl
UV := .tools/bin/uv
RUN := $(VENV)/bin
SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
NATIVE := python/dcpfast/_native.abi3.so
INTEGRATIONS := $(foreach name,frameworks composer libraries,.venv-$(name)/.installed)
SERVERS := .servers
STORES := .venv-stores/.installed $(SERVERS)/.installed
TARGET := $(or $(CARGO_TARGET_DIR),target)
COMMANDS := $(TARGET)/release/dcpfast

.PHONY: build test test-rust test-python test-model test-integrations test-compat test-package
.PHONY: test-matrix test-architectures soak lint format bench demo demo-gpt2
.PHONY: wheel gpu gpu-kit test-gpu-kit test-waits test-stores soak-nodes

build: $(NATIVE) $(COMMANDS)

# Zig links against an old glibc, whatever this machine has. Its flags differ from those of the
# other builds, so in their directory each would undo the other's work.
wheel: .tools/.wheel
	rm -f $(WHEEL)
	PATH="$(abspath .tools/bin):$$PATH" maturin build --quiet --release --locked --zig \
		--compatibility $(MANYLINUX) --target-dir $(TARGET)/wheel --out dist

test: test-rust test-python

test-rust:
	cargo test --locked

# The simulated device changes torch for good, so its tests have processes of their own. ARGS that
# name a path run just that. A filter may leave either run with no tests (status 5), but not both.
test-python: build
ifneq ($(filter tests tests/%,$(ARGS)),)
	$(RUN)/pytest -n 2 $(ARGS)
else
	$(RUN)/pytest -n 2 $(ARGS); first=$$?; $(RUN)/pytest -n 2 tests/devices $(ARGS); \
		case $$first$$? in 00 $(if $(ARGS),| 05 | 50)) ;; *) exit 1 ;; esac
endif

test-waits: build
	PYTHONPATH=tests $(RUN)/python tests/devices/remove_each_wait.py $(ARGS)

test-model: build .venv-libraries/.installed
	DCPFAST_MODELS=1 PYTHONPATH=python .venv-libraries/bin/pytest tests/tools/test_real_model.py $(ARGS)

test-integrations: build $(INTEGRATIONS) .venv-megatron/.installed
	tests/integrations/run.sh $(ARGS)

# The tests start and stop the server themselves.
test-stores: build $(STORES)
	PYTHONPATH=python .venv-stores/bin/pytest -n 2 \
		$(if $(filter tests/%,$(ARGS)),,tests/stores) $(ARGS)

test-matrix: build .venv-libraries/.installed
	DCPFAST_ALL_CELLS=1 PYTHONPATH=python .venv-libraries/bin/pytest -n auto \
		tests/integrations/libraries/test_matrix.py $(ARGS)

test-architectures: build .venv-libraries/.installed
	DCPFAST_ALL_ARCHITECTURES=1 PYTHONPATH=python .venv-libraries/bin/pytest -n auto -rx \
		tests/integrations/libraries/test_architectures.py $(ARGS)

soak: build
	PYTHONPATH=tests $(RUN)/python tools/soak/run.py $(ARGS)

# It mounts file systems and makes network namespaces, so it needs the superuser.
soak-nodes: build
	PYTHONPATH=tests unshare --net --mount $(RUN)/python tools/soak/nodes.py $(ARGS)

# The abi3 wheel that users get is what the oldest Python installs.
test-compat: export PYTHONPATH = tests
test-compat: build wheel .venv-oldest/.installed
	rm -rf target/compat
	mkdir -p target/compat
	$(UV) pip install --quiet --python .venv-oldest --reinstall --no-deps $(WHEEL)
	.venv-oldest/bin/pytest -n 2 $(ARGS)
	$(RUN)/python tests/compat/exchange.py write target/compat/newest
	.venv-oldest/bin/python tests/compat/exchange.py write target/compat/oldest
	$(RUN)/python tests/compat/exchange.py check target/compat/oldest
	.venv-oldest/bin/python tests/compat/exchange.py check target/compat/newest

test-package: wheel
	tests/package.sh $(OLDEST_PYTHON) $(OLDEST_TORCH) $(GLIBC) $(WHEEL)

# GPU_PYTHON names a Python that has torch. With no Rust nothing is set up: it takes the kit that is
# there, and by default the machine's Python.
ifneq ($(shell command -v cargo 2>/dev/null),)
gpu: gpu-kit $(if $(GPU_PYTHON),,$(VENV)/.installed)
	$(or $(GPU_PYTHON),$(RUN)/python) $(KIT)/run.py $(ARGS)
else
gpu:
	@test -f $(KIT)/run.py || { echo "no Rust, and no kit: run 'make gpu-kit' elsewhere"; exit 1; }
	$(or $(GPU_PYTHON),$(PYTHON)) $(KIT)/run.py $(ARGS)
endif

gpu-kit: wheel
	.tools/bin/python tools/gpu_kit/pack.py --python $(KIT_VERSION) --glibc $(GLIBC) $(WHEEL) $(KIT)

test-gpu-kit: wheel
	tools/gpu_kit/rehearse.sh $(KIT_PYTHON) $(KIT_TORCH) $(GLIBC) $(WHEEL) $(ARGS)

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

bench: build $(STORES) $(foreach name,libraries frameworks megatron,.venv-$(name)/.installed)
	@$(RUN)/python benches/run.py $(ARGS)

demo: build
	$(RUN)/python examples/demo.py $(ARGS)

demo-gpt2: build
	$(UV) pip install --quiet --python $(VENV) --group demo
	$(RUN)/python examples/demo.py --model distilbert/distilgpt2 $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.tools/.wheel: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .tools --group wheel
	touch $@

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

# NVRx's wheel asks for glibc 2.39 for the sake of one optional module. Its checkpointing needs none
# of the servers that it depends on.
.venv-megatron/.installed: tests/integrations/megatron.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(KIT_PYTHON) .venv-megatron
	$(UV) pip install --quiet --compile-bytecode --python .venv-megatron -r $< --group test
	$(UV) pip install --quiet --python .venv-megatron --no-deps $(NVRX) \
		--python-platform $(shell uname -m)-manylinux_2_39
	touch $@

.venv-stores/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-stores
	$(UV) pip install --quiet --compile-bytecode --python .venv-stores -r pyproject.toml --group stores
	touch $@

$(SERVERS)/.installed:
	@command -v micromamba >/dev/null || { echo "micromamba is not on the PATH." \
		"It is needed to install SeaweedFS and rclone from conda-forge."; exit 1; }
	rm -rf $(SERVERS)
	micromamba create --quiet --yes --prefix $(abspath $(SERVERS)) \
		--override-channels --channel conda-forge seaweedfs rclone libfuse3
	touch $@

$(COMMANDS): $(SOURCES)
	cargo build --locked --release
	touch $@

$(NATIVE): $(SOURCES) $(VENV)/.installed
	VIRTUAL_ENV=$(abspath $(VENV)) PATH="$(abspath .tools/bin):$$PATH" \
		$(RUN)/maturin develop --release --uv
	touch $@
