"""Has `torch.utils.cpp_extension` find the emulated toolkit, and refuse CUDA sources at once."""

import inspect
from typing import Any

from harness.emulated import toolkit
from harness.emulated.refusals import cannot_run


def install(cpp_extension: Any) -> None:
    cpp_extension.CUDA_HOME = str(toolkit.HOME)  # even if the user's script names another
    build = cpp_extension._jit_compile  # both `load` and `load_inline` end in it

    def build_unless_cuda(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        if given["with_cuda"] or any(map(cpp_extension._is_cuda_file, given["sources"])):
            raise cannot_run(given["name"])
        return build(*args, **kwargs)

    cpp_extension._jit_compile = build_unless_cuda
