PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
JOB_TESTS := tests/e2e $(wildcard tests/contract/test_sandbox_*.py)
ENVIRONMENTS := .venv/.dev .venv/tensorflow/.ready .venv/mxnet/.ready .venv/torchao/.ready

# Compiling every installed module takes minutes. Python compiles the few that are used, and must be free to keep them.
# A sandboxed job keeps nothing, so the tests' largest imports are made once beforehand. Some fail on an old torch.
PIP := $(BIN)/pip install -q --no-compile
# The tests' packages take pip minutes to install. uv does not read pip's settings.
UV := $(BIN)/uv pip install -q $(addprefix --find-links ,$(PIP_FIND_LINKS))
# Linux may share the cores out by session, and then `nice` alone does nothing.
YIELDING := setsid --wait sh -c '(echo 19 > /proc/self/autogroup) 2> /dev/null; exec nice -n 19 "$$@"' sh
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test job-tests other-tests quick coverage snapshots lint docs

demo: .venv/.demo
	$(BIN)/ampdoctor demo

# Side by side, since one install alone would leave a core idle.
test:
	$(MAKE) --jobs=2 $(ENVIRONMENTS)
	$(MAKE) --jobs=2 job-tests other-tests

job-tests: $(ENVIRONMENTS)
	$(BIN)/pytest -n 2 --dist worksteal -q --durations=12 $(JOB_TESTS)

# In the time that the jobs spend waiting, and so without disturbing their timings. Types are checked against the
# default torch alone.
other-tests: $(ENVIRONMENTS)
	$(if $(filter file,$(origin TORCH)),$(YIELDING) $(MAKE) lint)
	$(YIELDING) $(BIN)/pytest -q $(addprefix --ignore=,$(JOB_TESTS))

quick: lint
	$(BIN)/pytest -n 2 -q tests/unit tests/recordings

coverage: $(ENVIRONMENTS)
	$(BIN)/pytest -n 2 -q --cov --cov-report=term:skip-covered

snapshots: .venv/.dev
	WRITE_SNAPSHOTS=1 $(BIN)/pytest -q tests/recordings/test_snapshots.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.demo
	$(BIN)/python -m ampdoctor.rules.manual docs
	$(BIN)/python benchmarks/figures.py

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH) -e .
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(PIP) uv

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(UV) --python .venv $(TORCH) -e ".[dev]"
	$(BIN)/python -c "import accelerate, lightning, torch._inductor.compile_fx, transformers.trainer" & \
	$(BIN)/python -m compileall -q src; $(BIN)/python -c "import mlflow, wandb"; \
	KERAS_BACKEND=jax $(BIN)/python -c "import equinox, flax.linen, keras, optax"; wait
	touch .venv/.demo $@

# Apart, since transformers would import TensorFlow wherever it finds it, and MXNet needs an old numpy.
.venv/tensorflow/.ready: | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV) --python $(@D) tensorflow-cpu
	$(@D)/bin/python -c "import keras, tensorflow"
	touch $@

.venv/mxnet/.ready: | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV) --python $(@D) mxnet==1.9.1 numpy==1.23.5
	$(@D)/bin/python -c "import mxnet"
	touch $@

# Apart too, since transformers would import it.
.venv/torchao/.ready: | $(BIN)/uv
	$(UV) --python .venv --target $(@D) --no-deps torchao
	touch $@
