name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", torch: "2.13.0" } # The oldest that we claim.
          - { os: ubuntu-latest, python: "3.13", torch: "2.14.1" } # The newest.
          - { os: ubuntu-24.04-arm, python: "3.13", torch: "2.13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements/*.txt
      # Each torch asks for its own Triton.
      - run: sed -i -e "s/^torch==.*/torch==${{ matrix.torch }}/" -e "/^triton==/d" requirements/constraints.txt
      - run: make test
      - run: make dist

  # The Makefile assumes POSIX, and lint gives the same answers on every system.
  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: python -m pip install -c requirements/constraints.txt -e ".[examples,onnx,testing]" -r requirements/dev.txt
      - run: python -m pytest -q -n 2 --dist worksteal
        env:
          OMP_NUM_THREADS: "1"
