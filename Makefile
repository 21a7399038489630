# Each target makes the virtual environment, and installs what it needs, if that is yet to do.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= requirements/constraints.txt

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c $(CONSTRAINTS)
BENCHMARKS ?= adamw breadth many_tables overhead ema next_item footprint optimizers state_bits sweep trace \
	qat qat_vit qat_text convert export distributed dynamic offload drop_in checkpoints checkpoints_live gpu

.PHONY: test quick lint demo bench soak docs dist

# Two workers of one thread each. Tests that are about threads set their own count.
test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/tables tests/optim/test_same_as_dense.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

bench: $(VENV)/.bench
	@set -e; for name in $(BENCHMARKS); do printf "\n## %s\n" $$name; $(BIN)/python -m benchmarks.$$name; done

soak: $(VENV)/.dev
	LEANSTEP_STRESS_RUNS=1000 LEANSTEP_SAMPLES=0 $(BIN)/python -m pytest -s tests/tables/test_every_operator.py tests/soak.py tests/soak_kills.py tests/test_combinations.py tests/test_stress.py tests/test_stress_tables.py

docs: $(VENV)/.dev
	$(BIN)/python -m mkdocs build

dist: $(VENV)/.dev
	$(BIN)/python -m tools.check_install

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "leanstep needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.examples: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) -e ".[examples]"
	@touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) requirements/dev.txt requirements/dev-no-deps.txt | $(BIN)/python
	$(INSTALL) -e ".[examples,onnx,testing]" -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/dev-no-deps.txt
	@touch $@

# The peers would pull in another build of torch. They are published for Linux only.
$(VENV)/.bench: $(VENV)/.dev requirements/bench-no-deps.txt
	$(INSTALL) scikit-image
	-$(INSTALL) --no-deps -r requirements/bench-no-deps.txt
	@touch $@
