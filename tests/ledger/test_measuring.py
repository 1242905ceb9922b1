"""`make bug-releases`: which releases it runs, and what it keeps."""

import json

import pytest
from packaging.version import Version

from harness.bisect import measuring, release_cache
from harness.bisect.ranges import wanted
from harness.engines.versions import library_version
from harness.ledger import releases
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import Measured, Seen, measured

MEANINGS = {"x": Seen.BUG, ".": Seen.NO_BUG, "?": Seen.UNKNOWN}


@pytest.mark.parametrize(
    ("history", "found", "most_runs"),
    [
        ("xxxxxxxxxxxxxxxx", "bad from 1.0.0, and not measured before; still bad in 1.0.15", 2),
        (".....xxxxxxxxxxx", "first bad 1.0.5; still bad in 1.0.15", 6),
        ("xxxxxx???xx.....", "bad from 1.0.0, and not measured before; first fixed 1.0.11", 9),
        ("..xxx???xxxxxxxx", "first bad 1.0.2; still bad in 1.0.15", 10),
        ("??????????xxxxxx", "bad from 1.0.10, and not measured before; still bad in 1.0.15", 6),
        ("???...xxxxxxxxxx", "first bad 1.0.6; still bad in 1.0.15", 8),
        ("????????????????", "not measured", 2),
    ],
)
def test_bisection_places_each_change_in_few_runs(history, found, most_runs):
    truth = {Version(f"1.0.{patch}"): MEANINGS[sign] for patch, sign in enumerate(history)}
    seen = {}
    while following := wanted(list(truth), seen):
        seen |= {release: truth[release] for release in following}
    assert str(Measured(seen, list(truth))) == found
    assert len(seen) <= most_runs


@pytest.mark.parametrize(
    ("history", "found"),
    [
        (". xx?.", "good in 1.0.0, bad by 1.0.2; bad in 1.0.3, fixed by 1.0.5"),
        (".x.x.", "first bad 1.0.1; absent in 1.0.2; first fixed 1.0.4"),
    ],
)
def test_a_range_claims_no_more_than_was_run(history, found):
    listed = [Version(f"1.0.{patch}") for patch in range(len(history))]
    seen = {at: MEANINGS[sign] for at, sign in zip(listed, history, strict=True) if sign != " "}
    assert str(Measured(seen, listed)) == found


def test_the_last_patch_of_each_minor_release_is_run():
    listed = [Version(text) for text in ["1.0.0", "1.0.1", "1.0.2", "1.1.0", "1.1.1", "2.0"]]
    assert sorted(map(str, wanted(listed, {}))) == ["1.0.0", "1.0.2", "1.1.1", "2.0"]


def test_a_bug_that_came_and_went_within_a_minor_release_is_sought_where_it_was_entered():
    listed = [Version(f"1.0.{patch}") for patch in range(5)]
    ends = dict.fromkeys((listed[0], listed[-1]), Seen.NO_BUG)
    assert not wanted(listed, ends)
    assert wanted(listed, ends, entered=[listed[2]]) == {listed[2]}


@pytest.fixture
def empty_file(tmp_path, monkeypatch):
    (file := tmp_path / "measured.json").write_text('{"format": 1, "releases": {}, "bugs": {}}')
    monkeypatch.setattr(releases, "FILE", file)
    releases.stored.cache_clear()
    yield file
    releases.stored.cache_clear()


def test_a_survey_shares_runs_steps_over_what_does_not_install_and_resumes(
    tmp_path, monkeypatch, write_wheel, empty_file
):
    for version, total in (("1.0.0", 2), ("1.0.2", 3), ("1.0.3", 3)):
        write_wheel(tmp_path / "index", "mine", version, {"mine.py": f"TOTAL = {total}"})
    for name, value in (("PIP_NO_INDEX", 1), ("PIP_FIND_LINKS", tmp_path / "index")):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(release_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(measuring, "_TORCH", [])
    (script := tmp_path / "total.py").write_text(f"""
import sys
sys.path.append({str(measuring.REPRODUCERS)!r})
import verdict, mine
with open({str(tmp_path / "runs")!r}, "a") as runs: runs.write("x")
verdict.conclude(mine.TOTAL != 2)
""")
    entries = (
        f'[[bug]]\nid = "{name}"\nengine = "ddp"\ncause = "c"\ncrash = "c"\nreproducer = "{script}"'
        for name in "ab"
    )
    (ledger := tmp_path / "ledger.toml").write_text("\n".join(["format = 1", *entries]))
    for _ in range(2):
        listed = [Version(f"1.0.{patch}") for patch in range(4)]
        measuring.Survey("mine", read_ledgers([ledger]), listed).run()
        assert (tmp_path / "runs").read_text() == "xxx"
    assert {str(measured(name)) for name in "ab"} == {"first bad 1.0.2; still bad in 1.0.3"}
    assert json.loads(empty_file.read_text())["releases"] == {"mine": ["1.0.0", "1.0.2", "1.0.3"]}


def test_a_release_brings_only_the_libraries_whose_installed_release_it_rules_out(
    tmp_path, monkeypatch, write_wheel
):
    requires = ["pytest<1", "packaging>=1", "absent==1", "torch==1", "ruff==0; extra == 'dev'"]
    write_wheel(tmp_path / "index", "mine", "1.0", {}, requires)
    for version in ("0.1", "0.2", "1.0"):
        write_wheel(tmp_path / "index", "pytest", version, {})
    for name, value in (("PIP_NO_INDEX", 1), ("PIP_FIND_LINKS", tmp_path / "index")):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(release_cache, "cache_folder", lambda: tmp_path)
    folders = release_cache.with_requirements("mine", "1.0")
    assert [folder.name for folder in folders] == ["mine-1.0", "pytest-0.2"]


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        measuring.main(["deepsped"])
    assert "deepspeed" in capsys.readouterr().err


def test_what_was_measured_agrees_with_the_entries():
    bugs = {bug.id: bug for bug in read_ledgers(built_in_files())}
    assert releases.stored()["bugs"].keys() <= bugs.keys()
    for bug in bugs.values():
        seen = measured(bug.id).seen
        assert not [r for r in seen if seen[r] is Seen.NO_BUG and bug.is_entered_for(str(r))], (
            bug.id
        )


def test_measuring_adds_no_bug_to_the_pinned_releases():
    pins = (measuring.REPRODUCERS.parents[1] / "ci" / "constraints.txt").read_text()
    for bug in read_ledgers(built_in_files()):
        release = library_version(bug.its_library).partition("+")[0]
        if f"=={release}" in pins:
            assert (bug.on(release) is Seen.BUG) == bug.is_entered_for(release), bug.id
