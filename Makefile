PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin
PEERS := .venv-peers/bin
LEROBOT := .venv-lerobot/bin
LOWEST := .venv-lowest/bin
# Two workers with a thread each finish sooner than one with two.
pytest_in = OMP_NUM_THREADS=1 $(1)/pytest --numprocesses 2 --dist worksteal
PYTEST := $(call pytest_in,$(BIN))

.PHONY: setup test test-quick test-slow test-lerobot test-lowest soak lint docs demo peers bench
.PHONY: test-processes test-openpi test-stores gpu-check clean micromamba

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(PYTEST)

# Where there is a file system in memory, the tests do not wait for the disk.
test-quick: setup
	$(if $(wildcard /dev/shm),TMPDIR=/dev/shm) $(PYTEST) -m 'not (heavy or processes or slow or peers or lerobot)'

test-processes: setup
	$(PYTEST) -m 'processes and not (slow or peers)'

test-slow: setup
	$(BIN)/pytest -m slow

# conda-forge has CPU builds of every torch, which are gigabytes smaller than PyPI's builds.
conda_environment = rm -rf $(@D) && $(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/$(@D) \
	--override-channels --channel conda-forge pip

micromamba:
	@command -v $(MICROMAMBA) >/dev/null || { \
		echo "This needs micromamba. Install it (see https://mamba.readthedocs.io)," \
			"or give its path as MICROMAMBA=PATH." >&2; exit 1; }

# latentcache is installed after LeRobot and without constraints, as a user would install it.
.venv-lerobot/.ready: pyproject.toml tests/lerobot.txt | micromamba
	$(conda_environment) python=3.12 pytorch-cpu=2.13 'torchvision=*=cpu*'
	$(LEROBOT)/pip install --quiet --requirement tests/lerobot.txt
	$(LEROBOT)/pip list --format freeze > $(@D)/before.txt
	$(LEROBOT)/pip install --quiet --editable '.[test]'
	$(LEROBOT)/pip list --format freeze > $(@D)/after.txt
	@if grep -vxFf $(@D)/after.txt $(@D)/before.txt; then \
		echo "Installing latentcache changed the packages above." \
			"Widen the ranges in pyproject.toml." >&2; exit 1; fi
	touch $@

test-lerobot: .venv-lerobot/.ready
	$(LEROBOT)/pip check
	$(call pytest_in,$(LEROBOT)) tests/sources
	$(call pytest_in,$(LEROBOT)) -m lerobot

.venv-lowest/.ready: pyproject.toml constraints-lowest.txt | micromamba
	$(conda_environment) python=3.11 pytorch-cpu=2.7
	$(LOWEST)/pip install --quiet --constraint constraints-lowest.txt --editable '.[dev]'
	touch $@

# The release's pickled encoders hold classes of the newer transformers that wrote them.
test-lowest: .venv-lowest/.ready
	$(LOWEST)/pip check
	$(call pytest_in,$(LOWEST)) -m 'not (slow or peers or lerobot)' \
		-k 'not test_a_pickled_encoder_gives_the_same_latents'

# This installs nothing, because a GPU machine may be offline and has a torch of its own.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

soak: setup
	OMP_NUM_THREADS=1 $(if $(wildcard /dev/shm),TMPDIR=/dev/shm) $(BIN)/python tests/file_faults.py 2000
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

.venv-lingbot/.ready: tests/peers/lerobot.txt
	$(PYTHON) -m venv .venv-lingbot
	.venv-lingbot/bin/pip install --quiet --requirement $<
	touch $@

.venv-openpi/.ready: | micromamba
	$(conda_environment) python=3.10
	.venv-openpi/bin/pip install --quiet openpi-client typing_extensions
	touch $@

test-openpi: setup .venv-openpi/.ready
	$(BIN)/pytest -m peers tests/serving

.venv-stores/.ready: | micromamba
	$(conda_environment) seaweedfs rclone
	touch $@

test-stores: setup .venv-stores/.ready
	$(PYTEST) -m peers tests/remote

peers: setup .venv-peers/.ready .venv-lingbot/.ready .venv-openpi/.ready .venv-stores/.ready
	$(BIN)/pytest -m peers

bench: setup .venv-peers/.ready .venv-stores/.ready
	$(PEERS)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.sampling_options
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.checks
	$(BIN)/python -m benchmarks.appends
	$(BIN)/python -m benchmarks.staleness
	$(BIN)/python -m benchmarks.encoding
	$(BIN)/python -m benchmarks.rlds
	$(BIN)/python -m benchmarks.clips
	$(BIN)/python -m benchmarks.stepping
	PYTHONPATH=tests $(BIN)/python -m benchmarks.serving
	$(BIN)/python -m tests.clusters $(BIN)/python -m benchmarks.workers
	PYTHONPATH=tests $(BIN)/python -m benchmarks.transfers
	$(BIN)/python -m benchmarks.episodes
	PYTHONPATH=tests $(BIN)/python -m benchmarks.inspecting
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.startup

clean:
	rm -rf .venv .venv-* latentcache-demo
