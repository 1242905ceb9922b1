"""What the page says of stored results, and of edited copies of them."""

import itertools
import math
from dataclasses import replace

import pytest
from packaging.version import Version

from harness.judge.verdict import Measure
from harness.ledger.releases import Measured, Seen
from harness.results.faults import Fault
from harness.results.known_bugs import KnownBug
from harness.results.record import Standing
from harness.results.run import Run
from harness.results.store import Store, read_results

MARKUP = '</script><img src=x onerror="document.title=1"><!-- $data'
DOTS = "(dots) => dots.map((dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value])"


def measured(record, *measures, step=1):
    faults = (Fault("gradient", "training", step),)
    return replace(record, faults=faults, measures=tuple(Measure("gradient", *m) for m in measures))


def table(page):
    return [row.split("\t") for row in page.locator("#tensors tbody tr").all_inner_texts()]


def test_every_result_of_the_first_release_opens(report, format_1, read):
    page = report(format_1)
    assert page.inner_text("h1") == "2 new failures; 3 known failures"
    for record in read_results(format_1):
        page.evaluate("(name) => location.hash = encodeURIComponent(name)", record.id)  # its links
        page.wait_for_selector(f"#case dd:has-text('{record.id}')")
        assert record.message in page.text_content("#case")
    case = read(page, "colossalai-zero")
    assert (
        case.locator(".finding").inner_text()
        == "Wrong gradient at step 9, when the loss scale grows"
    )
    assert "divided once too often" in case.locator("dl").first.inner_text()
    assert table(page)[0] == ["1.0.weight", "0.116", "5.73e-4", "202×"]  # noqa: RUF001


def test_errors_that_must_be_exact_or_are_not_finite_have_their_own_place(report, diverging, read):
    exact = [("a", 1, 1e-7, 0), ("b", 1, 1e-3, 0), ("c", 1, 10, 0)]
    others = [("d", 1, math.nan, 1), ("e", 1, math.inf, 1), ("f", 1, 10, 1), ("g", 1, 1e12, 1)]
    page = report([measured(diverging, *exact, *others, ("h", 1, 0, 1))])
    read(page, "diverges")
    lanes = ("not-finite", "exact", "bounded", "zero")
    heights = [[y for _, y in page.eval_on_selector_all(f".{lane} circle", DOTS)] for lane in lanes]
    assert list(map(len, heights)) == [2, 3, 2, 1]
    assert all(max(upper) < min(lower) for upper, lower in itertools.pairwise(heights))
    low, middle, high = heights[1]
    assert low - middle == pytest.approx(middle - high, abs=0.01)
    assert low > high
    bound = float(page.get_attribute("line.bound", "y1"))
    assert (bound - heights[2][1]) / (bound - heights[2][0]) == pytest.approx(12, abs=0.01)
    assert [row[:3] for row in table(page)[:5]] == [
        ["d", "NaN", "1"],
        ["e", "inf", "1"],
        ["c", "10", "exact"],
        ["b", "0.001", "exact"],
        ["a", "1e-7", "exact"],
    ]


@pytest.mark.parametrize("steps", [10, 2000])
def test_the_first_bad_step_is_never_hidden(report, diverging, read, steps):
    alike = [(name, s, 5 if s >= 3 else 0.5, 1) for s in range(1, steps + 1) for name in "ab"]
    page = report([measured(diverging, *alike, step=3)])
    read(page, "diverges")
    assert page.locator("text.first-bad").all_text_contents() == ["3", "first bad step"]
    on_top = """(dots) => dots.map((dot) => {
        dot.scrollIntoView({ block: "center" });
        const { x, y, width, height } = dot.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height / 2).dataset.step;
    })"""
    assert page.eval_on_selector_all("circle[data-step='3']", on_top) == ["3", "3"]
    assert page.input_value("#step") == "3"


def test_an_error_just_over_its_bound_is_wrong_though_both_round_alike(report, diverging, read):
    page = report([measured(diverging, ("over", 1, 1.0001, 1), ("at", 1, 1, 1))])
    assert read(page, "diverges").locator("#tensors .wrong th").all_inner_texts() == ["over"]


def test_at_phone_width_names_are_whole_and_the_case_closes(report, diverging, read):
    names = [
        f"bert.encoder.layer.{n}.attention.output.LayerNorm_of_a_long_name.weight" for n in (0, 1)
    ]
    page = report([measured(diverging, (names[0], 1, 3, 1), (names[1], 1, 2, 1))], width=400)
    width = "document.documentElement.scrollWidth"
    assert page.evaluate(width) <= 400
    read(page, "diverges")
    assert [row[:2] for row in table(page)] == [[names[0], "3"], [names[1], "2"]]
    assert page.evaluate(width) <= 400
    page.click("#close")
    assert page.is_hidden("#case")
    assert page.is_visible(".entry")


