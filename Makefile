PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin

.PHONY: run test test-install test-vllm lint

run: .venv/installed
	$(BIN)/python -m ddtree.run $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/install/check.sh

# Each server imports vLLM anew, which takes several times as long without cached bytecode.
test-vllm: .venv-vllm/installed
	PYTHONDONTWRITEBYTECODE= $(VLLM_BIN)/python -m pytest tests/serving $(ARGS)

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

# vLLM pins its own torch, so it gets its own environment, of about 9 GB.
.venv-vllm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/pip install uv
	$(VLLM_BIN)/uv pip install --python .venv-vllm -e ".[vllm]" pytest
	touch $@
