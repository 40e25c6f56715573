PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The GPU extra has to match the CUDA that torch was built for.
GPU_EXTRA = $$($(BIN)/python -c "import torch; print('cu' + (torch.version.cuda or '13')[:2])")
MEASURE = PATH="$(abspath $(BIN)):$$PATH" python reports/measure.py

.PHONY: report test lab lint comparison reference upstream

report: $(VENV)/.installed
	$(BIN)/workbench report $(ARGS)

lab: $(VENV)/.installed
	$(BIN)/workbench lab $(ARGS)

# With about fifteen processes on one GPU, new ones have failed to get a context.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The README's comparison, into reports/latest/. Needs a GPU and nvcc.
comparison: $(VENV)/.installed-peers
	$(MEASURE) comparison --out reports/latest

# Checks FlashInfer's and SGLang's kernels on the CPU. It downloads their wheels.
upstream: $(VENV)/.installed
	$(BIN)/python reports/upstream/run.py $(ARGS)

# All of reports/reference/ again, and the page that shows it.
reference: $(VENV)/.installed-peers
	$(MEASURE) $(ARGS)
	$(BIN)/python -m reports.figures

$(VENV)/.installed-peers: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[peers]"
	$(BIN)/workbench doctor --build-peers
	touch $@

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[nvcc,triton]"
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python -m pip install -q -e ".[$(GPU_EXTRA)]"; fi
	touch $@

# With the GPU extra on any machine: the GPU backend's tests against a mock driver need cupy.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[dev,$(GPU_EXTRA)]"
	touch $@
