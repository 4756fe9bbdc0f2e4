# The Makefile includes this file. docs/reliability.md says what each target verifies.

.PHONY: sanitize faults fuzz soak coverage portability aarch64 releases workflow
.PHONY: sanitize-free-threaded ci-hardening

TEST_BUILD := scripts/test-build
THREADED_TESTS := tests/pool tests/hashing tests/loop/test_callbacks.py tests/loop/test_lifecycle.py \
	tests/loop/test_spinning.py tests/net/test_handshake_bursts.py tests/observe/test_statistics.py \
	tests/observe/test_trace.py tests/tuning/test_hashlib.py
# The other file tests start shells, which crash when libtsan is preloaded.
THREADED_FILE_TESTS := $(addprefix tests/fs/test_,cancelled_calls.py multiple_loops.py read_write.py)
SEEDS ?= 1500

sanitize:
	@$(TEST_BUILD) asan $(ARGS)
	@REACTORLOOP_BACKEND=libuv $(TEST_BUILD) asan tests/loop tests/net tests/robustness $(ARGS)
	@$(TEST_BUILD) tsan $(THREADED_TESTS) $(THREADED_FILE_TESTS) $(ARGS)

# A separate target, because it downloads and compiles CPython's source.
sanitize-free-threaded:
	@$(TEST_BUILD) tsan-free $(THREADED_TESTS) $(ARGS)

faults:
	@$(TEST_BUILD) faults tests/faults $(ARGS)
	@REACTORLOOP_BACKEND=libuv $(TEST_BUILD) faults tests/faults $(ARGS)
	@REACTORLOOP_BATCH_WRITES=1 $(TEST_BUILD) faults tests/faults $(ARGS)

fuzz:
	@REACTORLOOP_FUZZ_SEEDS=$(SEEDS) $(TEST_BUILD) asan tests/robustness/test_reentry.py $(ARGS)
	@REACTORLOOP_BATCH_WRITES=1 REACTORLOOP_FUZZ_SEEDS=$(SEEDS) $(TEST_BUILD) asan \
		tests/robustness/test_reentry.py $(ARGS)

soak:
	@$(MAKE) --no-print-directory pytest ARGS="-m soak $(ARGS)"

coverage:
	@rm -rf build/variants/coverage-*
	@$(TEST_BUILD) coverage
	@$(TEST_BUILD) coverage tests/faults
	@REACTORLOOP_BACKEND=libuv $(TEST_BUILD) coverage tests/loop tests/net tests/faults
	@venv=$$($(SETUP) --no-build --pip gcovr) && "$$venv/bin/gcovr" --filter src/ \
		--merge-mode-functions=merge-use-line-min --fail-under-line 95 build/variants/coverage-*

portability: aarch64
	@for variant in posix macos clang libuv; do $(TEST_BUILD) $$variant $(ARGS) || exit; done
	@$(TEST_BUILD) openssl tests/hashing $(ARGS)

releases:
	@scripts/check-releases $(ARGS)

workflow:
	@test -d .venv-conda-actionlint || micromamba create --yes --quiet --override-channels \
		--prefix $(CURDIR)/.venv-conda-actionlint -c conda-forge actionlint shellcheck
	PATH="$(CURDIR)/.venv-conda-actionlint/bin:$$PATH" actionlint .github/workflows/*.yml
	@venv=$$($(SETUP) --name workflow --no-build --pip cibuildwheel) && for system in linux macos; do \
		"$$venv/bin/cibuildwheel" --platform $$system --print-build-identifiers || exit; done

aarch64:
	@$(SETUP) --no-build --apt "gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user" >/dev/null
	@mkdir -p build
	aarch64-linux-gnu-gcc -O2 -static -Wall -Wextra -Werror -Isrc -o build/vectors-aarch64 \
		tests/native/lane_vectors.c src/hashing/lanes.c
	qemu-aarch64 build/vectors-aarch64

ci-hardening:
	@$(TEST_BUILD) asan tests/loop tests/net tests/pool tests/robustness/test_reentry.py
	@$(TEST_BUILD) tsan tests/pool tests/loop/test_callbacks.py
	@$(TEST_BUILD) faults tests/faults
	@$(TEST_BUILD) posix tests/loop tests/net tests/fs tests/platforms/test_macos.py \
		tests/testing/test_virtual_clock.py
