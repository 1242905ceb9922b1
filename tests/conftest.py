import site
import zipfile

import pytest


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
