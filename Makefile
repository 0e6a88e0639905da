PYTHON ?= python$(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
# The tests' networks are too small to share among threads.
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n auto --maxprocesses 4 --dist loadgroup \
	--no-loadscope-reorder
READY := .venv/.installed

# DVC's stages call `python`, which must be this environment's.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
export MLFLOW_DISABLE_TELEMETRY := true
export DO_NOT_TRACK := 1

.PHONY: install demo test test-slow lint bench bench-commands bench-accuracy gpu-checks

install: $(READY)

# pip would compile on one core, test suites included. Some packages hold invalid source files.
$(READY): pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	"$(BIN)/python" -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	"$(BIN)/ddb" link
	touch $@

demo: $(READY)
	"$(BIN)/dvc" repro

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

# make bench ARGUMENTS="--baseline CHECKOUT" also times another checkout's pipeline
bench: $(READY)
	"$(BIN)/python" -m benchmarks
	"$(BIN)/python" -m benchmarks.predict
	"$(BIN)/python" -m benchmarks.pipeline_overhead $(ARGUMENTS)

bench-commands: $(READY)
	"$(BIN)/python" -m benchmarks.commands
	"$(BIN)/python" -m benchmarks.large_image
	"$(BIN)/python" -m benchmarks.large_scene
	"$(BIN)/python" -m benchmarks.frames

# make bench-accuracy DATA=DIR ARGUMENTS="--preset gpu"
bench-accuracy: $(READY)
	"$(BIN)/python" -m benchmarks.accuracy --data "$(DATA)" $(ARGUMENTS)

# Installs nothing. make gpu-checks ARGUMENTS="correctness"
gpu-checks:
	python -m benchmarks.gpu_checks $(ARGUMENTS)
