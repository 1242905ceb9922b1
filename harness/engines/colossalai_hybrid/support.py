"""Whether Shardformer's copy of a model's code fits the installed transformers.

The sources are read and not imported: importing ColossalAI may touch CUDA.
"""

import functools
import importlib.util
from pathlib import Path

from harness.engines.versions import library_version

# By family: a name that later releases of transformers dropped, and the file that had it.
_DROPPED = {
    "bert": ("BertSdpaSelfAttention", "models/bert/modeling_bert.py"),
    "gpt2": ("get_head_mask", "modeling_utils.py"),
    "llama": ("StaticCache", "models/llama/modeling_llama.py"),
}


def _mentions(package: str, pattern: str, name: str) -> bool:
    spec = importlib.util.find_spec(package)
    files = Path(spec.origin).parent.glob(pattern) if spec and spec.origin else ()
    return any(name in file.read_text(encoding="utf-8") for file in files)


@functools.cache
def unsupported(class_name: str) -> str | None:
    family = class_name.removeprefix("transformers.models.").partition(".")[0]
    if family not in _DROPPED:
        return None
    name, home = _DROPPED[family]
    is_used = _mentions("colossalai", f"shardformer/*/{family}.py", name)
    if not is_used or _mentions("transformers", home, name):
        return None
    return (
        f"Shardformer's {family} needs {name}, which transformers "
        f"{library_version('transformers')} lacks: pip install transformers==4.51.3"
    )
