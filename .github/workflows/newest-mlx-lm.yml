# mlx-lm is pinned, because mlxspec depends on how its forward methods are written.
# This shows whether its newest release and its main branch pass, before the pin moves.
name: newest mlx-lm

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04]
        mlx-lm: [mlx-lm, "git+https://github.com/ml-explore/mlx-lm"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e ".[dev,vision]"
      - name: Replace the pinned mlx-lm
        run: |
          pip uninstall --yes mlx-lm
          pip install "${{ matrix.mlx-lm }}"
          pip list | grep -i mlx | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
      - run: pytest -n 2 --whole-matrix -m "not real and not large"
