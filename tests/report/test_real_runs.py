"""From real runs to what a browser shows."""

import platform
import sys

from harness.cli.main import main


def test_a_sound_night_says_so_and_opens_no_case(report, nights, read):
    page = report(nights / "before")
    assert page.inner_text("h1") == "Nothing new is wrong; 1 known failure"
    assert page.get_attribute("#verdict", "class") == "good"
    assert page.is_hidden("#case")
    counts = ["0 New failures", "1 Known failures", "1 Did not run", "6 Passed"]
    assert page.locator("#groups button").all_inner_texts() == counts
    assert "it needs eight GPUs" in read(page, "test_large").inner_text()
    assert "No difference beyond rounding" in read(page, "Sound").inner_text()


def test_a_new_failure_comes_first_and_reads_as_a_finding(report, nights, read):
    page = report(nights / "after" / "stable")
    assert page.inner_text("h1") == "3 new failures; 1 known failure"
    assert page.locator("#list h2").first.inner_text() == "New failures 3"
    case = read(page, "Doubling")
    assert case.locator(".finding").inner_text() == "Wrong gradient at step 1"
    told = dict(zip(*(case.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert "2.00x the truth" in told["Likely cause"]
    assert "weights' gradient is wrong" in told["First module"]
    assert "times the bound" in told["How large"]
    assert platform.node() in told["Machine"]
    assert "0.0.weight" in case.locator("#tensors .wrong th").all_inner_texts()
    assert "--engine training.py:Doubling" in case.locator(".command pre").inner_text()


def test_a_new_fault_comes_before_a_known_one_of_the_same_case(report, nights, read):
    case = read(report(nights / "after" / "stable"), "Hasty")
    assert case.locator(".finding").inner_text() == "Wrong update at step 1"
    known = case.locator("li", has_text="a known bug explains this one").first
    assert known.inner_text().startswith("Wrong gradient at step 1")


def test_a_users_own_test_reads_as_a_finding(report, nights, read):
    case = read(report(nights / "after" / "stable"), "test_sum")
    assert case.locator(".finding").inner_text() == "Wrong total in call 1 of assert_agrees"
    assert case.locator("#tensors .wrong").count()
    assert case.locator(".command pre").inner_text().startswith("pytest training.py::test_sum")


def test_a_bug_of_a_users_own_ledger_is_described(report, nights, read):
    bug = read(report(nights / "after"), "Halving").locator(".bug")
    assert bug.locator("h3").inner_text() == "The gradient is halved; nobody knows why"
    link = "https://example.com/issues/7"
    told = ["It is divided by the ranks twice.", "torch >=2", link, "halving"]
    assert bug.locator("dd").all_inner_texts() == told


def test_a_killed_run_is_no_skip(report, nights, read):
    page = report(nights / "after" / "newest")
    assert page.inner_text("h1") == "The run was cut short; nothing new is wrong in the rest"
    assert page.get_attribute("#verdict", "class") == "bad"
    assert "newest: The run was killed" in page.inner_text("#verdict")
    assert page.locator("#list h2").all_inner_texts() == ["Cut short 2", "Passed 1"]
    assert "killed in this test" in read(page, "test_killed").inner_text()


def test_several_rows_are_told_apart(report, nights):
    page = report(nights / "after")
    assert page.inner_text("h1") == "3 new failures; the run was cut short; 1 known failure"
    assert page.locator("#environments b").all_inner_texts() == ["newest: ", "stable: "]
    assert page.locator(".entry", has_text="test_a_first").count() == 2
    page.select_option("[name=environment]", "newest")
    assert page.inner_text("#count") == "3 of 11 results"


def test_what_changed_since_an_earlier_night_comes_first(report, nights, read):
    page = report(nights / "after" / "stable", since=nights / "before")
    assert page.inner_text("h1") == "3 regressions; 1 known failure"
    assert page.inner_text("#since").endswith(": newly diverges (3)")
    assert page.locator("#list h2").first.inner_text() == "Newly diverges 3"
    assert "Before: agrees" in read(page, "Doubling").inner_text()

    page = report(nights / "before", since=nights / "after" / "stable")
    assert page.inner_text("h1") == "Nothing new is wrong; 1 known failure"
    assert page.locator("#list h2").first.inner_text() == "Fixed 3"


SCRIPT = """
import sys, torch
torch.manual_seed(0)
model, batch = torch.nn.Linear(4, 3), torch.randn(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    (model(batch).square().mean() * int(sys.argv[1])).backward()
    optimizer.step()
"""


def test_a_compared_script_reads_as_a_finding(report, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--steps=2", "--timeout=120", "--results=r", f"--baseline={sys.executable} train.py 1"]
    assert main(["compare", *flags, "--", sys.executable, "train.py", "4"]) == 1
    case = read(report(tmp_path / "r"), "train.py 4")
    assert case.locator(".finding").inner_text() == "Wrong gradient at step 1"
    assert sorted(case.locator("#tensors .wrong th").all_inner_texts()) == ["bias", "weight"]
    assert case.locator(".command pre").inner_text().startswith("shardcheck compare --baseline")
