# Each target makes the virtual environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
QUICK := smoke or not (integration or slow)
OWN_TARGET := docs or cluster

.PHONY: train test test-integration test-docs test-cluster test-oldest lint speed learning

train: $(VENV)/installed
	$(BIN)/krp train CartPole-v1

test: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m "$(QUICK)"

test-integration: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not ($(QUICK) or $(OWN_TARGET))"

test-docs: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m docs

test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m cluster -rsfE

# The tests that lean most on other libraries. For all of them: make test-oldest OLDEST_TESTS=tests
OLDEST_TESTS ?= $(addprefix tests/,integration/test_tf_agents.py integration/test_released.py \
	agents/test_export.py callbacks/test_keras_habits.py envs/test_envs.py envs/test_spaces.py \
	networks/test_translation.py compat/test_keras_rl.py test_extend.py learner/native/test_ops.py)

test-oldest: $(VENV)-oldest/installed
	$(VENV)-oldest/bin/python -c 'import tf_agents' 2>/dev/null
	$(VENV)-oldest/bin/pytest $(IN_PARALLEL) -m "not ($(OWN_TARGET))" $(OLDEST_TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks.speed

learning: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks.learning

$(VENV)/installed: setup.cfg
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)-oldest/installed: setup.cfg .ci/oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[dev]' --requirement .ci/oldest.txt
	$(@D)/bin/pip install --quiet --no-deps tf-agents==0.19.0
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
