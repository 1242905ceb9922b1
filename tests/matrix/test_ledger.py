import ast
import dataclasses
from pathlib import Path

import pytest

from harness.case import Case, UsageError
from harness.engines.trainers import TRAINERS
from harness.judge.verdict import Finding, Verdict
from harness.ledger.bugs import explain
from harness.ledger.files import built_in_files, read_ledgers
from harness.matrix.trainers import trainer_cases

REPRODUCERS = Path(__file__).parents[2] / "suites" / "reproducers"
LEDGER = """format = 1
[[bug]]
id = "mine"
engine = "colossalai-zero"
cause = "It is café time."
when = [{ stage = 2, precision = ["fp16", "bf16"] }, { tied = true, clip = true }]
unless = { world_size = 1 }
quantity = "gradient"
situation = "scale grows"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return read_ledgers([tmp_path / "mine.toml"])

    return read


@pytest.mark.parametrize(
    ("settings", "concerned"),
    [
        ({"options": {"stage": 2}, "precision": "fp16"}, True),
        ({"options": {"stage": 2}, "precision": "fp16", "world_size": 1}, False),
        ({"options": {"stage": 2}}, False),
        ({"precision": "fp16"}, False),
        ({"model": "gpt2", "clip": 0.5}, True),
        ({"model": "gpt2"}, False),
        ({"model": "gpt2", "clip": 0.5, "engine": "ddp"}, False),
    ],
)
def test_an_entry_concerns_just_the_cases_that_it_names(read, settings, concerned):
    (bug,) = read(LEDGER)
    case = Case(**{"model": "simple_net", "engine": "colossalai-zero", **settings})
    assert bug.concerns(case, "gloo") is concerned


@pytest.mark.parametrize(("versions", "applies"), [(">=2.5", True), ("<2.5", False)])
def test_an_entry_applies_to_its_releases_only(read, versions, applies):
    (bug,) = read(f'{LEDGER}library = "torch"\nversions = "{versions}"')
    assert bug.applies(Case(model="gpt2", engine="colossalai-zero", clip=1.0), "gloo") is applies


def test_an_entry_explains_one_kind_of_failure(read):
    bugs = read(LEDGER)
    known = Finding(3, "scale grows", "gradient", ("w",), (0,), 2.0, 1.0, None)
    new = Finding(1, "training", "gradient", ("w",), (0,), 2.0, 1.0, None)
    assert explain(Verdict((new, known), (), 1, 0, None, ()), bugs, bugs, {}) == (
        tuple(bugs),
        (),
        (new,),
        (),
    )
    assert explain(Verdict((), (), 1, 0, None, ()), bugs, bugs, {}) == ((), tuple(bugs), (), ())


def test_an_entry_is_strict_except_where_it_says_that_it_only_sometimes_shows(read):
    (bug,) = read(f"{LEDGER}sometimes = {{ world_size = 3 }}")
    case = Case(model="gpt2", engine="colossalai-zero", clip=1.0)
    assert bug.must_show(case, "gloo")
    on_three = dataclasses.replace(case, world_size=3)
    assert bug.concerns(on_three, "gloo")
    assert not bug.must_show(on_three, "gloo")


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(LEDGER.replace("\n", "\r\n"), "utf-8-sig") == read(LEDGER)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "", "must begin with `format = 1`"),
        ("format = 1", "format = 2", "unknown format 2"),
        ("[[bug]]", "[[bugs]]", "unknown key 'bugs'"),
        ("when", "wehn", "bug 1: unknown key 'wehn'"),
        ("stage", "stgae", "unknown condition 'stgae'.* stage"),
        ('"bf16"', '"bfloat16"', "unknown precision 'bfloat16'"),
        ("stage = 2", 'stage = "2"', "unknown stage '2'"),
        ("clip = true", "clip = 1.0", "unknown clip"),
        ('"colossalai-zero"', '"zero"', "unknown engine 'zero'.* fsdp2"),
        ('quantity = "gradient"', "", "either `quantity` or `crash`"),
        ('quantity = "gradient"', 'crash = "("', "bug 1: missing \\)"),
        ('id = "mine"', 'id = "mine"\ntimeout = 5', "goes with `crash`"),
        ('quantity = "gradient"', 'crash = "x"\ntimeout = "5s"', "positive number of seconds"),
        ('id = "mine"', "id = 7", "id must be text"),
        ('id = "mine"', "id = mine", "line 3"),
        ('id = "mine"', 'id = "mine"\nversions = "0.5"', "Invalid specifier"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(UsageError, match=f"mine.toml.*{message}"):
        read(LEDGER.replace(old, new))


@pytest.mark.parametrize("condition", ['world_size = "1"', 'model = "gtp2"'])
def test_a_condition_that_no_case_can_meet_is_pointed_out(read, condition):
    with pytest.warns(UserWarning, match="no case has"):
        read(LEDGER.replace("world_size = 1", condition))


@pytest.mark.parametrize("bug", read_ledgers(built_in_files()), ids=lambda bug: bug.id)
def test_a_built_in_entry_has_its_releases_its_evidence_and_a_case(bug, cases_in):
    assert bug.versions
    assert bug.link or (REPRODUCERS / bug.reproducer).is_file()
    on_eight_ranks = all(condition.get("world_size") == (8,) for condition in bug.when)
    tier = "nightly" if on_eight_ranks else "full"
    cases = (case for name in bug.engines for case in cases_in(name, tier))
    if bug.engines[0] in TRAINERS:
        cases = trainer_cases("nightly")
    suites = [*REPRODUCERS.parent.glob("test_*.py"), *REPRODUCERS.parent.glob("script_*/*.toml")]
    has_a_suite = any(bug.id in path.read_text() for path in suites)
    backends = ("gloo", "emulated")
    assert has_a_suite or any(bug.concerns(case, backend) for case in cases for backend in backends)


@pytest.mark.parametrize(
    ("on_gloo", "on_nccl"),
    [
        ("SIGSEGV", "CUDA error: an illegal memory access was encountered"),
        ("SIGABRT", "did not finish the call\nlast collective: nccl:all_reduce"),
        ("did not finish", "did not finish the call\nlast collective: nccl:all_reduce"),
    ],
)
def test_a_crash_that_nccl_shows_otherwise_is_known_there_too(on_gloo, on_nccl):
    bugs = [b for b in read_ledgers(built_in_files()) if b.crash and on_gloo in b.crash.pattern]
    bugs = [bug for bug in bugs if any(own.get("backend") != ("gloo",) for own in bug.when)]
    assert bugs
    assert [bug.id for bug in bugs if not bug.explains_crash(RuntimeError(on_nccl))] == []


def test_an_entry_tells_the_cuda_branch_from_nccl_itself(read):
    def backends(condition):
        (bug,) = read(LEDGER.replace("tied = true", condition))
        case = Case(model="gpt2", engine=bug.engines[0], clip=1.0)
        return [name for name in ("gloo", "emulated", "nccl") if bug.concerns(case, name)]

    assert backends('device = "cuda"') == ["emulated", "nccl"]
    assert backends('backend = "nccl"') == ["nccl"]


@pytest.mark.parametrize("path", sorted(REPRODUCERS.glob("*.py")), ids=lambda path: path.name)
def test_a_reproducer_does_not_use_the_harness(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add((node.module or "").split(".")[0])
    assert imported.isdisjoint({"harness", "components_to_test", "suites"})
