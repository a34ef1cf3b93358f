# Not yet 3.15, for which onnxruntime has no build
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo docs test

demo: .venv/.installed
	$(BIN)/python examples/demo.py

docs: .venv/.installed
	$(BIN)/python benchmarks/write_docs.py

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal

.venv/.installed: setup.cfg constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
