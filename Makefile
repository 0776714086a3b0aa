# Needs Rust, a C compiler, make and Python 3.10 or newer. Everything else is installed into .venv.

PYTHON ?= python3
VENV := .venv
IN_VENV := VIRTUAL_ENV="$$PWD/$(VENV)" PATH="$$PWD/$(VENV)/bin:$$PATH"
INSTALL := $(IN_VENV) python -m pip install --no-compile --no-build-isolation --editable

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
BUILT := $(or $(CARGO_TARGET_DIR),target)/release
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: demo build test lint c-library install clean
.NOTPARALLEL:

# --no-compile keeps it under a minute. The tables name the workloads on which that leaves out FlexAttention.
demo: $(VENV)/.has-bench build
	$(VENV)/bin/eaves check
	$(VENV)/bin/eaves bench gpt2 padded --rounds 3 --no-compile
	$(VENV)/bin/eaves roofline decode-in-cache large --rounds 3 --no-compile

build: | $(VENV)/bin/maturin
	$(INSTALL) '.[cli]' --quiet

# The workers share the cores, so OpenMP's threads must not spin.
test: $(VENV)/.has-dev build
	$(IN_VENV) cargo test --workspace
	$(IN_VENV) OMP_WAIT_POLICY=PASSIVE pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.has-dev
	cargo fmt --all --check
	$(IN_VENV) cargo clippy --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

c-library:
	cargo build --release --locked -p eaves-c

# The C library, on Linux. Under sudo there may be no cargo, and what `make c-library` built is taken.
install: $(if $(shell command -v cargo),c-library)
	install -Dm755 "$(BUILT)/libeaves_c.so" "$(DESTDIR)$(LIBDIR)/libeaves_c.so.$(VERSION)"
	ln -sf libeaves_c.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/libeaves_c.so.0"
	ln -sf libeaves_c.so.0 "$(DESTDIR)$(LIBDIR)/libeaves_c.so"
	install -m644 "$(BUILT)/libeaves_c.a" "$(DESTDIR)$(LIBDIR)"
	install -Dm644 crates/eaves-c/include/eaves.h "$(DESTDIR)$(INCLUDEDIR)/eaves.h"
	printf '%s\n' "prefix=$(PREFIX)" "libdir=$(LIBDIR)" "includedir=$(INCLUDEDIR)" "version=$(VERSION)" \
	  | cat - crates/eaves-c/eaves.pc.in | install -Dm644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/eaves.pc"

clean:
	cargo clean
	rm -rf $(VENV) python/eaves/*.so python/eaves/eaves-ggml roofline.html

$(VENV)/bin/maturin:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "eaves needs Python 3.10+: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'maturin>=1.15,<2'

# Installs the package with one of the extras of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/maturin
	$(INSTALL) '.[$*]'
	touch $@
