PYTHON ?= python3
BIN := .venv/bin
LATEST_PYTHON ?= python3.13
PINS := requirements/constraints.txt
# tests/sharing.py groups and orders the files.
PARALLEL := -n 2 --dist loadfile --no-loadscope-reorder
# Named, or each process would rewrite the assertions of every package that has a plugin.
PARALLEL += --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest

.PHONY: docs demo test test-quick test-merlin test-latest test-installs test-gpu test-wheel lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

# Compiled beforehand, or under PYTHONDONTWRITEBYTECODE each new process would compile the package.
test: .venv/.dev
	$(BIN)/python -m compileall -q merlin tests
	$(BIN)/pytest $(PARALLEL)

# Leaves out the tests that need a framework, a server or several processes.
test-quick: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m "not heavy"

test-gpu: .venv/.dev
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -m gpu -rs

# merlin-core on the oldest stack that we support. The import keeps a broken install from passing
# by skipping, and two versions of numba would overwrite each other's cache.
test-merlin: .venv-merlin/.ready
	.venv-merlin/bin/python -W ignore -c "import merlin.io, merlin.dag"
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-merlin/numba .venv-merlin/bin/pytest -m "not heavy"

# The newest release of every library, in an environment that is made afresh. Without the pins,
# pip would search for minutes, so uv installs them. TorchRec is left out: its kernels load only
# beside the PyTorch that they were built for, which is seldom the newest.
test-latest:
	$(LATEST_PYTHON) -m venv --clear .venv-latest
	.venv-latest/bin/pip install uv
	.venv-latest/bin/uv pip install -p .venv-latest -e ".[dev]"
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-latest/numba .venv-latest/bin/pytest $(PARALLEL) --deprecations

test-installs: .venv/.dev
	$(BIN)/pip install uv
	$(BIN)/python .ci/resolve-installs.py

test-wheel: .venv/.dev
	bash .ci/test-wheel

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build

bench: .venv/.dev .venv-peer/.ready
	$(BIN)/pip install -c $(PINS) vortex-data
	$(BIN)/python -m benchmarks.compare --merlin-python .venv-peer/bin/python $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/.demo: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/pip install -c $(PINS) -e ".[torch,events]"
	touch $@

# TorchRec's own requirements would bring in a CUDA build of its kernels.
.venv/.dev: pyproject.toml $(PINS) requirements/torchrec.txt | $(BIN)/python
	$(BIN)/pip install -c $(PINS) -e ".[dev]"
	$(BIN)/pip install --no-deps -r requirements/torchrec.txt
	touch $@

.venv-merlin/.ready: requirements/merlin.txt pyproject.toml
	python3.11 -m venv .venv-merlin
	.venv-merlin/bin/pip install -r requirements/merlin.txt
	.venv-merlin/bin/pip install --no-deps merlin-core==23.8.0 -e .
	touch $@

# NVIDIA's loader owns files under merlin/loader too, so it gets an environment without ours.
.venv-peer/.ready: requirements/merlin.txt
	python3.11 -m venv .venv-peer
	.venv-peer/bin/pip install -r requirements/merlin.txt $$(grep ^torch== $(PINS))
	.venv-peer/bin/pip install --no-deps merlin-core==23.8.0 merlin-dataloader==23.8.0
	touch $@
