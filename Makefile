PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The GPU extra has to match the CUDA that torch was built for.
GPU_EXTRA = $$($(BIN)/python -c "import torch; print('cu' + (torch.version.cuda or '13')[:2])")

.PHONY: report test lab lint reference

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

# Measures reports/reference/ again. Needs a GPU and `workbench doctor --build-peers`.
reference: $(VENV)/.installed
	for area in reference helix moe fusions host_cost balance onesided layers tuning; do \
	  PATH="$(abspath $(BIN)):$$PATH" WORKBENCH_TUNING_FILE=/nonexistent/tuning.json \
	    sh reports/$$area.sh || exit; \
	done

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python -m pip install -q -e ".[$(GPU_EXTRA)]"; fi
	touch $@

# With the GPU extra on any machine: NVRTC compiles the kernels without a GPU.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[dev,$(GPU_EXTRA)]"
	touch $@
