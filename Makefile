# Each target makes the virtual environment first, if it is missing or out of date.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
QUICK := smoke or not (integration or slow)
OWN_TARGET := docs or cluster or wine

.PHONY: train test test-integration test-docs test-cluster test-oldest test-colab test-windows lint speed learning

train test:
	$(PYTHON) quickstart.py $@ --venv $(VENV)

test-integration: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not ($(QUICK) or $(OWN_TARGET))"

test-docs: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m docs

test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m cluster -rsfE

# The tests that lean most on other libraries. For all of them: make test-oldest OLDEST_TESTS=tests
OLDEST_TESTS ?= $(addprefix tests/,integration/test_tf_agents.py integration/test_released.py \
	agents/test_export.py callbacks/test_keras_habits.py envs/test_envs.py envs/test_spaces.py \
	networks/test_translation.py compat/test_keras_rl.py test_extend.py learner/native/test_ops.py \
	algorithms/test_d3qn.py envs/test_vector.py handwritten)

test-oldest: $(VENV)-oldest/installed
	$(VENV)-oldest/bin/python -c 'import tf_agents' 2>/dev/null
	$(VENV)-oldest/bin/pytest $(IN_PARALLEL) -m "not ($(OWN_TARGET))" $(OLDEST_TESTS)

COLAB_TESTS ?= $(addprefix tests/,integration/test_readme.py agents/test_export.py \
	envs/test_envs.py learner/test_devices.py learner/test_block_graph.py handwritten \
	compat/test_pylessons.py::test_loop_written_for_gymnasium_gets_its_api_and_the_inherited_loop_the_old_one)

test-colab: $(VENV)-colab/installed
	$(VENV)-colab/bin/pytest $(IN_PARALLEL) -m "not (slow or $(OWN_TARGET))" $(COLAB_TESTS)

# The Windows builds under Wine: a script in a console, and then a part of the usual tests.
# For all the quick ones: make test-windows WINDOWS_TESTS=tests. Jupyter does not import under Wine.
WINDOWS_TESTS ?= $(addprefix tests/,io learner/native/test_program.py learner/test_threads.py \
	agents/test_saving_and_loading.py)

test-windows: $(VENV)-windows/installed
	KRP_WINDOWS_PYTHON=$(abspath $(VENV)-windows) $(BIN)/pytest $(IN_PARALLEL) -m wine
	.ci/wine-python $(VENV)-windows -m pytest $(IN_PARALLEL) -p no:cacheprovider -m "$(QUICK)" \
		--ignore tests/integration/test_notebooks.py \
		$(WINDOWS_TESTS) </dev/null 2>&1 | cat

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
	$(PYTHON) quickstart.py install --venv $(VENV)

$(VENV)-oldest/installed: setup.cfg .ci/oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[dev]' --requirement .ci/oldest.txt
	$(@D)/bin/pip install --quiet --no-deps tf-agents==0.19.0
	@touch $@

$(VENV)-colab/installed: setup.cfg .ci/colab.txt $(VENV)/installed-dev
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.13
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable '.[dev]' --requirement .ci/colab.txt
	@touch $@

$(VENV)-windows/installed: setup.cfg $(VENV)/installed-dev
	rm -rf $(@D)
	micromamba create --quiet --yes --platform win-64 --prefix $(abspath $(@D))/python \
		--channel conda-forge python=3.12
	rm $(@D)/python/DLLs/_wmi.pyd  # It calls a function that Wine 8 lacks.
	$(BIN)/uv pip install --quiet --target $(@D)/python/Lib/site-packages --python-version 3.12 \
		--python-platform x86_64-pc-windows-msvc 'tensorflow>=2.22' --editable '.[dev]'
	.ci/wine-python $(@D) -c 'import keras_rl_parallel' </dev/null 2>&1 | cat
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
