PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# A command that confines Ray to 127.0.0.1, such as a network namespace. Optional.
LOOPBACK ?= $(abspath $(wildcard ../shared/tools/loopback))
export LOCALECB_DATA ?= $(abspath ../shared/data)
# PyTorch brings 5 GB of CUDA libraries, which pip would unpack on one core.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt
export UV_COMPILE_BYTECODE ?= true
TEST_MODELS := sentence-transformers/all-MiniLM-L6-v2 HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-cluster bench lint install install-dev docs

demo: install
	$(LOOPBACK) $(BIN)/localecb demo

# The two workers share the cores, and PyTorch's threads would spin while they wait.
test: install-dev
	OMP_WAIT_POLICY=PASSIVE $(LOOPBACK) $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(TESTS)

test-cluster: install-dev
	$(LOOPBACK) $(BIN)/pytest -q -rs tests/cluster

bench: install-dev
	cd tests && $(LOOPBACK) $(BIN)/python -m benchmarks.speed $(if $(ONLY),--only $(ONLY))

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install-dev
	cd tests && $(BIN)/python -m support.reference

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt uv
	$(INSTALL) -e .
	$(BIN)/localecb compile
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev,llm,s3]'
	for model in $(TEST_MODELS); do \
		$(BIN)/hf download --quiet $$model --include '*.json' --include '*.txt' --include '*.safetensors' \
			|| echo "$$model could not be fetched; the test that needs it is skipped"; \
	done
	touch $@
