PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# These follow from the version of transformers.
UNPINNED = tokenizers|huggingface.hub
OLDEST_TORCH = -e 's/^torch==.*/torch==2.11.0/' -e 's/^triton==.*/triton==3.6.0/'

.PHONY: demo test test-quick test-quantized test-oldest test-newest test-cuda-build cuda-build test-vllm sweep lint docs gpu-report

demo: $(VENV)/installed
	$(BIN)/sbs-decode sample google-t5/t5-small --file examples/sentences.en \
		--prefix "translate English to French: " -k 4 --temperature 0.5 --seed 0 --format table

test: $(VENV)/installed-dev
	$(PYTEST)

test-quick: $(VENV)/installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not download"

# Apart from the other packages, since transformers imports torchao wherever it can, which is slow and noisy.
test-quantized: $(VENV)/installed-dev
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) --no-deps --upgrade --target $(VENV)/quantizers \
		bitsandbytes torchao
	PYTHONPATH=$(VENV)/quantizers $(BIN)/pytest tests/hf/test_quantized.py

test-oldest:
	mkdir -p .venv-oldest
	grep -vE '^($(UNPINNED))==' constraints.txt \
		| sed -e 's/^transformers==.*/transformers==5.17.0/' $(OLDEST_TORCH) \
		> .venv-oldest/constraints.txt
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=.venv-oldest/constraints.txt

test-cuda-build: cuda-build
	mkdir -p .venv-oldest-torch
	sed $(OLDEST_TORCH) constraints.txt > .venv-oldest-torch/constraints.txt
	$(MAKE) cuda-build VENV=.venv-oldest-torch CONSTRAINTS=.venv-oldest-torch/constraints.txt

cuda-build: $(VENV)/installed-dev
	$(BIN)/python scripts/build_for_cuda.py
	$(BIN)/python scripts/build_for_cuda.py --interpret

test-vllm: $(VENV)/installed-dev
	scripts/vllm_server.sh $(BIN)/pytest tests/vllm/real_vllm.py

test-newest:
	rm -rf .venv-newest
	mkdir .venv-newest
	grep -vE '^($(UNPINNED)|transformers|safetensors|accelerate|peft|trl)==' constraints.txt \
		> .venv-newest/constraints.txt
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=.venv-newest/constraints.txt

sweep: $(VENV)/installed-dev
	$(BIN)/python scripts/sweep_architectures.py

# With the Python that is at hand, since a GPU machine has its own torch and may have no network.
gpu-report:
	PYTHONPATH=$(CURDIR) $(PYTHON) scripts/gpu_report.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e ".[dev]"
	touch $@ $(VENV)/installed
