# Every target sets up what it needs, in .venv or under .venvs.

# Modules are compiled as they are first imported, which is far less work than compiling them all.
unexport PYTHONDONTWRITEBYTECODE
PIP := --quiet --disable-pip-version-check --no-compile --prefer-binary
NEWEST := -c constraints/jax-newest.txt
PINS := pyproject.toml $(wildcard constraints/*.txt)
# JAX compresses its compilation cache with zstandard if it can, which is far quicker than zlib.
TEST_TOOLS := pytest pytest-xdist pytest-timeout hypothesis zstandard
READERS := orbax-checkpoint tensorboard wandb selenium ipykernel nbclient
EXTRAS := datasets s3fs math-verify
EVAL := lm-eval pytablewriter
PEERS := torch transformers peft trl math-verify $(EVAL)
WORKERS := auto
# A file's tests share compiled programs, so they go to one worker. conftest.py orders the files.
PYTEST := -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# What compiles for H100s on JAX 0.11.2 as well. No later JAX compiles for cuDNN without a GPU.
KERNELS := kernels_pallas or names_no_dtype or cudnn

.PHONY: quickstart test test-all test-sweep test-cpu test-slow test-h100 test-torch lint \
	benchmark rehearse-h100 docs
.NOTPARALLEL:

quickstart: .venv/.installed
	.venv/bin/jaxtrain train quickstart

test: .venv/.test-tools
	.venv/bin/python $(PYTEST) -m "not (slow or h100 or torch)"

test-all: test-cpu test-torch test-h100

test-sweep:
	PYTEST_ADDOPTS="$$PYTEST_ADDOPTS --sweep" $(MAKE) test-all

test-cpu: .venv/.test-tools
	.venv/bin/python $(PYTEST) -m "not (h100 or torch)"

test-slow: .venv/.test-tools
	.venv/bin/python $(PYTEST) -m "slow and not (h100 or torch)"

test-h100: .venvs/h100-newest/.installed .venvs/h100-0.11/.installed
	.venvs/h100-newest/bin/python $(PYTEST) -m h100
	.venvs/h100-0.11/bin/python $(PYTEST) -m h100 -k "$(KERNELS)"

# Python 3.11 has the oldest JAX that is supported, so the smoke tests run again here.
test-torch: .venvs/torch/.installed
	.venvs/torch/bin/python $(PYTEST) -m "torch or smoke"

lint: .venv/.lint-tools
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venvs/torch/.installed
	.venvs/torch/bin/python -m benchmarks.step

rehearse-h100: .venvs/bare/.installed
	scripts/gather-wheels
	for stage in correctness speed memory variants; do \
		.venvs/bare/bin/python -m benchmarks.h100 $$stage --tiny --wheels .wheels \
			--out runs/h100-rehearsal || exit; \
	done

docs: .venv/.installed
	.venv/bin/python scripts/config_reference.py > docs/config.md
	.venv/bin/python scripts/api_reference.py > docs/api.md

.venv/.installed: $(PINS)
	@scripts/make-venv .venv 11 20 $(PIP) $(NEWEST) --editable .
	@touch $@

.venv/.test-tools: .venv/.installed
	.venv/bin/python -m pip install $(PIP) $(NEWEST) $(TEST_TOOLS) $(READERS) $(EXTRAS) $(EVAL)
	@touch $@

.venv/.lint-tools: .venv/.installed
	.venv/bin/python -m pip install $(PIP) $(NEWEST) ruff mypy import-linter types-PyYAML
	@touch $@

.venvs/h100-newest/.installed: $(PINS)
	@scripts/make-venv $(@D) 12 20 $(PIP) $(NEWEST) --editable '.[plan]' $(TEST_TOOLS)
	@touch $@

.venvs/h100-0.11/.installed: $(PINS)
	@scripts/make-venv $(@D) 12 20 $(PIP) -c constraints/jax-0.11.txt --editable '.[plan]' \
		$(TEST_TOOLS)
	@touch $@

.venvs/torch/.installed: $(PINS)
	@scripts/make-venv $(@D) 11 11 $(PIP) $(NEWEST) --editable . $(TEST_TOOLS) $(PEERS) || \
		scripts/make-venv $(@D) 12 20 $(PIP) $(NEWEST) --editable . $(TEST_TOOLS) $(PEERS)
	@touch $@

.venvs/bare/.installed: constraints/bare-gpu-host.txt
	@scripts/make-venv $(@D) 12 12 $(PIP) --requirement $<
	$(@D)/bin/python -m pip uninstall --quiet --yes pydantic pydantic-core annotated-types \
		typing-inspection flax optax orbax-checkpoint
	@touch $@
