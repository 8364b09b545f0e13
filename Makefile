PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
# Two workers with a thread each finish sooner than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: setup test test-quick test-slow soak lint docs demo peers bench clean

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(PYTEST)

# Where there is a file system in memory, the tests do not wait for the disk.
test-quick: setup
	$(if $(wildcard /dev/shm),TMPDIR=/dev/shm) $(PYTEST) -m 'not (heavy or slow or peers)'

test-slow: setup
	$(BIN)/pytest -m slow

soak: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.clusters $(BIN)/python tests/soak.py 200

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python tools/api_docs.py

demo: setup
	$(BIN)/latentcache demo

# TorchRL and stable-worldmodel need their own torch, so they get their own environment.
.venv-peers/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --requirement benchmarks/peers.txt --editable .
	touch $@

.venv-lerobot/.ready: tests/peers/lerobot.txt
	$(PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --quiet --requirement $<
	touch $@

peers: setup .venv-peers/.ready .venv-lerobot/.ready
	$(BIN)/pytest -m peers

bench: setup .venv-peers/.ready
	$(PEERS)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.encoding
	$(BIN)/python -m benchmarks.clips
	$(BIN)/python -m benchmarks.stepping
	$(BIN)/python -m tests.clusters $(BIN)/python -m benchmarks.workers
	$(BIN)/python -m benchmarks.episodes
	PYTHONPATH=tests $(BIN)/python -m benchmarks.inspecting
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.startup

clean:
	rm -rf .venv .venv-peers .venv-lerobot latentcache-demo
