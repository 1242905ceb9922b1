import os
import site
import sys
import zipfile

import pytest
import quick
from warm_python import serving

from harness.ranks.gpus import find_gpus

# An idle thread of torch's would otherwise spin on a core that another worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that start a Python")


def pytest_configure(config):
    if config.pluginmanager.has_plugin("xdist"):  # `make gpu-check` may run without it
        import scheduling

        config.pluginmanager.register(scheduling)
    if config.getoption("quick"):
        config.pluginmanager.register(quick.OnlyInThisProcess())


@pytest.fixture(scope="session")
def warm_python():
    """A program to run in place of `sys.executable`, which is spared the import of torch."""
    if find_gpus().usable:  # torch may have asked their driver, which does not survive a fork
        yield sys.executable
    else:
        with serving() as program:
            yield program


@pytest.fixture
def warm_start(warm_python, monkeypatch):
    """Makes it `sys.executable`, for the Pythons that pytester and shardcheck start."""
    monkeypatch.setattr(sys, "executable", warm_python)


@pytest.fixture
def write_wheel():
    """Writes a wheel that holds these files, for pip to install without an index."""

    def write(folder, name, version, files, requires=()):
        metadata = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"Requires-Dist: {each}\n" for each in requires),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        folder.mkdir(exist_ok=True)
        file = folder / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(file, "w") as wheel:
            for path, text in ({f"INFO/{k}": v for k, v in metadata.items()} | files).items():
                wheel.writestr(path.replace("INFO", f"{name}-{version}.dist-info"), text)
        return file

    return write


@pytest.fixture
def borrowed_libraries(tmp_path, write_wheel):
    """A wheel that lets a new environment import this one's torch, in place of a download."""
    return write_wheel(tmp_path, "borrowed", "1", {"borrowed.pth": site.getsitepackages()[0]})