def test_each_known_bug_has_its_cause_releases_and_link(report, diverging, read, monkeypatch):
    seen = Measured({Version("0.1"): Seen.NO_BUG, Version("0.2"): Seen.BUG})
    monkeypatch.setattr("harness.report.bugs.measured", lambda _: seen)
    known = (
        "deepspeed-stage-0-never-scales-loss: old words; gemini-lost-masters: more; gone: a title"
    )
    case = read(report([replace(diverging, known=known)]), "diverges")
    linked, unreported, gone = case.locator(".bug").all()
    cause, releases, *_ = linked.locator("dd").all_inner_texts()
    assert linked.locator("h3").inner_text().startswith("Stage 0 in fp16 never scales the loss")
    assert "FP16_UnfusedOptimizer" in cause
    assert releases.startswith("deepspeed ")
    assert releases.endswith(f"({seen})")
    assert linked.locator("a[href^='https://github.com/deepspeedai/']").count() == 1
    assert "not reported" in unreported.inner_text()
    assert gone.locator("h3").inner_text() == "gone: a title"


def test_a_failure_without_a_verdict_says_what_was_raised(report, format_1, read):
    finding = read(report(format_1), "crashes").locator(".finding").inner_text()
    assert finding.startswith("ranks 0, 1 raised AttributeError: 'super' object")


def test_a_bug_that_a_failure_only_looks_like_does_not_excuse_it(report, diverging, read):
    fit = "gemini-lost-masters, which was not measured on colossalai 9: a title"
    page = report([replace(diverging, fits=(fit,))])
    assert page.inner_text("h1") == "1 new failure"
    bug = read(page, "diverges").locator(".bug").inner_text()
    assert bug.startswith("Looks like a known bug")
    assert "master weights" in bug


def test_each_case_has_its_own_date_and_machine(report, diverging, read):
    other = replace(diverging, id="b", time="2026-12-01T03:00:00+00:00", devices="nccl on 8 x H100")
    page = report([diverging, replace(other, case=diverging.case | {"model": "other"})])
    assert len(page.locator("#environments p").all()) == 2
    for words, date, machine in (
        ("other", "12-01", "H100"),
        ("simple_net", "12-25", "gloo on CPU"),
    ):
        facts = read(page, words).locator("dl").last.inner_text()
        assert date in facts
        assert machine in facts


def test_users_text_stays_text(report, diverging, read):
    case = diverging.case | {"model": MARKUP, "engine": "constructor"}
    bug = KnownBug("mine", MARKUP, MARKUP, link="javascript:document.title=1")
    texts = dict.fromkeys(("message", "command", "row"), MARKUP) | {"id": f"{MARKUP}\udc80&a=b#"}
    record = replace(diverging, **texts, case=case, known="mine: it", bugs=(bug,))
    page = report([measured(record, (MARKUP, 1, 3, 1))])
    read(page, "diverges")
    for place in (".command pre", "#tensors tbody th", ".bug h3", "details pre"):
        assert page.text_content(f"#case {place}") == MARKUP
    assert bug.link in page.inner_text(".bug")
    assert page.locator("img, a:not([href^='#'])").count() == 0


def test_a_result_that_is_gone_is_listed_without_its_old_verdict(report, diverging, read):
    sound = replace(diverging, id="sound", outcome=Standing.AGREES, case={})
    page = report([sound], since=[sound, diverging])
    assert page.inner_text("h1") == "1 regression"
    assert page.locator("#list h2").first.inner_text() == "No longer runs 1"
    assert "Wrong gradient" not in read(page, "missing").inner_text()


def test_a_regression_has_its_bisect_command(report, diverging, read):
    before = replace(diverging, outcome=Standing.AGREES, versions={"colossalai": "0.4.0"})
    page = report([replace(diverging, known="a bug")], since=[before])
    assert page.inner_text("h1") == "1 regression; 1 known failure"
    assert "colossalai 0.4.0 -> 0.5.0" in page.inner_text("#verdict")
    _, bisect = read(page, "diverges").locator(".command pre").all_inner_texts()
    assert bisect.startswith("shardcheck bisect --releases colossalai --good 0.4.0 --bad 0.5.0")


def test_what_is_neither_new_nor_known_is_not_called_well(report, diverging, tmp_path):
    page = report([diverging], since=[diverging])
    assert page.inner_text("h1") == "Nothing new is wrong; 1 unexplained failure from before"
    assert page.get_attribute("#verdict", "class") == "mixed"

    sound, folder = replace(diverging, id="sound", outcome=Standing.AGREES), tmp_path / "used"
    Store(folder, Run(id="run-1")).put(diverging)
    Store(folder, Run(id="run-2")).put(replace(sound, stale_ledger=True))
    assert report(folder).inner_text("h1") == (
        "Nothing new is wrong; 1 earlier failure not run again; 1 expected failure did not happen"
    )
    (folder / "cut.result.json").write_text("{")
    assert report(folder, status=2).inner_text("h1").startswith("1 result file cannot be read;")


def test_a_run_of_skips_is_not_called_well(report, diverging):
    assert report([replace(diverging, outcome=Standing.SKIPPED)]).inner_text("h1") == "No test ran"
