# Tests on real Linux, macOS and Windows, and builds every wheel. It publishes nothing.
name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    name: test (${{ matrix.system }}, ${{ matrix.python }})
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
        python: ["3.14", "3.15", "3.15t"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'macOS'
        run: brew install pkgconf libuv openssl
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libuv1-dev
      - run: python -m pip install --editable . "setuptools>=77" --group "$TEST_GROUP"
        env: # gevent has no free-threaded wheel
          TEST_GROUP: ${{ endsWith(matrix.python, 't') && 'test-core' || 'test' }}
      - run: python -m pytest
      - if: runner.os == 'Linux'
        run: REACTORLOOP_BACKEND=libuv python -m pytest

  wheels:
    name: wheels (${{ matrix.system }})
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    steps:
      - uses: actions/checkout@v7
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.system }}
          path: wheelhouse/*.whl

  # Exports the headers and the import library of each Python, for the cross-compiler.
  windows-headers:
    runs-on: windows-2025
    timeout-minutes: 10
    strategy:
      matrix:
        python: ["3.14", "3.14t", "3.15", "3.15t"]
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Copy the headers and the import library
        env:
          VERSION: ${{ matrix.python }}
        run: |
          prefix=$(python -c 'import sys; print(sys.base_prefix.replace("\\", "/"), end="")')
          mkdir -p exported/libs
          cp -R "$prefix/include" exported/include
          cp "$prefix/libs/python${VERSION/./}.lib" exported/libs
      - uses: actions/upload-artifact@v7
        with:
          name: python-${{ matrix.python }}
          path: exported

  # The Windows wheels are built with mingw-w64 on Debian, as in `make windows`.
  windows-wheels:
    needs: windows-headers
    runs-on: ubuntu-24.04
    container: debian:13
    timeout-minutes: 30
    steps:
      - name: Install the compiler
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates cmake git make \
            gcc-mingw-w64-ucrt64 python3-setuptools
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          pattern: python-*
          path: pythons
      - name: Build a wheel for each Python
        env:
          CC: x86_64-w64-mingw32ucrt-gcc
          CPPFLAGS: -Werror
          LIBUV_SOURCE: upstream
          REACTORLOOP_TARGET: win_amd64
        run: |
          REACTORLOOP_LIBUV=$(scripts/build-libuv Windows)
          export REACTORLOOP_LIBUV
          for python in "$PWD"/pythons/*; do
            REACTORLOOP_TARGET_PYTHON=$python python3 setup.py --quiet bdist_wheel --dist-dir wheelhouse
          done
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-windows
          path: wheelhouse/*.whl

  test-windows:
    needs: windows-wheels
    runs-on: windows-2025
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.14", "3.14t", "3.15", "3.15t"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: wheels-windows
          path: wheelhouse
      - run: python -m pip install --group windows
      - run: python -m pip install --no-index --find-links wheelhouse reactorloop
      - run: python examples/demo.py
      - run: python -m pytest
        working-directory: tests # at the top, the checkout would hide the wheel
