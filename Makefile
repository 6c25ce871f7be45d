# Each target first sets up what it needs, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install study test test-tl4 lint benchmark

install: .venv/installed

study: install
	$(BIN)/mechmask study --out runs/study

test: install
	$(BIN)/python -m pytest -q

# TransformerLens 4 has the same dependencies as 3.9, so it is laid over the same environment.
test-tl4: install .venv/tl4
	PYTHONPATH=.venv/tl4 $(BIN)/python -c "from mechmask.lens import hooked; assert not hooked.EXISTS"
	PYTHONPATH=.venv/tl4 $(BIN)/python -m pytest -q -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[hooked,dev]"
	touch $@

.venv/tl4: .venv/installed
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $@ transformer-lens==4.5.0
	touch $@
