"""Holds the manual to the code. Its worked examples run in test_command_line.py."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import PAGES, ROOT, anchors, code_block, code_blocks, links, other_commands, sessions

import harness
from harness.cli import check
from harness.cli.main import COMMANDS, _parse
from harness.engines.catalog import BUILT_IN, declarations_of
from harness.engines.versions import library_version
from harness.ledger.files import read_ledgers
from harness.nightly.rows import read_rows

# These depend on the machine, or on which tensor rounding makes the worst.
NOT_COMPARED = ("ran with:", "tensors:")
# In all other lines, any number will do for the one that is shown.
EXACT = ("first bad:", "first module:", "likely cause:", "repeat:", "smallest:")
NUMBER = r"\d+(?:\.\d+)*(?:e[+-]\d+)?"
PINNED = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "ci/constraints.txt").read_text(), re.MULTILINE))


def pages_with(find):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if list(find(page))], ids=lambda page: page.name
    )


def pattern_of(line):
    """`...` stands for anything."""
    number = "(?!)" if line.startswith(EXACT) else NUMBER
    parts = (map(re.escape, re.split(number, part)) for part in line.split("..."))
    return ".*".join(NUMBER.join(part) for part in parts)


def missing_from(output, shown):
    """Those of the shown lines that the output lacks, or has in another order."""
    lines, missing = [line.strip() for line in output.splitlines()], []
    for line in map(str.strip, shown):
        if line not in ("", "...") and not line.startswith(NOT_COMPARED):
            hits = [at for at, real in enumerate(lines) if re.fullmatch(pattern_of(line), real)]
            if hits:
                del lines[: hits[0] + 1]
            else:
                missing.append(line)
    return missing


def test_output_that_says_something_else_is_noticed():
    shown = ["a agrees", "error: 0.1 against ...", "first bad: step 1", "..."]
    assert missing_from("a agrees\nerror: 2e-07 against 3\nfirst bad: step 1", shown) == []
    assert missing_from("a diverges\nerror: 1\nfirst bad: step 2", shown) == shown[:3]


@pages_with(sessions)
def test_the_commands_print_what_is_shown(page, shardcheck, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    status = None
    for command, shown in sessions(page):
        if command == "echo $?":
            assert shown == [str(status)]
            continue
        # Another release may lack the bugs that are shown.
        library = "deepspeed" if "deepspeed" in command else "torch"
        if library_version(library).partition("+")[0] != PINNED[library]:
            pytest.skip(f"the manual shows {library} {PINNED[library]}")
        status, output = shardcheck(command.removeprefix("shardcheck "))
        assert status in (0, 1), f"$ {command}\n{output}"
        assert missing_from(output, shown) == [], f"$ {command}\n{output}"


def require_valid_check(arguments):
    if arguments.engine in BUILT_IN:
        declarations_of(arguments.engine).options_from(check.options_of(arguments))


@pages_with(other_commands)
def test_the_other_commands_parse(page, pytestconfig):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in other_commands(page):
        words = shlex.split(line.partition(" > ")[0], comments=True)
        for flag in re.findall(r"--dist-[\w-]+", line):
            pytestconfig.getoption(flag)
        if "make" in words:
            assert words[words.index("make") + 1] in targets, line
        if "shardcheck" not in words:
            continue
        command, *rest = words[words.index("shardcheck") + 1 :]
        arguments = _parse([command, *rest])
        if command == "check":
            require_valid_check(arguments)
        elif command in ("shrink", "bisect") and arguments.words[0] not in ("pytest", "compare"):
            require_valid_check(check.parse(arguments.words))


@pytest.mark.usefixtures("warm_start")
def test_the_tests_that_are_shown_pass(tmp_path):
    blocks = code_blocks("dist-tests.md", "python")
    for number, block in enumerate(blocks):
        (tmp_path / f"test_shown_{number}.py").write_text(block)
    command = [sys.executable, "-m", "pytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
    assert all(f"test_shown_{number}.py ." in done.stdout for number in range(len(blocks)))


def test_the_files_that_are_shown_can_be_read(tmp_path):
    (file := tmp_path / "shown.toml").write_text(code_block("known-bugs.md", "toml"))
    assert read_ledgers([file])
    file.write_text(code_block("nightly.md", "toml"))
    assert read_rows(file)


def test_every_flag_and_public_name_is_in_the_manual(shardcheck):
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.stem != "CHANGELOG")
    helps = "".join(shardcheck(f"{command} --help")[1] for command in COMMANDS if command != "run")
    plugin = "".join(file.read_text() for file in (ROOT / "pytest_shardcheck").glob("*.py"))
    flags = re.findall(r"^  (--[\w-]+)", helps, re.MULTILINE) + re.findall(r"--dist-[\w-]+", plugin)
    names = {*flags, *COMMANDS, *BUILT_IN, *harness.__all__}
    assert names - set(re.findall(r"[\w-]+", text)) == set()


@pages_with(links)
def test_the_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_pages_that_other_files_name_exist():
    folders = (
        "harness components_to_test pytest_shardcheck suites benchmarks examples ci .ci .github"
    )
    files = [file for folder in folders.split() for file in (ROOT / folder).rglob("*")]
    named = {
        name
        for file in [*files, ROOT / "Makefile", ROOT / "pyproject.toml"]
        if file.is_file() and file.suffix != ".pyc"
        for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.\w+", file.read_text(errors="replace"))
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
