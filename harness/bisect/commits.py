"""The commits of a repository, searched by git's own bisect in a worktree of its own."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from harness.bisect.history import Invocation, IsBad, Unusable
from harness.case import UsageError
from harness.results.checkout import git

_MARKS = {True: "bad", False: "good", None: "skip"}
_SHELL_WORD = re.compile(r"[^\s'\";&|=]+")
_PYTEST_PATH = re.compile(r"(--[\w-]+=)?([^-].*?)(::.*)?")
_TAKES_NO_PATH = ("-k", "-m", "-n", "-o", "-p", "-W", "--pyargs")
_FOUND = re.compile(r"^([0-9a-f]{40,}) is the first '?bad'? commit", re.MULTILINE)


class Commits:
    def __init__(self, repository: Path, good: str, bad: str) -> None:
        given = repository.expanduser().resolve()
        if not given.is_dir() or _git(given, "rev-parse", "--git-dir", check=False).returncode:
            raise UsageError(f"{repository} is no git repository")
        # A folder within it is where the package lies.
        self._prefix = _git(given, "rev-parse", "--show-prefix").stdout.strip()
        self.repository = given.parents[self._prefix.count("/") - 1] if self._prefix else given
        self.good, self.bad = map(self._resolved, (good, bad))
        is_ancestor = ("merge-base", "--is-ancestor", self.bad, self.good)
        if not _git(self.repository, *is_ancestor, check=False).returncode:
            raise UsageError(f"the good commit, {good}, must be older than the bad one, {bad}")

    def _resolved(self, name: str) -> str:
        arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        if not (commit := _git(self.repository, *arguments, check=False).stdout.strip()):
            raise UsageError(f"{self.repository} has no commit {name!r}")
        return commit

    def open(self, worktree: Path) -> None:
        self._worktree = worktree
        self.close()  # what a killed run left
        add = ("worktree", "add", "--force", "--detach", "--no-checkout")
        _git(self.repository, *add, str(worktree), self.bad)

    def close(self) -> None:
        remove = ("worktree", "remove", "--force", "--force", str(self._worktree))
        _git(self.repository, *remove, check=False)
        shutil.rmtree(self._worktree, ignore_errors=True)

    def describe(self, version: str) -> str:
        return _git(self.repository, "log", "-1", "--format=%h %s", version).stdout.strip()[:72]

    def set_up(self, version: str, words: list[str]) -> Invocation:
        try:
            self._check_out(version)
            # Bytecode is known by its source's size and second, which two commits can share.
            _git(self._worktree, "clean", "--force", "-d", "-x")
        except UsageError as error:
            raise Unusable(str(error)) from None
        root = self._worktree / self._prefix
        if words[0] == "pytest":
            return self._for_pytest(words, [root, root / "src"])
        lacking: dict[Path | None, None] = {}

        def moved(word: str) -> str:
            own, file = self._in_worktree(word)
            lacking[file] = None
            return own

        def moved_within(found: re.Match[str]) -> str:
            return found[0] if (own := moved(found[0])) == found[0] else shlex.quote(own)

        # A word of `compare` may be a whole line for the shell.
        own_words = [
            _SHELL_WORD.sub(moved_within, word)
            if words[0] == "compare" and " " in word
            else moved(word)
            for word in words
        ]
        note = "".join(f", with your checkout's {file}" for file in lacking if file)
        return Invocation([root, root / "src"], own_words, note)

    def _for_pytest(self, words: list[str], python_path: list[Path]) -> Invocation:
        """It runs in the worktree, or it would import the checkout's code beside its tests."""
        own, note, here = [words[0]], "", Path.cwd()
        for before, word in itertools.pairwise(words):
            found = None if before in _TAKES_NO_PATH else _PYTEST_PATH.fullmatch(word)
            paths = [(start / found[2]) for start in (here, self.repository)] if found else []
            path = next((path.resolve() for path in paths if os.path.exists(path)), None)
            if found and path:
                if path.is_relative_to(self.repository):
                    name = path.relative_to(self.repository)
                    if self._lend(name):
                        note += f", with your checkout's {name}"
                    if self._is_in_both_ends(name) or (self._worktree / name).exists():
                        path = self._worktree / name
                word = f"{found[1] or ''}{path}{found[3] or ''}"
            own.append(word)
        if here.is_relative_to(self.repository):
            here = self._worktree / here.relative_to(self.repository)
            here.mkdir(parents=True, exist_ok=True)
        elif any(str(self._worktree) in word for word in own):
            here = self._worktree
        return Invocation(python_path, own, note, here)

    def _lend(self, name: Path) -> bool:
        """Copies in tests that are newer than the good end, as one written for this bug is."""
        source, target = self.repository / name, self._worktree / name
        holds_tests = source.suffix == ".py" or any(source.glob("*.py"))
        if target.exists() or self._is_in_both_ends(name) or not holds_tests:
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, target)
        return True

    def _is_in_both_ends(self, name: Path) -> bool:
        objects = (f"{end}:./{name}" for end in (self.good, self.bad))
        return not any(git(self.repository, "cat-file", "-e", it).returncode for it in objects)

    def _check_out(self, version: str) -> None:
        """A partial clone may lack large files, such as pictures, that no check needs."""
        checkout = ("checkout", "--quiet", "--force", "--detach", version)
        problem = _git(self._worktree, *checkout, check=False).stderr.strip()
        arrived = _git(self._worktree, "rev-parse", "HEAD").stdout.strip() == version
        if not arrived or _git(self._worktree, "ls-files", "--deleted", "*.py").stdout:
            raise Unusable(f"git cannot check it out: {problem}")

    def _in_worktree(self, word: str) -> tuple[str, Path | None]:
        """A file that it names is that of the commit. Also returns one that it lacks."""
        found = re.fullmatch(r"(--engine(?:-config)?=)?([^-].*?)(:\w+)?", word)
        path = Path(found[2]).expanduser().resolve() if found else None
        if found and path and path.suffix and path.is_relative_to(self.repository):
            name = path.relative_to(self.repository)
            if os.path.isfile(self._worktree / name):
                return f"{found[1] or ''}{self._worktree / name}{found[3] or ''}", None
            if os.path.isfile(path):
                return word, name
        return word, None

    def mismatch(self, version: str, imported: dict[str, str]) -> str | None:
        return None

    def search(self, is_bad: IsBad, say: Callable[[str], None]) -> list[str]:
        # Without a checkout, so that a verdict that is already known costs nothing.
        step = self._bisect("start", "--no-checkout", self.bad, self.good)
        while not (found := _FOUND.search(step.stdout)):
            if "skip'ped commits left" in step.stdout:
                return re.findall("^[0-9a-f]{40,}$", step.stdout, re.MULTILINE)[::-1]
            if step.returncode:
                raise UsageError(f"git bisect stopped: {(step.stdout + step.stderr).strip()}")
            say(step.stdout.splitlines()[0].removeprefix("Bisecting: "))
            commit = _git(self._worktree, "rev-parse", "BISECT_HEAD").stdout.strip()
            step = self._bisect(_MARKS[is_bad(commit)], commit)
        return [found[1]]

    def _bisect(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return _git(self._worktree, "bisect", *arguments, check=False)


def _git(folder: Path, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    try:
        done = git(folder, *arguments)
    except FileNotFoundError:
        raise UsageError("--repo needs git, which is not on the PATH") from None
    if check and done.returncode:
        raise UsageError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done
