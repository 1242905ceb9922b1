"""Compiled code, built once into the cache. Any number may ask at once, and any may be killed."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from harness.cache import cache_folder

_failures: dict[Path, str] = {}


class BuildError(RuntimeError):
    """It cannot be built on this machine. The message says what to install."""


def package_folder(name: str) -> Path:
    """Found, not imported: that takes seconds."""
    package = importlib.util.find_spec(name)
    if package is None or package.origin is None:
        raise BuildError(f"{name} is not installed")
    return Path(package.origin).parent


def built(name: str, title: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """`name.so` for these inputs and this release of torch. `make` writes the path it is given."""
    release = (package_folder("torch") / "version.py").read_text()
    key = hashlib.sha256(repr((inputs, release, platform.machine())).encode()).hexdigest()[:16]
    library = cache_folder() / f"{name}-{key}" / f"{name}.so"
    if library.exists():
        return library
    if library in _failures:  # or each case would wait for the same failure
        raise BuildError(_failures[library])
    from filelock import FileLock  # here, because each command would wait for its import

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_name("lock")):  # the system releases it when its holder dies
            if not library.exists():
                print(f"shardcheck: building {title}, once", file=sys.stderr, flush=True)
                _make_in_a_new_folder(library, make)
    except OSError as error:
        raise BuildError(f"{title} cannot be built: {error}") from error
    except BuildError as error:
        _failures[library] = str(error)
        raise
    return library


def imported(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_in_a_new_folder(library: Path, make: Callable[[Path], None]) -> None:
    """A killed build leaves its own locks behind, and perhaps a compiler that is still writing."""
    for abandoned in library.parent.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=library.parent) as folder:
        make(Path(folder, library.name))
        Path(folder, library.name).replace(library)


def compiler() -> str:
    return os.environ.get("CXX") or "g++"


def compile_against_torch(
    title: str, source: Path, output: Path, flags: Sequence[str], needs: str = "g++ 11 or later"
) -> None:
    if shutil.which(compiler()) is None:
        raise BuildError(
            f"building {title} needs a C++ compiler, and {compiler()!r} was not found: "
            "apt install g++, or name another in CXX"
        )
    import torch

    folder = package_folder("torch")
    command = [
        compiler(),
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        str(source),
        "-o",
        str(output),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *flags,
        f"-I{folder / 'include'}",
        f"-L{folder / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(
            f"{compiler()} could not build {title} for torch {torch.__version__}, which takes "
            f"{needs}:\n{done.stderr[-4000:]}"
        )


def compile_python_module(
    title: str, source: Path, output: Path, flags: Sequence[str], headers: Mapping[str, str]
) -> None:
    """A torch extension, named as `output` is. `headers` take the place of those of their names."""
    import torch

    own_headers = output.parent / "include"
    for name, text in headers.items():
        (own_headers / name).parent.mkdir(parents=True, exist_ok=True)
        (own_headers / name).write_text(text)
    # Modules share pybind11's type registry with torch only if these agree, in older releases.
    pybind_abi = {
        name: getattr(torch._C, f"_PYBIND11_{name}", None)
        for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    }
    flags = [
        *flags,
        f"-DTORCH_EXTENSION_NAME={output.stem}",
        *(f'-DPYBIND11_{name}="{value}"' for name, value in pybind_abi.items() if value),
        f"-I{own_headers}",
        f"-I{sysconfig.get_path('include')}",
        "-ltorch_python",
    ]
    compile_against_torch(title, source, output, flags)
