# make repro [PROFILE=name]       run the pipeline
# make fetch [PROFILE=name]       download its inputs; DETECT=1 also runs object detection
# make publish [PROFILE=name]     copy its predictions and metrics to results/
#   With DRY=1, repro lists the stale stages and checks their inputs, without downloading.
#   Both repro and publish take SEED=n and METHOD=name, to select runs.
# make params PROFILE=name        write its settings into params.yaml, for plain `dvc repro`
# make keep [PROFILE=name]        after an upgrade, keep a finished run instead of retraining
# make tables [PROFILE=name]      rebuild the tables and figures in results/ from the predictions
# make story                      copy the executed notebooks to story/
# make sweep SET=key=a,b [PROFILE=name]   run it with each value, and compare validation metrics
# make gpu-check [PROFILE=name]   test this machine's GPUs, without downloading
# make bench [PROFILE=name]     time an iteration against stock and tuned baselines
# make test, make test-all        run the quick tests; run all tests
# make lint                       run ruff, mypy and import-linter
# make lock                       pin requirements.txt from pyproject.toml

PYTHON ?= $(or $(shell command -v python3.15),python3)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
CHECK_VERSION := import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or newer is \
	required, and this is " + sys.version.split()[0] + ". Set PYTHON: make PYTHON=/path/to/python3.15")
# Each dataset in this directory, if it exists, is symlinked into data/.
DATASETS ?= ../shared/data
DATASET_DIRECTORY := $(patsubst ~/%,$(HOME)/%,$(DATASETS))
# Two processes with a thread each: the tiny models gain nothing from a second thread.
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2 --dist loadgroup
DRY_RUN_FLAG := $(if $(filter-out 0,$(DRY)),--dry)
export PATH := $(BIN):$(PATH)

.PHONY: sweep gpu-check repro keep params fetch publish tables story bench test test-all lint lock install links in-place

# With `exec`, the SIGTERM that make forwards reaches Python instead of a shell.
repro keep params publish tables story: $(INSTALLED) | links
	@exec "$(BIN)/python" -m s3msd.tasks $@ $(PROFILE) $(SEED:%=--seed %) $(METHOD:%=--method %) $(DRY_RUN_FLAG)

fetch: $(INSTALLED) | links
	@exec "$(BIN)/python" -m s3msd.tasks fetch $(PROFILE) $(if $(filter-out 0,$(DETECT)),--detect) $(DRY_RUN_FLAG)

# SET goes through the environment, so that the shell never reads its values.
sweep: export SETTINGS := $(value SET)
sweep: $(INSTALLED) | links
	@exec "$(BIN)/python" -m s3msd.tasks sweep $(PROFILE) --set "$$SETTINGS" $(DRY_RUN_FLAG)

gpu-check: $(INSTALLED)
	@exec "$(BIN)/python" -m s3msd.gpu_check $(PROFILE) $(if $(POSTS),--posts $(POSTS))

bench: $(INSTALLED)
	"$(BIN)/python" benchmarks/iteration.py $(PROFILE)

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

lock: $(INSTALLED)
	"$(BIN)/uv" pip compile --quiet --universal --python-version 3.15 --no-annotate --no-header \
		--group dev --extra demo --extra tensorboard --output-file requirements.txt pyproject.toml

install: $(INSTALLED)

links:
	@test -d "$(DATASET_DIRECTORY)" -o "$(origin DATASETS)" = file || { echo "DATASETS: $(DATASET_DIRECTORY) is not a directory."; exit 1; }
	@for set in "$(DATASET_DIRECTORY)"/*/; do link="data/$$(basename "$$set")"; \
		test ! -d "$$set" -o -e "$$link" || ln -sfn "$$(cd "$$set" && pwd)" "$$link" || \
		echo "This file system has no symlinks. To use $$set, copy it to $$link."; done

# A virtual environment stores its absolute path, so a moved or copied one runs the original's code.
in-place:
	@test ! -f "$(BIN)/activate" || (. "$(BIN)/activate" && test "$$VIRTUAL_ENV" -ef "$(VENV)") || \
		{ echo "$(VENV) was created in another directory. Delete it, and run this again."; exit 1; }

# An environment with an older Python is replaced. Only a virtual environment is ever cleared.
$(INSTALLED): requirements.txt pyproject.toml | in-place
	@"$(BIN)/python" -c '$(CHECK_VERSION)' 2>/dev/null && test -x "$(BIN)/pip" || { \
		$(PYTHON) -c '$(CHECK_VERSION)' || exit 1; \
		$(PYTHON) -m venv $$(test -f "$(VENV)/pyvenv.cfg" && echo --clear) "$(VENV)" || { echo "If \
		this file system has no symlinks, use another: make VENV=/other/directory"; exit 1; }; }
	"$(BIN)/python" -m pip install --quiet --constraint requirements.txt uv
	"$(BIN)/uv" pip install --python "$(BIN)/python" --compile-bytecode --no-deps \
		--requirements requirements.txt --editable .
	"$(BIN)/python" -m s3msd.pipeline.git_filter
	touch "$@"
