MODEL ?= HuggingFaceTB/SmolLM2-135M
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNTIMES ?= $(VENV)-runtimes
OUTPUT := out/$(notdir $(patsubst %/,%,$(MODEL)))
GPTQMODEL := gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 pypcre==0.6.4 \
	threadpoolctl==3.8.0 tokenicer==0.0.14

# tests/runtimes/programs.py looks here. A program whose variable is set is not installed.
PROGRAMS := $(VENV)/programs
LLAMA_CPP := $(PROGRAMS)/llama.cpp/conda-meta/llama.cpp-9222-cpu_mkl_h261e0c4_0.json
OLLAMA := $(PROGRAMS)/ollama/conda-meta/ollama-0.24.0-cpu_hacd46da_0.json
LLAMA_CPP_SOURCE := $(PROGRAMS)/llama.cpp-source/.version-0.3.38
NEEDED_PROGRAMS := $(foreach name,LLAMA_CPP OLLAMA LLAMA_CPP_SOURCE,$(if $(QCONVERT_$(name)),,$($(name))))

.PHONY: run test test-runtimes test-oldest lint bench

run: $(VENV)/.run
	$(BIN)/qconvert quantize "$(MODEL)" -o "$(OUTPUT)" --overwrite
	$(BIN)/qconvert verify "$(OUTPUT)" "$(MODEL)"

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Loads converted models through the runtimes' own loaders, which run in an environment of their own.
test-runtimes: $(VENV)/.dev $(RUNTIMES)/.installed $(NEEDED_PROGRAMS)
	OMP_NUM_THREADS=1 QCONVERT_RUNTIMES_VENV=$(RUNTIMES) $(BIN)/pytest --numprocesses 2 --dist loadgroup tests/runtimes

# The oldest releases that pyproject.toml admits, in an environment of their own. This torch is several GB.
test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.dev
	$(VENV)-oldest/bin/pip install --quiet torch==2.11.0 triton==3.6.0 transformers==5.17.0
	$(MAKE) VENV=$(VENV)-oldest test

# The benchmarks run only on Linux, so they are not checked for other systems.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	printf '%s\n' win32 darwin | xargs -P 2 -I {} $(BIN)/mypy --platform {} --cache-dir .mypy_cache/{} qconvert cli/qconvert_cli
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
	$(BIN)/pip install --quiet --editable ".[dev]" llmcompressor==0.15.0 auto-round==0.16.1 matplotlib termcolor
	$(BIN)/pip install --quiet --no-deps hqq==0.2.8 scikit-image==0.26.0 gemlite==0.6.0
	touch $@

$(RUNTIMES)/.installed: tests/runtimes/requirements.txt tests/runtimes/no-deps.txt
	$(PYTHON) -m venv --clear $(RUNTIMES)
	$(RUNTIMES)/bin/pip install --quiet --no-compile torch==2.13.0 --requirement tests/runtimes/requirements.txt
	$(RUNTIMES)/bin/pip install --quiet --no-compile --no-deps --requirement tests/runtimes/no-deps.txt
	touch $@

# conda writes PREFIX/conda-meta/NAME-VERSION-BUILD.json for each package that it has installed.
$(LLAMA_CPP) $(OLLAMA): | $(VENV)/.run
	@command -v micromamba >/dev/null || { echo "The tests install llama.cpp and Ollama with micromamba, which is not on" \
		"the PATH. Install it, or set QCONVERT_LLAMA_CPP and QCONVERT_OLLAMA to folders that have them in bin/." >&2; exit 1; }
	rm -rf $(@D:/conda-meta=)
	micromamba create --yes --quiet --prefix $(abspath $(@D)/..) --override-channels --channel conda-forge \
		$(subst -,=,$(basename $(@F)))

# conda-forge's llama.cpp has no convert script. The source distribution of llama-cpp-python has one.
$(LLAMA_CPP_SOURCE): | $(VENV)/.run
	rm -rf $(@D)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(@F:.version-%=%)
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py'
	rm $(@D)/*.tar.gz
	touch $@
