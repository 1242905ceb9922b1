"""The download and compile caches, to which a command may really add files."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping

# Not all of ~/.cache, since some training code keeps its checkpoints there.
_IN_THE_CACHE_HOME = (
    "torch/hub", "torch/kernels", "torch_extensions", "colossalai/torch_extensions",
    "shardcheck", "pip", "uv", "flashinfer",
)  # fmt: skip
_IN_THE_HF_HOME = ("hub", "xet", "datasets", "modules")
_IN_THE_HOME = (".triton", ".nv", ".cupy/kernel_cache")
_VARIABLES = (
    "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE",
    "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
)  # fmt: skip
# A variable may name a folder that holds other things too, such as /scratch/me or ./cache.
_A_CACHES_NAME = re.compile(
    r"(?i)(?<![a-z])(hf|hub)(?![a-z])|huggingface|transformers|datasets|extension|inductor|triton"
    r"|computecache"
)
_INSTALLATION = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def cache_folders(line: str) -> set[str]:
    """As the environment names them, or the command line."""
    variables = dict(os.environ)
    for name, value in re.findall(r"""\b([A-Z_]+)=["']?([^\s"';]+)""", line):
        variables[name] = os.path.expanduser(os.path.expandvars(value))
    folders = {
        os.path.realpath(os.path.join(root, name))
        for root, names in _candidates(variables)
        for name in names
        # Or else making the cache would add a folder of the user's, such as out/ for out/hf.
        if os.path.isdir(os.path.dirname(os.path.abspath(root)))
    }
    return {folder for folder in folders if not f"{os.getcwd()}/".startswith(f"{folder}/")}


def _candidates(variables: Mapping[str, str]) -> Iterator[tuple[str, Iterable[str]]]:
    """Each is a folder, and the caches in it."""
    home = os.path.expanduser("~")
    cache_home = variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
    yield home, _IN_THE_HOME
    yield cache_home, _IN_THE_CACHE_HOME
    if hf_home := variables.get("HF_HOME"):
        yield hf_home, _IN_THE_HF_HOME
    else:
        yield cache_home, [f"huggingface/{name}" for name in _IN_THE_HF_HOME]
    if torch_home := variables.get("TORCH_HOME"):
        yield torch_home, ["hub"]
    for name in _VARIABLES:
        folder = variables.get(name, "").rstrip("/")
        if _A_CACHES_NAME.search(os.path.basename(folder)):
            yield folder, [""]


def is_hub_repository(folder: str) -> bool:
    """It is a cache wherever it lies, as in a `cache_dir` of the script's."""
    return os.path.basename(folder).startswith(("models--", "datasets--"))


def is_compile_cache(folder: str) -> bool:
    """It holds nothing of the user's, so its files may be replaced too."""
    parent, name = os.path.split(folder)
    if name == "__pycache__":  # of libraries, which would take each run seconds to compile
        return "-packages/" in folder or "/lib/python" in folder or folder.startswith(_INSTALLATION)
    return name.startswith("torchinductor_") and parent == os.path.realpath(tempfile.gettempdir())


def is_bookkeeping(file: str) -> bool:
    """A cache's lock must hold for other jobs too, and its hub's branch for the baseline."""
    parent, name = os.path.split(file)
    is_a_branch = parent.endswith("/refs") and is_hub_repository(os.path.dirname(parent))
    return (is_a_branch or name.endswith(".lock")) and os.path.isfile(file)
