# Python 3.11 or 3.12: the stack needs numpy 1, which has no wheels for later ones.
PYTHON ?= $(shell for p in python3.11 python3.12 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin

.PHONY: install demo test test-all lint bench lock

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/nemo-distill run recipes/quickstart.yaml

# What transformers 5 needs beyond the environment. It lies beside it, since NeMo needs 4.57.
TRANSFORMERS_5 := transformers==5.27.1 huggingface_hub==2.8.0 tokenizers==0.23.3 kernels==0.19.3 tomlkit==0.15.3 \
	httpx2==2.18.2 httpcore2==2.18.2 truststore==0.10.5 anyio==4.16.0
.venv/transformers5: .venv/installed Makefile
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-deps --target $@.partial $(TRANSFORMERS_5)
	mv $@.partial $@

test: install .venv/transformers5
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not thorough'

test-all: install .venv/transformers5
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peer goes beside the environment, not into it: Megatron behaves differently once Triton can be imported.
.venv/peers: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ liger-kernel==0.8.7
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet --no-deps --upgrade --target $@ triton

# Apart from the other peer, so that Triton is not on the ranks' path.
.venv/trl: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ trl==1.20.0

# Ranks take huge pages, so the head does here. GSM8K=FILE gives real chat rows in place of random ones.
bench: .venv/peers .venv/trl
	THP_MEM_ALLOC_ENABLE=1 PYTHONPATH=.venv/peers $(BIN)/python scripts/bench/head.py
	THP_MEM_ALLOC_ENABLE=1 PYTHONPATH=.venv/trl $(BIN)/python scripts/bench/cross_tokenizer.py
	$(BIN)/python scripts/bench/step.py
	$(BIN)/python scripts/bench/step.py --chat $(GSM8K)
	PYTHONPATH=.venv/trl $(BIN)/python scripts/bench/generation.py
	$(BIN)/python scripts/bench/teachers.py
	$(BIN)/python scripts/bench/startup.py
	$(BIN)/python scripts/bench/streaming.py

lock:
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip freeze --all --exclude-editable --exclude pip | sed 's/+cpu$$//' > requirements.lock
