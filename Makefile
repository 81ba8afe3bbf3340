# Needs only Python 3.10 or later, and make. Everything is installed under .venv/; with CUDA=1,
# for a GPU, under .venv-cuda/; and with STACK=upstream, which is OpenMMLab's last release on an
# old torch, under .venv-upstream/.
PYTHON ?= python3
CHANNEL ?= conda-forge
CUDA :=
STACK ?= $(if $(filter-out 0,$(CUDA)),cuda,current)
ENV := .venv$(if $(filter-out current,$(STACK)),-$(STACK))
BIN := $(ENV)/bin
PIP := $(BIN)/python -m pip install --quiet --root-user-action=ignore
# SLOW=1 adds the slow tests. The upstream stack runs only the two plugins' tests.
# LENGTHY=1 runs only those that `make test` leaves to .ci/run, most of which run whole commands.
# MARKER=name runs only those with that marker. QD4V_PRECISION=float32 or bfloat16 forces one.
SLOW :=
MARKER :=
LENGTHY :=
ALL := $(filter-out 0,$(SLOW))
BY_LENGTH := $(if $(ALL),(slow or not slow),not slow and $(if $(LENGTHY),,not) lengthy)
PLUGINS := tests/dense/seg tests/dense/det tests/dense/pixels/task \
	$(patsubst %,tests/tools/test_%.py,published_seg evaluate export predict prune scale \
	$(if $(ALL),train_seg seg_sgd default_segmenter))
TESTS ?= $(if $(filter upstream,$(STACK)),$(PLUGINS))
export PYTHONNOUSERSITE := 1
# conda's packages come without bytecode, and compiling torch anew would slow every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env demo test lint installs
env: $(ENV)/.installed

demo: env
	$(BIN)/qd4v demo

# The tests' networks are too small to use several threads, so each core takes its own tests.
test: env
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal \
		-m "$(BY_LENGTH)$(if $(MARKER), and $(MARKER))" $(TESTS)

# mypy finds packages by folder name, so it is shown tools/ under its installed name.
lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/mypy && ln -sfn ../../tools build/mypy/qd4v_tools
	MYPYPATH=build/mypy:benchmarks $(BIN)/mypy -p qd4v -p qd4v_core -p qd4v_pretrain -p qd4v_dense \
		-p qd4v_tools -p study -p peers $(patsubst benchmarks/%.py,-m %,$(wildcard benchmarks/[a-z]*.py))

installs: env
	$(BIN)/python env/try_installs.py $(INSTALLS)

NEEDS := || { echo "Building $(ENV)/ failed. It needs a network that reaches PyPI and conda-forge," \
	"once. Connect, or see docs/install.md for mirrors, and run make again." >&2; exit 1; }

$(ENV)/.created: env/$(STACK)/conda.txt
	@echo "Building $(ENV)/, which takes a few minutes."
	$(PYTHON) -m venv --clear $(ENV)-bootstrap
	@$(ENV)-bootstrap/bin/python -m pip install --quiet py-rattler==0.30.0 $(NEEDS)
	@$(ENV)-bootstrap/bin/python env/create.py $(ENV) $< --channel $(CHANNEL) $(NEEDS)
	rm -r $(ENV)-bootstrap
	echo 'export PATH="$(CURDIR)/$(BIN):$$PATH"' > $(BIN)/activate
	touch $@

$(ENV)/.installed: $(ENV)/.created env/$(STACK)/pip.txt env/$(STACK)/frameworks.txt pyproject.toml setup.py
	@$(PIP) -r env/$(STACK)/pip.txt --no-warn-conflicts $(NEEDS)
	@$(PIP) -r env/$(STACK)/frameworks.txt --no-deps $(NEEDS)
	$(PIP) -e .
	touch $@
