name: Apple silicon

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build
        id: build
        run: scripts/setup test
      # This holds even where the runner's virtual GPU cannot run the kernels.
      - name: Compile the shaders with Apple's compiler
        run: scripts/compile-shaders
      - name: Check the GPU against the float64 model
        run: .venv/bin/kvx check --device metal
      - name: Test on the CPU
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: scripts/test -q
      - name: Test the packages
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: scripts/test -q tests/packaging/test_packaging.py
      - name: Test on the GPU
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: scripts/test -q --device metal
      - name: Race one layer against MLX and torch, and a whole model against mlx-lm's caches
        run: .venv/bin/kvx bench --device metal
