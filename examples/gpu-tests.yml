# Copy this to .github/workflows/. It runs a project's multi-GPU tests on a hosted CPU runner.
name: GPU tests, emulated

on: pull_request

permissions:
  contents: read

jobs:
  gpu-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # Your project, and a clone of shardcheck. Here that is a submodule.
      - run: pip install . ./third_party/shardcheck
      # The emulated device is compiled once for each release of torch and of shardcheck.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/shardcheck
          key: shardcheck-${{ hashFiles('pyproject.toml', 'third_party/shardcheck/harness/**') }}
      - run: pytest tests --dist-backend=emulated --dist-results=results
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: results
