"""Writes a case as a script that imports only torch and the engine, and runs it."""

import ast
import contextlib
import importlib.util
import inspect
import os
import pprint
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.bundling import Bundle
from harness.case import Case, UsageError, in_a_file
from harness.engines.catalog import declarations_of
from harness.ranks import resolve_backend, settings
from harness.ranks.devices import device_variables
from harness.run.records import versions_of
from harness.shrink.script_settings import template_of
from harness.shrink.templates import small_model
from harness.workload.finding import function_of

_COMMON = ("world_size", "steps", "accumulate", "precision", "optimizer", "clip", "no_sync")
_MODEL = "the_model"
# Some faults show in the weights only once they have added up.
FEWEST_STEPS = 3


def script_of(case: Case) -> str:
    """Raises `UsageError`, with why there is none."""
    template, library = template_of(case), declarations_of(case.engine).library
    file, function = _model_source(case)
    own = {name: getattr(case, name) for name in (*_COMMON, "recompute")} | template.settings
    own["steps"] = max(case.steps, FEWEST_STEPS)
    arguments = "".join(
        f"    {name}={pprint.pformat(value, 4, 90, sort_dicts=False)},\n"
        for name, value in own.items()
    )
    versions = ", ".join(map(" ".join, versions_of(declarations_of(case.engine), case).items()))
    source = f'''"""Training under {case.engine} gives other weights than in one process.

Seen with {versions}. Run it with python, on GPUs or on the CPU.
It exits 1 with the bug, 0 without it, and 125 if it cannot tell.
"""
from types import SimpleNamespace

from harness.shrink.templates.trial import main
from harness.shrink.templates.{template.module} import {template.function}
from {_MODEL} import {function}

CASE = SimpleNamespace(
{arguments})

if __name__ == "__main__":
    main({template.function}, {function}, CASE)
'''

    def find(module: str) -> Path | None:
        if module.partition(".")[0] in ("harness", "components_to_test"):
            spec = importlib.util.find_spec(module)
            return Path(spec.origin) if spec and spec.origin else None
        neighbour = file if module == _MODEL else file.with_name(f"{module.strip('.')}.py")
        return neighbour if neighbour.is_file() else None

    bundle = Bundle(source, find, _without_our_types)
    if others := sorted(bundle.packages - {"torch", library} - sys.stdlib_module_names):
        raise UsageError(f"its model needs {', '.join(others)}")
    return bundle.text


def _model_source(case: Case) -> tuple[Path, str]:
    if case.model.startswith("hf:"):
        raise UsageError("its model needs transformers")
    if found := in_a_file(case.model):
        return Path(found[0]).expanduser(), found[1]
    is_small = case.model == "simple_net" and not case.recompute
    function = small_model.components if is_small else function_of(case.model)
    return Path(inspect.getfile(function)), function.__name__


def _without_our_types(source: str) -> str:
    """Annotations, and the registry's decorator, would bring half of the harness along."""
    lines = [line.encode() for line in source.splitlines(keepends=True)]
    starts = [sum(map(len, lines[:number])) for number in range(len(lines))]
    text, cuts = b"".join(lines), []

    def span(node: ast.AST, opener: bytes) -> tuple[int, int]:
        start = starts[node.lineno - 1] + node.col_offset  # type: ignore[attr-defined]
        end = starts[node.end_lineno - 1] + node.end_col_offset  # type: ignore[attr-defined]
        return text.rindex(opener, 0, start), end

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg) and node.annotation:
            cuts.append(span(node.annotation, b":"))
        elif isinstance(node, ast.FunctionDef):
            cuts += [span(node.returns, b" ->")] if node.returns else []
            cuts += [span(d, b"@") for d in node.decorator_list if ".register(" in ast.unparse(d)]
    for start, end in sorted(cuts, reverse=True):
        text = text[:start] + text[end:]
    return text.decode()


def run_script(text: str) -> tuple[int, str]:
    """Its status and what it said, from a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reproducer.py").write_text(text, encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "reproducer.py"],
            cwd=folder,
            env=os.environ | device_variables(resolve_backend()),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=settings.timeout)
            except subprocess.TimeoutExpired:
                return 125, "it hangs"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    lines = output.strip().splitlines() or [""]
    return process.returncode, next((line for line in lines if ": expected " in line), lines[-1])
