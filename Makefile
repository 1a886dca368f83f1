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
# SCAN is a real CT as .nii.gz, and STEPS picks from those in bench/gpu/__main__.py.
gpu-check:
	@link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/ctprep" && \
	PYTHONPATH="$$link$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m bench.gpu $(STEPS) $(if $(SCAN),--scan "$(SCAN)")
