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
      - env:
          ROW: ${{ matrix.row }}
          SHARD: ${{ matrix.shard }}/2
        run: make nightly ROWS="$ROW" ARGS="--dist-backend=nccl --dist-require --dist-shard=$SHARD"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.row }}-${{ matrix.shard }}
          path: .nightly/results/**/*.result.json
          include-hidden-files: true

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
      - name: Install what report and diff need, which is not torch
        run: pip install filelock packaging && pip install --no-deps .
      - uses: actions/cache/restore@v4
        with:
          path: last-night
          key: night-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: night-
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: tonight
      - run: shardcheck report tonight --output report.html
      # A damaged result fails the step above, but the page and the diff are still of use.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
      - name: Compare with the night before
        if: ${{ !cancelled() }}
        shell: bash
        run: |
          if [ -d last-night ]; then
            shardcheck diff last-night tonight | tee diff.txt
          else
            echo "There is no night before to compare with." | tee diff.txt
          fi
      - name: Show the diff, and keep tonight for tomorrow
        if: ${{ !cancelled() }}
        run: |
          sed -n '1,2000s/^/    /p' diff.txt >> "$GITHUB_STEP_SUMMARY"
          mkdir -p last-night
          # A runner that died, or a row that broke as a whole, keeps its earlier results.
          for part in tonight/*; do
            if [ -z "$(find "$part" -name 'the_row_as_a_whole-*' -o -name 'the_run_as_a_whole*')" ]; then
              rm -rf "last-night/${part#tonight/}"
              mv "$part" last-night/
            fi
          done
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: last-night
          key: night-${{ github.run_id }}-${{ github.run_attempt }}
