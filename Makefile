PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BIN := $(VENV)/bin
PIP := DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet --disable-pip-version-check
OLD_DEEPSPEED := $(VENV)/deepspeed-0.16
EARLIER_LOADER := $(VENV)/deepspeed-0.20.3
MEGATRON_CORE := $(VENV)/megatron-core
OLD_MEGATRON_CORE := $(VENV)/megatron-core-0.16
TORCHTITAN := $(VENV)/torchtitan
COMPOSER := $(VENV)/composer
LIBAIO := $(VENV)/libaio
S3_SERVER := $(VENV)/s3
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
OWN_PATH := $(PATH)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-gpu lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python -m tools.demo

test: $(VENV)/.test $(OLD_DEEPSPEED)/.installed $(MEGATRON_CORE)/.installed $(OLD_MEGATRON_CORE)/.installed \
		$(EARLIER_LOADER)/.installed $(S3_SERVER)/.installed $(LIBAIO)/.installed $(TORCHTITAN)/.installed \
		$(COMPOSER)/.installed
	$(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8
	PYTHONPATH=$(abspath $(OLD_DEEPSPEED)) $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 -m old_deepspeed
	PYTHONPATH=$(abspath $(EARLIER_LOADER)) $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 -m earlier_loader tests/resume

# It installs nothing, so that it tests the torch that the machine's jobs use.
test-gpu:
	PATH="$(OWN_PATH)" $(PYTHON) -m tests.gpu

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.demo $(LIBAIO)/.installed $(if $(findstring core,$(CASES)),$(MEGATRON_CORE)/.installed) \
		$(if $(filter bucket mirror,$(CASES)),$(VENV)/.test $(S3_SERVER)/.installed)
	$(BIN)/python -m tools.benchmark $(CASES)

# torch goes first, so that nothing else pulls in another build of it.
$(VENV)/.torch: configs/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -c configs/constraints.txt torch setuptools wheel
	touch $@

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(PIP) -c configs/constraints.txt -e '.[$*]'
	touch $@

$(OLD_DEEPSPEED)/.installed: $(VENV)/.test
	$(PIP) --no-deps --no-build-isolation --upgrade --target $(OLD_DEEPSPEED) deepspeed==0.16.9
	touch $@

$(EARLIER_LOADER)/.installed: $(VENV)/.test
	$(PIP) --no-deps --no-build-isolation --upgrade --target $(EARLIER_LOADER) deepspeed==0.20.3
	touch $@

# It lies apart, since Megatron-DeepSpeed's package has the same name. It asks for Python 3.12, but runs on 3.11.
$(MEGATRON_CORE)/.installed: $(VENV)/.test
	$(PIP) --no-deps --python-version 3.12 --ignore-requires-python --upgrade --target $(MEGATRON_CORE) megatron-core==0.21.0
	touch $@

$(OLD_MEGATRON_CORE)/.installed: $(VENV)/.test
	$(PIP) --no-deps --upgrade --target $(OLD_MEGATRON_CORE) megatron-core==0.16.1
	touch $@

# It asks for an older `datasets` than TRL does, and runs with the new one.
$(TORCHTITAN)/.installed: $(VENV)/.test
	$(PIP) --no-deps --upgrade --target $(TORCHTITAN) torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing
	touch $@

# It asks for torch 2.7 and torchvision, and runs without them.
$(COMPOSER)/.installed: $(VENV)/.test
	$(PIP) --no-deps --upgrade --target $(COMPOSER) mosaicml==0.32.1 coolname tabulate
	touch $@

$(S3_SERVER)/.installed: | $(VENV)/.torch
ifeq ($(CONDA),)
	@echo "SeaweedFS comes from conda-forge, and there is no micromamba, mamba or conda. The tests of s3:// are skipped."
else
	$(CONDA) create --yes --quiet --prefix $(abspath $(S3_SERVER)) --override-channels -c conda-forge seaweedfs=4.18 s5cmd
	touch $@
endif

$(LIBAIO)/.installed: | $(VENV)/.torch
ifeq ($(CONDA),)
	@echo "libaio comes from conda-forge too. Without it DeepSpeed has no DeepNVMe, and the tests of that are skipped."
else
	$(CONDA) create --yes --quiet --prefix $(abspath $(LIBAIO)) --override-channels -c conda-forge libaio
	touch $@
endif
