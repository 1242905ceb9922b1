"""Filters, the address and the keyboard."""

from dataclasses import replace

import pytest

from harness.results.record import Standing


@pytest.fixture
def page(report, diverging):
    def copy(model, precision, **changes):
        case = diverging.case | {"model": model, "precision": precision}
        return replace(
            diverging, id=f"{model}-{precision}", case=case, command=f"run {model}", **changes
        )

    sound = {"outcome": Standing.AGREES, "measures": (), "stand_ins": ("fp16 kernels",)}
    return report(
        [
            copy("bert", "fp16"),
            copy("gpt2", "bf16", known="a-bug: as in fp16"),
            copy("llama", "bf16", known="a-crash: it crashes", outcome=Standing.CRASHES),
            *(
                copy(f"net{n}", "fp32", message="stand-ins for fp16 kernels", **sound)
                for n in range(10)
            ),
        ]
    )


def listed(page):
    return page.eval_on_selector_all("[data-name]", "(all) => all.map((one) => one.dataset.name)")


def test_the_view_outlasts_a_reload_and_a_visit_elsewhere(page, read):
    page.fill("#search", "net")
    page.fill("#search", "gpt")
    page.select_option("[name=precision]", "bf16")
    page.click("#groups .known")
    read(page, "gpt2")
    page.select_option("#quantity", "loss")
    page.select_option("#step", "5")
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        controls = ("#search", "[name=precision]", "#quantity", "#step")
        assert list(map(page.input_value, controls)) == ["gpt", "bf16", "loss", "5"]
        assert page.get_attribute("#groups .known", "aria-pressed") == "true"
        assert listed(page) == ["gpt2-bf16"]
    for _ in ("case", "group", "precision", "search"):
        page.go_back()
    page.wait_for_selector("#count:text-is('13 results')")
    assert (page.input_value("#search"), page.is_hidden("#case")) == ("", True)


def test_a_link_leads_to_its_case_or_says_why_not(page, read):
    read(page, "bert")
    home = page.url.partition("#")[0]
    page.goto(f"{home}#case=gpt2-bf16")
    page.wait_for_selector(".command :text-is('run gpt2')")
    for link, said in (("gone", "Not in this report"), ("bert-fp16&model=gone", "Hidden by the")):
        page.goto(f"{home}#case={link}")
        page.wait_for_selector(f"#case h2:has-text('{said}')")
        assert page.locator(".command").count() == 0
    assert page.input_value("[name=model]") == "gone"


def test_the_panel_and_the_counts_follow_the_filters(page, read):
    read(page, "bert")
    page.select_option("[name=precision]", "bf16")
    assert page.is_hidden("#case")
    assert page.locator("#groups b").all_inner_texts() == ["0", "2", "0", "0"]
    assert page.inner_text("h1") == "1 new failure; 2 known failures"


def test_known_failures_keep_their_outcome(page):
    assert page.locator(".badge.known").all_inner_texts() == ["diverges", "crashes"]
    page.select_option("[name=outcome]", "diverges")
    assert listed(page) == ["bert-fp16", "gpt2-bf16"]


def test_a_search_for_a_precision_finds_only_its_cases(page):
    page.fill("#search", "FP16")
    assert listed(page) == ["bert-fp16"]
    page.fill("#search", "too often bf16")
    assert listed(page) == ["gpt2-bf16"]


def test_the_keyboard_alone_reaches_reads_and_copies(page):
    for key in ("Tab", "Enter", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("#case:focus #tensors")
    page.keyboard.press("End")
    page.wait_for_function("() => document.getElementById('case').scrollTop > 0")
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    assert page.inner_text(":focus") == "run gpt2"
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector(":text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == "run gpt2"
    page.keyboard.press("Escape")
    page.wait_for_selector(".entry:focus:has-text('gpt2')")
    assert page.is_hidden("#case")


def test_a_triple_click_selects_just_the_command(page, read):
    read(page, "bert").locator(".command pre").click(click_count=3)
    assert page.evaluate("getSelection().toString()").strip() == "run bert"


def test_another_case_opens_at_its_top(page, read):
    case = read(page, "bert")
    assert case.evaluate("(panel) => (panel.scrollTop = 200, panel.scrollTop)") > 0
    assert read(page, "gpt2").evaluate("(panel) => panel.scrollTop") == 0


def test_every_result_of_a_long_list_can_be_reached(report, diverging):
    sound = replace(diverging, outcome=Standing.AGREES, measures=())
    page = report([diverging, *(replace(sound, id=str(number)) for number in range(210))])
    assert len(listed(page)) < 20
    page.click(".more")
    page.click(".more")
    page.reload()
    assert len(listed(page)) == 211


def test_a_cell_of_the_overview_filters_the_list(page):
    page.click("#overview button.new")
    assert listed(page) == ["bert-fp16"]
