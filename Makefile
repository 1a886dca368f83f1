PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench gpu-check

.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e "$(if $(filter core,$*),.,.[$*])"
	touch $@

demo: .venv/core.installed
	$(BIN)/ctprep demo

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python kernels storage engine jobs
	$(BIN)/pytest -q -n 2 --dist worksteal

bench: .venv/bench.installed
	$(BIN)/python -m bench $(SUITES)

# Installs nothing: it uses $(PYTHON) as it is, and finds the sources through a temporary link named ctprep.
gpu-check:
	@link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/ctprep" && set -ex && \
	export PYTHONPATH="$$link$${PYTHONPATH:+:$$PYTHONPATH}" CTPREP_TEST_DEVICE=cuda && \
	$(PYTHON) -m pytest -q tests/kernels && \
	$(PYTHON) -m bench.gpu && \
	{ $(PYTHON) -c "import dask_cuda" || { echo 'The kernels pass. The cohort check needs: pip install ".[cu13]"'; exit 1; }; } && \
	$(PYTHON) -m pytest -q tests/test_cuda_cohort.py && \
	$(PYTHON) -m bench.gpu_cohort
