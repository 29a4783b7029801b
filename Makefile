# Each target sets up what it needs in .venv. Options go in ARGS, as in `make test ARGS="-k conv"`.

# The tests need ONNX Runtime and Ray, which have no builds for Python 3.15 yet.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
MODELS ?= models
export MODELS
ifdef HF_HUB_ETAG_TIMEOUT
# Mirrors of Hugging Face ask for years here, which overflows in httpcore2 2.19. A day will do.
export HF_HUB_ETAG_TIMEOUT := $(shell echo $$(($(HF_HUB_ETAG_TIMEOUT) < 86400 ? $(HF_HUB_ETAG_TIMEOUT) : 86400)))
endif

BIN := $(VENV)/bin
PIP := PYTHONWARNINGS="ignore:Editable installation" $(BIN)/python -m pip install --quiet --disable-pip-version-check --only-binary scikit-image
DEVICE_WORKS := $(BIN)/python -c "from clsched.device import open_device; print('Device:', open_device().name)"

.PHONY: help demo test lint oclgrind package soak models check-models check-families peers bench bench-branches bench-overlap bench-serving bench-stalls bench-http device clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.demo device ## Classify a photograph with ResNet-50; ARGS may name your own
	$(BIN)/python examples/classify.py $(ARGS)

test: $(VENV)/.test $(VENV)/.ray device ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.test $(VENV)/.ray $(VENV)/.lint ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

oclgrind: $(VENV)/.test ## Look for bad accesses and races in the kernels; needs Oclgrind
	PYTHON=$(BIN)/python .ci/oclgrind $(ARGS)

package: ## Install the last commit elsewhere, from a wheel and a git URL, and run a model
	PYTHON=$(PYTHON) .ci/package

soak: $(VENV)/.test device ## The long tests: many requests, cancellations and faults
	$(BIN)/python -m pytest -m soak $(ARGS)

models: $(VENV)/.export ## Export the benchmark's models into MODELS; installs PyTorch, several GB
	$(BIN)/python benchmarks/export_models.py $(MODELS) $(ARGS)

check-models: $(VENV)/.export device ## Compare six convolutional models with ONNX Runtime
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

check-families: $(VENV)/.export $(VENV)/.demo device ## Likewise transformers, detectors and other families
	$(BIN)/python -m benchmarks.check_transformers $(ARGS)

peers: $(VENV)/.peers ## Install the other engines for `make bench`
	$(PIP) --no-deps openvino  # Its one other dependency is a telemetry client.

bench: $(VENV)/.export device ## Time clsched beside the engines that are installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-branches: $(VENV)/.base device ## Time eight narrow branches on one queue and on eight
	$(BIN)/python -m benchmarks.branches $(ARGS)

bench-overlap: $(VENV)/.base device ## Check that one request's steps overlap in time
	$(BIN)/python -m benchmarks.overlap $(ARGS)

bench-serving: $(VENV)/.export device ## Time many clients, streams, priority and a request's overhead
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-http: $(VENV)/.export $(VENV)/.serve device ## Time the server beside FastAPI with ONNX Runtime
	$(BIN)/python -m benchmarks.http_serving $(ARGS)

bench-stalls: $(VENV)/.base device ## Time the event loop's longest pause; ARGS names an ONNX file
	$(BIN)/python -m benchmarks.stalls $(ARGS)

device: $(VENV)/.base
	@$(DEVICE_WORKS) 2>/dev/null || { \
	  if [ -z "$$CLSCHED_DEVICE" ] && [ "$$(uname -sm)" = "Linux x86_64" ]; then \
	    echo "No OpenCL device works, so this installs Intel's CPU runtime (the cpu extra, 800 MB)."; \
	    echo "It is proprietary: the Intel End User License Agreement for Developer Tools covers it,"; \
	    echo "and restricts hosted services. The open route is PoCL: apt install pocl-opencl-icd."; \
	    $(PIP) --editable ".[cpu]"; \
	  fi; \
	  $(DEVICE_WORKS); }

clean: ## Remove .venv
	rm -rf $(VENV)

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 14) and 'clsched needs Python 3.14 or newer')"
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	@touch $@

$(addprefix $(VENV)/.,serve ray): $(VENV)/.%: $(VENV)/.base
	$(PIP) --editable ".[$*]" --group serving
	@touch $@

$(addprefix $(VENV)/.,demo test lint export peers): $(VENV)/.%: $(VENV)/.base
	$(PIP) --group $*
	@touch $@
