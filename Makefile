# Each target does its own set-up through scripts/setup, which is quick once it has been done.
#
#   make demo          key derivation on the pool while a server keeps answering
#   make test          `make pytest` and `make lint`
#   make bench         speed and memory beside other loops (ARGS=--help lists the options)
#   make conformance   other projects' test suites and real programs (ARGS=--help likewise)
#   make windows       builds the wheel for Windows, and tests it under Wine
#   make macos         builds and checks the wheels for macOS, and compiles for FreeBSD
#   make cross-compile compiles for macOS and Windows, with warnings as errors
#   make wheel, wheel-aarch64, wheel-bare: see docs/installing.md
#   make sanitize, faults, fuzz, soak, coverage, portability, releases, workflow:
#                      see docs/reliability.md
#
# PYTHON=/path/to/python chooses the interpreter. ARGS="..." goes to the program that is run.

export PYTHON

# Recipes read: venv=$$($(SETUP) OPTIONS) && "$$venv/bin/python" ...
SETUP := scripts/setup
TEST_SETUP := $(SETUP) --strict --apt openssl --group test
SERVERS := openssl postgresql redis-server wrk

.PHONY: demo test pytest lint bench conformance
.PHONY: wheel wheel-aarch64 wheel-bare windows macos cross-compile
.NOTPARALLEL:

demo:
	@venv=$$($(SETUP)) && "$$venv/bin/python" examples/demo.py $(ARGS)

test: pytest lint

pytest:
	@venv=$$($(TEST_SETUP)) && "$$venv/bin/python" -m pytest $(ARGS)

lint:
	@venv=$$($(SETUP) --no-build --apt "clang-format clang-tidy" \
		--group lint) && scripts/lint "$$venv"

bench:
	@venv=$$($(SETUP) --name bench --apt "$(SERVERS) nodejs" --group bench \
		--optional peers) && \
	"$$venv/bin/python" -m benchmarks $(ARGS)

# Each suite asks scripts/setup for what it needs, so that running one installs no more.
conformance:
	@venv=$$($(SETUP)) && "$$venv/bin/python" -m conformance $(ARGS)

wheel:
	@scripts/build-wheel native $(ARGS)

wheel-aarch64 wheel-bare:
	@scripts/build-wheel $(@:wheel-%=%) $(ARGS)

windows:
	@scripts/windows $(ARGS)

macos:
	@scripts/cross-build macos $(ARGS)

cross-compile:
	@scripts/cross-build compile $(ARGS)

include scripts/hardening.mk
