PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The newest release that is served. `make test-vllm VLLM=0.35` tests the other.
VLLM ?= 0.36
VLLM_ENV := .venv-vllm-$(VLLM)

.PHONY: run test test-install test-vllm lint

run: .venv/installed
	$(BIN)/python -m ddtree.run $(ARGS)

# The tests' child processes take several times as long to start without cached bytecode.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/install/check.sh

test-vllm: $(VLLM_ENV)/installed
	PYTHONDONTWRITEBYTECODE= $(VLLM_ENV)/bin/python -m pytest -n 2 --dist loadfile tests/serving $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile "$(TORCH)"
	$(BIN)/pip install --no-compile -e .
	touch $@

# The oracles pin other versions of torch and transformers, so they come without their dependencies.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --no-compile -e ".[dev]"
	$(BIN)/pip install --no-deps dflash==0.1.0 speculators==0.9.0
	touch $@

# vLLM pins its own torch, so it gets its own environment, of about 9 GB. ddtree is installed second, as on a
# server, and may change nothing that is there.
$(VLLM_ENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(VLLM_ENV)
	$(VLLM_ENV)/bin/pip install uv
	$(VLLM_ENV)/bin/uv pip install --python $(VLLM_ENV) "vllm==$(VLLM).*"
	$(VLLM_ENV)/bin/uv pip freeze --python $(VLLM_ENV) > $(VLLM_ENV)/server.txt
	$(VLLM_ENV)/bin/uv pip install --python $(VLLM_ENV) --constraint $(VLLM_ENV)/server.txt -e . pytest pytest-xdist ray
	touch $@
