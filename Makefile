PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Write a Python function that checks whether a number is prime.
export PROMPT
# Many containers set this. Each process that a test starts would then compile JAX's Python source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo accelerator test slow wide gpu gpu-round thorough lint

demo: $(VENV)/installed
	$(VENV)/bin/mcsd generate --config configs/smollm2-1.7b.yaml --temperature 1 --seed 0 --run-baseline -- "$$PROMPT"

# A Python that has the package's needs is used as it is. Otherwise a fresh one gets the JAX for the device at hand.
HAS_GPU = $(shell command -v nvidia-smi)
DEVICE_JAX = $(if $(HAS_GPU),jax[cuda12],$(if $(wildcard /dev/accel* /dev/vfio/[0-9]*),jax[tpu],jax))
ACCELERATOR = -m mcsd_jax accelerator --out runs/accelerator.json $(ARGS)
accelerator:
	@if $(PYTHON) -c 'import mcsd_jax.lab.bench.accelerator' 2>/dev/null; then $(PYTHON) $(ACCELERATOR); else \
	  $(MAKE) $(VENV)/installed && $(VENV)/bin/pip install -q -e '.$(if $(HAS_GPU),[gpu-kernels])' '$(DEVICE_JAX)' && $(VENV)/bin/python $(ACCELERATOR); fi

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

slow:
	$(MAKE) test ARGS="-m '(slow or examples or sanitizer) and not thorough and not torch'"

wide:
	OPTIMISED=1 $(MAKE) test ARGS="-m 'wide and not thorough' tests/wide"

thorough:
	$(MAKE) test ARGS="-m 'thorough and not wide' $(ARGS)"
	OPTIMISED=1 $(MAKE) test ARGS="-m 'thorough and wide' $(ARGS) tests/wide"

# XLA's GPU compiler needs no GPU. It goes in a folder of its own, so that no other run looks for a device.
GPU_COMPILER = $(abspath $(VENV))/gpu-compiler
WITH_GPU_COMPILER = JAX_PLATFORMS=cpu PYTHONPATH=$(GPU_COMPILER) CUDA_HOME=$(GPU_COMPILER)/nvidia/cu13 OPTIMISED=1

gpu: $(GPU_COMPILER)
	$(WITH_GPU_COMPILER) $(MAKE) test ARGS="-m gpu tests/gpu"

gpu-round: $(GPU_COMPILER)
	$(WITH_GPU_COMPILER) $(VENV)/bin/python benchmarks/gpu_round.py $(ARGS)

$(GPU_COMPILER): | $(VENV)/installed-dev
	$(VENV)/bin/pip install -q -e '.[gpu-kernels]'
	version=$$($(VENV)/bin/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(VENV)/bin/pip install -q --no-deps --no-compile --target $@ \
	  jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q --no-compile -e '.[dev]' $(PINS)
	touch $@ $(VENV)/installed
