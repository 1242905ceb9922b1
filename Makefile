# smoke, full or nightly. `make dist` takes the first by default, and `make nightly` the last.
TIER ?=
# For `make dist`: the suites' folder, or some of its files.
SUITES ?= suites
# For `make nightly`: some of the rows of ci/nightly.toml, and where environments and results go.
ROWS ?=
NIGHTLY_HOME ?= .nightly
# Extra pytest arguments, as in: make dist ARGS='-k "fsdp2 and overflow"'
ARGS ?=
# For `make gpu-check`: nccl, or emulated to rehearse it; and where each run leaves its folder.
# ARGS=--seconds=N sets how long it may take.
BACKEND ?= nccl
OUT ?= .gpu-check
# For `make bug-releases`: libraries, or ids of the ledger, which may have wildcards. Default: all.
ONLY ?=
# On CPU ranks, a second case at a time fills the gaps in which the first waits for its peers.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)
# For `make test`, many of whose tests wait for a timeout. WORKERS=... sets this too.
TEST_WORKERS := $(if $(filter file,$(origin WORKERS)),$(WORKERS:2=3),$(WORKERS))

# Hundreds of Python processes start, and each would compile the project and pytest's plugins anew.
unexport PYTHONDONTWRITEBYTECODE

# PYTHON=... names an environment that you already have; nothing is installed into it.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
ENVIRONMENT := venv
endif

PIP_INSTALL := .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt

.PHONY: dist nightly gpu-check bug-releases test quick lint docs venv

dist: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m dist --dist-tier=$(or $(TIER),smoke) -n $(WORKERS) --dist worksteal $(SUITES) $(ARGS)

nightly: $(ENVIRONMENT)
	$(PYTHON) -m harness nightly --file ci/nightly.toml --home '$(NIGHTLY_HOME)' --rows $(ROWS) \
		--workers $(WORKERS) -- --dist-tier=$(or $(TIER),nightly) $(ARGS)

# From a plain checkout, in the environment that is there: nothing is installed.
gpu-check:
	$(if $(ENVIRONMENT),$(firstword $(wildcard .venv/bin/python) python3),$(PYTHON)) -m benchmarks.gpu_check \
		--backend '$(BACKEND)' --out '$(OUT)' $(ARGS)

bug-releases: $(ENVIRONMENT)
	$(PYTHON) -m harness.bisect.measuring $(foreach name,$(ONLY),'$(name)') $(ARGS)

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest tests -n $(TEST_WORKERS) --dist loadfile $(ARGS)

quick: $(ENVIRONMENT)
	$(PYTHON) -m pytest tests --quick -n $(WORKERS) --dist loadfile $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'import importlinter.cli as c; c.lint_imports_command()' --no-cache

docs: $(ENVIRONMENT)
	$(PYTHON) -m harness.matrix.page docs/coverage.md

venv: .venv/installed

# Triton gets a folder of its own, since the engines import other code where they find it.
.venv/installed: pyproject.toml ci/constraints.txt ci/colossalai-imports.txt
	python3 -m venv .venv
	DS_BUILD_OPS=0 $(PIP_INSTALL) --no-warn-conflicts --requirement ci/colossalai-imports.txt \
		--editable '.[models,deepspeed,lightning,megatron,dev]'
	$(PIP_INSTALL) --no-deps colossalai
	$(PIP_INSTALL) --no-deps --upgrade --target .venv/triton triton
	.venv/bin/python -m harness.engines.standins.colossalai_cpu_adam
	.venv/bin/python -m harness.emulated true
	touch $@
