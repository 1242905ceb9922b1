name: nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  rows:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      names: ${{ steps.read.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        run: |
          python3 - >> "$GITHUB_OUTPUT" <<'END'
          import json, tomllib
          with open("ci/nightly.toml", "rb") as file:
              print("names=" + json.dumps([row["name"] for row in tomllib.load(file)["row"]]))
          END

  # Runners with eight GPUs. With fewer, add --dist-max-world-size=N or --dist-share-gpus.
  dist:
    needs: rows
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.rows.outputs.names) }}
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Each shard keeps its own nights. One that is cut off is never the night before another.
      - uses: actions/cache/restore@v4
        with:
          path: .nightly/results
          key: nights-${{ matrix.row }}-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-${{ matrix.row }}-${{ matrix.shard }}-
      - env:
          ROW: ${{ matrix.row }}
          SHARD: ${{ matrix.shard }}/2
        run: make nightly ROWS="$ROW" ARGS="--dist-backend=nccl --dist-require --dist-shard=$SHARD"
        timeout-minutes: 225
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.row }}-${{ matrix.shard }}
          path: |
            .nightly/latest/**/*.result.json
            .nightly/latest/**/matrix.json
          include-hidden-files: true
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: .nightly/results
          key: nights-${{ matrix.row }}-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        run: sed -n '1,2000s/^/    /p' .nightly/latest/summary.txt >> "$GITHUB_STEP_SUMMARY"

  report:
    needs: dist
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install what the report needs, which is not torch
        run: pip install filelock packaging psutil && pip install --no-deps .
      - uses: actions/cache/restore@v4
        with:
          path: tonight
          key: whole-night-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: whole-night-
      - run: if [ -d tonight ]; then mv tonight before; fi
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: tonight
      - run: shardcheck report tonight $([ -d before ] && echo --since before) --output report.html
      # A night that was cut short leaves a result of the whole run, and is not compared with.
      - uses: actions/cache/save@v4
        if: ${{ hashFiles('tonight/**/the_*_as_a_whole*') == '' }}
        with:
          path: tonight
          key: whole-night-${{ github.run_id }}-${{ github.run_attempt }}
      # A damaged result fails the step above, but the page is still of use.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
