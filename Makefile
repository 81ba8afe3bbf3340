# Needs only Python 3.10 or later, and make. Everything is installed under .venv/.
PYTHON ?= python3
CHANNEL ?= conda-forge
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --root-user-action=ignore
export PYTHONNOUSERSITE := 1
# conda packages come without bytecode, and compiling torch anew would slow every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env demo test lint
env: .venv/.installed

demo: env
	$(BIN)/qd4v demo

# The tests' networks are too small to use several threads, so each core takes its own tests.
test: env
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# mypy finds packages by folder name, so it is shown tools/ under its installed name.
lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/mypy && ln -sfn ../../tools build/mypy/qd4v_tools
	MYPYPATH=build/mypy $(BIN)/mypy -p qd4v_pretrain -p qd4v_dense -p qd4v_tools

.venv/.created: env/conda.txt
	$(PYTHON) -m venv --clear .venv-bootstrap
	.venv-bootstrap/bin/python -m pip install --quiet py-rattler==0.30.0
	.venv-bootstrap/bin/python env/create.py .venv env/conda.txt --channel $(CHANNEL)
	rm -r .venv-bootstrap
	echo 'export PATH="$(CURDIR)/$(BIN):$$PATH"' > $(BIN)/activate
	touch $@

.venv/.installed: .venv/.created env/pip.txt env/frameworks.txt pyproject.toml setup.py
	$(PIP) -r env/pip.txt --no-warn-conflicts
	$(PIP) -r env/frameworks.txt --no-deps
	$(PIP) -e .
	touch $@
