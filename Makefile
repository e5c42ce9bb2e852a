PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint wheel soak bench screenshots gallery docs

demo: .venv/installed
	$(BIN)/tpu-tui demo

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

quick: .venv/installed-dev
	$(BIN)/pytest --quiet -n 2 --dist worksteal --quick $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

wheel: .venv/installed-dev
	$(BIN)/python -m tests.tools.check_install

soak: .venv/installed-dev .venv/jax/installed
	$(BIN)/python -m tests.soak.babysit
	$(BIN)/python -m tests.soak.night
	$(BIN)/python -m tests.soak.locks
	$(BIN)/python -m tests.soak.team
	$(BIN)/python -m tests.soak.team --watches
	$(BIN)/python -m tests.soak.resume .venv/jax/bin/python
	$(BIN)/python -m tests.soak.race
	$(BIN)/python -m tests.soak.sweep

bench: .venv/bench/installed
	.venv/bench/bin/python -m tests.bench $(ARGS)

screenshots: .venv/installed-dev
	$(BIN)/python -m tests.tools.screenshots

gallery: .venv/installed-dev
	$(BIN)/python -m tests.tools.gallery $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m tests.tools.reference

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpu-tui needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev,kubernetes]'
	touch $@ .venv/installed

# A plain install, as users have it, beside the peer.
.venv/bench/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv .venv/bench
	.venv/bench/bin/pip install --quiet --editable . pytest tpunicorn2==1.0.2
	touch $@

# For the trainer of one soak. Nothing else needs JAX.
.venv/jax/installed: | $(BIN)/python
	$(BIN)/python -m venv .venv/jax
	.venv/jax/bin/pip install --quiet jax==0.10.2 orbax-checkpoint==0.12.13
	touch $@
