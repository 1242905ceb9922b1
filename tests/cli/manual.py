"""Reads the manual: its code blocks, the commands in them, and its links."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def code_blocks(page, language):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def code_block(page, language):
    return code_blocks(page, language)[0]


def prose(page):
    return re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def sessions(page):
    """Each command of the `console` blocks, with the lines that are shown as its output."""
    for block in code_blocks(page, "console"):
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, *shown = entry.splitlines()
            yield " ".join(command.split()), shown


def other_commands(page):
    """The lines of the `sh` blocks, and the spans of the prose that could be typed as they are."""
    for block in code_blocks(page, "sh"):
        yield from block.replace("\\\n", "").splitlines()
    yield from re.findall(r"`(make [^`]+|shardcheck [^`]* -[^`]+)`", prose(page))


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in found if not link.startswith(("http://", "https://"))]


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall("^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
