PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := .venv/lowest

.PHONY: install demo test test-lowest lint results

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/cwbench run --method all --task shapes --results demo-results > /dev/null
	$(BIN)/cwbench leaderboard --results demo-results

# Most of the tests' tensors are tiny, so two processes of one thread beat one of two.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Every dependency at the minimum that pyproject.toml declares, in an environment of its own.
$(LOWEST)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(LOWEST)
	sed -n 's/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile -c $(LOWEST)/pins.txt --editable ".[test]"
	touch $@

test-lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest

results: install
	$(BIN)/python docs/refresh.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
