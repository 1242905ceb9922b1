"""Joins a script and what it uses of its helper modules into one file."""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness.case import UsageError

# The file of a module that is to be copied in, or None for one that stays an import.
Finder = Callable[[str], Path | None]


class Bundle:
    def __init__(self, source: str, find: Finder, prepare: Callable[[str], str] = str) -> None:
        """`prepare` may change a helper's source before it is read."""
        self._find, self._prepare = find, prepare
        self._modules: dict[str, _Module] = {}
        self._imports: dict[str, set[str]] = {}  # names by module, and "" for the module itself
        self._owners: dict[str, _Module] = {}
        main = _Module(source)
        for statement in main.statements:
            self._keep(main, statement)
        self._main = main

    @property
    def packages(self) -> set[str]:
        """That it imports, at its top or inside a function."""
        nodes = ast.walk(ast.parse(self.text))
        imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
        return {module.partition(".")[0] for node in imports for module, *_ in _bound_by(node)}

    @property
    def text(self) -> str:
        modules = list(self._in_order(self._main, set()))
        # A helper that needs no library may be there to act before one is imported.
        early = [module for module in modules[:-1] if module.acts and module.needs_no_library]
        parts = [
            self._main.docstring,
            self._import_lines(standard=True),
            _text_of(early),
            self._import_lines(standard=False),
        ]
        head = "\n\n".join(filter(None, (part.strip("\n") for part in parts)))
        return head + _text_of(module for module in modules if module not in early) + "\n"

    def _import_lines(self, standard: bool) -> str:
        own = {key: names for key, names in self._imports.items() if _is_standard(key) == standard}
        plain = [f"import {module}" for module, names in own.items() if "" in names]
        named = [
            f"from {module} import {', '.join(sorted(names - {''}))}"
            for module, names in own.items()
            if names - {""}
        ]
        return "\n".join([*sorted(plain), *sorted(named)])

    def _in_order(self, module: "_Module", seen: set["_Module"]) -> Iterator["_Module"]:
        if module not in seen:
            seen.add(module)
            for name, *_ in module.imported.values():
                if name in self._modules:
                    yield from self._in_order(self._modules[name], seen)
            yield module

    def _keep(self, module: "_Module", statement: ast.stmt) -> None:
        if statement in module.kept:
            return
        module.kept.add(statement)
        for name in _defined_by(statement):
            if self._owners.setdefault(name, module) is not module:
                module.renamed[name] = f"{name}_{len(self._modules)}"
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self._need(module, node.id)

    def _need(self, module: "_Module", name: str) -> str:
        """Returns what it is called in the one file."""
        for statement in module.defining.get(name, ()):
            self._keep(module, statement)
        for source, original, spelling in module.all_imports(name):
            if (file := self._find(source)) is None:
                target = source if original else spelling
                self._imports.setdefault(target, set()).add(spelling if original else "")
                continue
            helper = self._helper(source, file)
            if not original or not helper.knows(original):
                raise UsageError(
                    f"it imports the module {source} as a whole, which cannot be joined"
                )
            module.renamed[name] = self._need(helper, original)
        return module.renamed.get(name, name)

    def _helper(self, name: str, file: Path) -> "_Module":
        if name not in self._modules:
            helper = self._modules[name] = _Module(self._prepare(file.read_text("utf-8-sig")))
            for statement in helper.acts:
                self._keep(helper, statement)
        return self._modules[name]


class _Module:
    def __init__(self, source: str) -> None:
        tree, self._lines = ast.parse(source), source.splitlines()
        body, self.docstring = tree.body, ""
        if ast.get_docstring(tree):
            self.docstring, body = self._text_of(body[0]), body[1:]
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        self.statements = [node for node in body if node not in imports]
        self.defining: dict[str, list[ast.stmt]] = {}
        for statement in self.statements:
            for name in _defined_by(statement):
                self.defining.setdefault(name, []).append(statement)
        self._bindings = [binding for node in imports for binding in _bound_by(node)]
        self.imported = {_bound_name(binding): binding for binding in self._bindings}
        self.needs_no_library = all(_is_standard(module) for module, *_ in self._bindings)
        # What it does as it is imported.
        self.acts = [s for s in body if isinstance(s, ast.Expr) and isinstance(s.value, ast.Call)]
        self.kept: set[ast.stmt] = set()
        self.renamed: dict[str, str] = {}

    def all_imports(self, name: str) -> list[tuple[str, str, str]]:
        """`import a.b` and `import a.c` both bind `a`."""
        return [binding for binding in self._bindings if _bound_name(binding) == name]

    def knows(self, name: str) -> bool:
        return name in self.imported or name in self.defining

    def kept_text(self) -> Iterator[str]:
        was_short = False
        for statement in filter(self.kept.__contains__, self.statements):
            text = self._text_of(statement)
            for old, new in self.renamed.items():
                text = re.sub(rf"(?<![\w.\"']){old}\b(?!=[^=])", new, text)
            is_short = isinstance(statement, ast.Assign | ast.AnnAssign)
            yield ("\n" if is_short and was_short else "\n\n\n") + text
            was_short = is_short

    def _text_of(self, statement: ast.stmt) -> str:
        start = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        while start > 1 and self._lines[start - 2].startswith("#"):
            start -= 1
        return "\n".join(self._lines[start - 1 : statement.end_lineno])


def _text_of(modules: Iterable[_Module]) -> str:
    return "".join(part for module in modules for part in module.kept_text())


def _is_standard(module: str) -> bool:
    return re.split("[. ]", module)[0] in sys.stdlib_module_names


def _bound_by(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """The module, the name that is taken from it if any is, and how the import is spelled."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield alias.name, "", ast.unparse(alias)
        else:
            yield "." * node.level + (node.module or ""), alias.name, ast.unparse(alias)


def _bound_name(binding: tuple[str, str, str]) -> str:
    return binding[2].split()[-1].partition(".")[0]


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)}
