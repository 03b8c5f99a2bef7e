MODEL ?= HuggingFaceTB/SmolLM2-135M
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNTIMES ?= $(VENV)-runtimes
OUTPUT := out/$(notdir $(patsubst %/,%,$(MODEL)))
GPTQMODEL := gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 pypcre==0.6.4 \
	threadpoolctl==3.8.0 tokenicer==0.0.14

.PHONY: run test test-runtimes test-oldest lint bench

run: $(VENV)/.run
	$(BIN)/qconvert quantize "$(MODEL)" -o "$(OUTPUT)" --overwrite
	$(BIN)/qconvert verify "$(OUTPUT)" "$(MODEL)"

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Loads converted models through the runtimes' own loaders, which run in an environment of their own.
test-runtimes: $(VENV)/.dev $(RUNTIMES)/.installed
	OMP_NUM_THREADS=1 QCONVERT_RUNTIMES_VENV=$(RUNTIMES) $(BIN)/pytest --numprocesses 2 --dist loadgroup tests/runtimes

# The oldest releases that pyproject.toml admits, in an environment of their own. This torch is several GB.
test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.dev
	$(VENV)-oldest/bin/pip install --quiet torch==2.11.0 triton==3.6.0 transformers==5.17.0
	$(MAKE) VENV=$(VENV)-oldest test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

# Peers whose own requirements clash with ours, or would pull in far more than is used, come without them.
# gptqmodel goes in a folder of its own, since peft would import it, and it patches transformers and Triton.
$(VENV)/.dev: $(VENV)/.run
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps autoawq==0.2.7.post3 comfy-kitchen==0.2.44 optimum==2.3.0 \
		optimum-quanto==0.2.7 sdnq==0.3.0
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(VENV)/gptqmodel $(GPTQMODEL)
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable ".[dev]" llmcompressor==0.15.0 auto-round==0.16.1 termcolor
	$(BIN)/pip install --quiet --no-deps hqq==0.2.8 scikit-image==0.26.0 gemlite==0.6.0
	touch $@

$(RUNTIMES)/.installed: tests/runtimes/requirements.txt tests/runtimes/no-deps.txt
	$(PYTHON) -m venv --clear $(RUNTIMES)
	$(RUNTIMES)/bin/pip install --quiet --no-compile torch==2.13.0 --requirement tests/runtimes/requirements.txt
	$(RUNTIMES)/bin/pip install --quiet --no-compile --no-deps --requirement tests/runtimes/no-deps.txt
	touch $@
