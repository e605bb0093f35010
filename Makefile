PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes minutes, so each is compiled and kept when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu-check

demo: .venv/installed
	$(BIN)/python examples/python_text.py demo/text
	$(BIN)/fewbits features EleutherAI/pythia-70m demo/text --tokens 200000 --out demo/run --overwrite
	$(BIN)/fewbits explain demo/run --prompt "class Stack: def __init__(" --target self --out demo/why.html --overwrite

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# It installs nothing, so that it needs no network: it takes .venv if there is one, and else PYTHON.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_TESTS := $(shell grep -rl --include='test_*.py' cuda.is_available tests)

gpu-check:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: PyTorch sees no CUDA GPU here.')"
	echo $(GPU_TESTS) | OMP_NUM_THREADS=1 xargs -n 1 -P 8 $(GPU_PYTHON) -m pytest -q -k "gpu or cuda"
	@$(GPU_PYTHON) benchmarks/gpu_job.py
	@echo
	@$(GPU_PYTHON) benchmarks/gpu_step.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
