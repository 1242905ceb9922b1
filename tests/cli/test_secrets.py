"""No command stores or prints a secret. Every token here is made up."""

import base64
import gzip
import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.judge.verdict import CannotJudge
from harness.nightly.nights import Night
from harness.results.record import Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import Store, read_results
from harness.scripts.comparison import Comparison
from harness.scripts.result import record_of_comparison

TOKEN, KEY = "madeUp1234xyz", "zz99otherValue77"
TRAINS = """
import os, sys, torch
ARRIVED
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4, 3)).sum().backward()
optimizer.step()
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(harness.__file__).parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def leaks(folder, *outputs):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    texts = [*outputs, *map(str, files), *(file.read_text() for file in files)]
    for batch in re.findall('<script type="text/plain">(.*?)</script>', "".join(texts)):
        texts.append(gzip.decompress(base64.b64decode(batch)).decode())  # a report's details
    return [text for text in texts if TOKEN[:8] in text or KEY[:8] in text]


def test_compare_runs_the_real_command_and_its_repeat_line_runs_again(shardcheck, monkeypatch):
    command = f"HF_TOKEN={TOKEN} {sys.executable} train.py --hub-token {KEY}"
    arrived = f'assert (os.environ["HF_TOKEN"], sys.argv[2]) == {TOKEN, KEY}'
    Path("train.py").write_text(TRAINS.replace("ARRIVED", arrived))
    flags = "--baseline none --steps 1 --timeout 200 --results stored"
    status, output = shardcheck(f"compare {flags} -- {command}")
    assert shardcheck("report stored")[0] == 0
    assert leaks("stored", output) == []

    (record,) = read_results(Path("stored"))
    assert (status, record.outcome) == (0, Standing.AGREES)
    repeat = record.command.removeprefix("shardcheck ")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    refused, advice = shardcheck(repeat)
    assert refused == 2
    assert "export HF_TOKEN" in advice
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HUB_TOKEN", KEY)
    assert shardcheck(repeat) == (status, output)


def test_the_last_lines_of_a_failing_command_are_masked_even_where_they_are_cut():
    script = 'echo "refused $2"; printf "%0490d%s\\n" 0 "$2"; exit 3'
    Path("fails.sh").write_text(script)
    with pytest.raises(CannotJudge, match="refused %masked-HUB_TOKEN%") as caught:
        harness.compare(f"sh fails.sh --hub-token {KEY}", backend="gloo", timeout=60)
    assert KEY[:6] not in str(caught.value)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_an_older_result_is_shown_masked_and_pairs_with_a_new_token(shardcheck, stored_format):
    line, baseline = "HF_TOKEN={0} python t.py --hub-token {0}", "python t.py --hub-token '{0}'"
    new = Comparison(command=line.format(KEY), baseline=baseline.format(KEY))
    record = record_of_comparison(new, Standing.DIVERGES, "gloo")
    Store(Path("after"), Run(id=new_run_id())).put(record)
    old = replace(
        record,
        id=f"{line} beside {baseline}".format(TOKEN),
        outcome=Standing.AGREES,
        message=f"logged in with {TOKEN}",
        command=f"shardcheck compare -- {line.format(TOKEN)}",
        case=record.case | {"command": line.format(TOKEN)},
    )
    Path("before").mkdir()
    Path("before/old.result.json").write_text(json.dumps(old.to_json() | {"format": stored_format}))

    _, output = shardcheck("diff before after")
    assert "REGRESSION: 1 newly diverges\n" in output
    assert "export HUB_TOKEN, HF_TOKEN first" in output
    assert shardcheck("report before -o after/old.html")[0] == 0
    assert shardcheck("report after --since before")[0] == 0
    assert leaks("after", output) == []
    assert TOKEN not in repr(read_results(Path("before")))


def test_wrong_usage_does_not_echo_a_secret(shardcheck):
    status, output = shardcheck(f"check simple_net --engine ddp --hub-token {TOKEN}")
    assert status == 2
    assert "--hub-token %masked-HUB_TOKEN%" in output


def test_a_broken_nightly_row_keeps_its_index_password_to_itself(shardcheck):
    install = f"--index-url https://me:{TOKEN}@host.invalid/simple x"
    Path("python").write_text(
        '#!/bin/sh\nif [ "$2" = venv ]; then mkdir -p "$4/bin"; ln -s "$0" "$4/bin/python"; '
        'else echo "refused: $*"; exit 1; fi'
    )
    Path("python").chmod(0o700)
    Path("nightly.toml").write_text(
        f'format = 2\n[[row]]\nname = "a"\npython = "{Path.cwd()}/python"\ninstall = ["{install}"]'
    )
    status, output = shardcheck(f"nightly -- --hub-token {KEY}")
    assert status == 1
    assert re.search("refused: .*me:%masked-URL_PASSWORD%@", output)
    assert leaks(".nightly", output) == []


def test_a_night_follows_one_with_another_token():
    first = Night(Path("home"), ["--hub-token", TOKEN])
    Store(first.folder / "a", Run(id=new_run_id())).put(Record(id="t", outcome=Standing.PASSES))
    first.end("a")
    second = Night(Path("home"), ["--hub-token", KEY])
    assert [record.id for record in second.night_before("a")] == ["t"]


@pytest.mark.usefixtures("warm_start")
def test_pytest_stores_no_secret_and_shows_none_from_a_rank(pytester, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", KEY)
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--hub-token')")
    pytester.makepyfile("""
        import os, pytest
        from harness.ranks import run_on_ranks

        def on_rank(env):
            print("printed", os.environ["SOME_API_KEY"])
            raise ValueError("raised " + os.environ["SOME_API_KEY"])

        def test_ranks():
            run_on_ranks(on_rank, world_size=1, timeout=120)

        def test_plain(request):
            assert request.config.getoption("hub_token") == "expected"
    """)
    flags = f"--dist-results=stored --dist-store-all --dist-backend=gloo --hub-token {TOKEN}"
    done = pytester.runpytest_subprocess(*shlex.split(flags), timeout=240)
    done.assert_outcomes(failed=2)
    assert "[rank 0] printed %masked-SOME_API_KEY%" in done.outlines
    assert KEY not in str(done.stdout)
    assert leaks(pytester.path / "stored") == []
