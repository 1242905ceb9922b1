"""The download and compile caches, which a command may really write to."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping

# Not all of ~/.cache, since some training code keeps its checkpoints there.
_IN_THE_CACHE_HOME = (
    *(
        "shardcheck",
        "torch_extensions",
        "torch/hub",
        "torch/kernels",
        "colossalai/torch_extensions",
    ),
    *("pip", "uv", "flashinfer"),
)
_IN_THE_HF_HOME = ("hub", "xet", "datasets", "modules")
_IN_THE_HOME = (".triton", ".nv", ".cupy/kernel_cache")
_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
# A variable may name a folder that holds other things too, such as /scratch/me.
_A_CACHES_NAME = re.compile("cache|hub|extension|inductor|triton", re.IGNORECASE)
_INSTALLATION = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def cache_folders(line: str) -> set[str]:
    """As the environment names them, or the command line."""
    variables = dict(os.environ)
    for name, value in re.findall(r"""\b([A-Z_]+)=["']?([^\s"';]+)""", line):
        variables[name] = os.path.expanduser(os.path.expandvars(value))
    folders = map(os.path.realpath, _candidates(variables))
    return {folder for folder in folders if not f"{os.getcwd()}/".startswith(f"{folder}/")}


def _candidates(variables: Mapping[str, str]) -> Iterator[str]:
    home = os.path.expanduser("~")
    cache_home = variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
    hf_home = variables.get("HF_HOME") or f"{cache_home}/huggingface"
    yield from (f"{cache_home}/{name}" for name in _IN_THE_CACHE_HOME)
    yield from (f"{hf_home}/{name}" for name in _IN_THE_HF_HOME)
    yield from (f"{home}/{name}" for name in _IN_THE_HOME)
    if torch_home := variables.get("TORCH_HOME"):
        yield f"{torch_home}/hub"
    for name in _VARIABLES:
        folder = variables.get(name, "").rstrip("/")
        if _A_CACHES_NAME.search(os.path.basename(folder)):
            yield folder


def is_cache_by_its_name(folder: str) -> bool:
    parent, name = os.path.split(folder)
    if name == "__pycache__":  # of libraries, which would take each run seconds to compile
        return "-packages/" in folder or "/lib/python" in folder or folder.startswith(_INSTALLATION)
    if name.startswith(("models--", "datasets--")):  # the hub's, in a `cache_dir` of the script's
        return True
    return name.startswith("torchinductor_") and parent == os.path.realpath(tempfile.gettempdir())
