name: nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Set the repository variable SHARDCHECK to what pip installs it from: a git URL or a wheel.
      - run: pip install "$SHARDCHECK" --editable .
        env:
          SHARDCHECK: ${{ vars.SHARDCHECK }}
      # A night that is cut off is saved too, but is never the one that the next is compared with.
      - uses: actions/cache/restore@v4
        with:
          path: .nightly/results
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-
      - run: shardcheck nightly
        timeout-minutes: 75
      - if: ${{ !cancelled() }}
        run: sed -n '1,2000s/^/    /p' .nightly/latest/summary.txt >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: .nightly/latest/report.html
          include-hidden-files: true
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: .nightly/results
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
