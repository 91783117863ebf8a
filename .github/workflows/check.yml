name: check

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: ./uv sync --extra dev --extra vision
      - name: Check the back end
        shell: bash
        run: ./uv run mlxspec check | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Run the tests
        if: ${{ !cancelled() }}
        run: ./uv run --extra dev --extra vision pytest -n 2
      - name: Run a Mac's code paths under the Metal stand-in
        if: ${{ !cancelled() && runner.os == 'Linux' }}
        run: ./uv run --extra dev --extra vision .ci/stand-in -n 2
