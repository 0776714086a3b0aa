# Needs Rust, a C compiler, make and Python 3.10 or newer. Everything else is installed into .venv.

PYTHON ?= python3
VENV := .venv
IN_VENV := VIRTUAL_ENV="$$PWD/$(VENV)" PATH="$$PWD/$(VENV)/bin:$$PATH"
INSTALL := $(IN_VENV) python -m pip install --no-build-isolation --editable

.PHONY: demo build test lint clean
.NOTPARALLEL:

# --no-compile keeps it under a minute. The tables name the workloads on which that leaves out FlexAttention.
demo: $(VENV)/.has-bench build
	$(VENV)/bin/eaves check
	$(VENV)/bin/eaves bench gpt2 padded --rounds 3 --no-compile
	$(VENV)/bin/eaves roofline decode-in-cache large --rounds 3 --no-compile

build: | $(VENV)/bin/maturin
	$(INSTALL) '.[cli]' --quiet

test: $(VENV)/.has-dev build
	$(IN_VENV) cargo test --workspace
	$(IN_VENV) pytest

lint: $(VENV)/.has-dev
	cargo fmt --all --check
	$(IN_VENV) cargo clippy --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

clean:
	cargo clean
	rm -rf $(VENV) python/eaves/*.so roofline.html

$(VENV)/bin/maturin:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "eaves needs Python 3.10+: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'maturin>=1.15,<2'

# Installs the package with one of the extras of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/maturin
	$(INSTALL) '.[$*]'
	touch $@
