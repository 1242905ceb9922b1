"""Runs Triton's kernels in Triton's own interpreter, where Triton is installed.

`TRITON_INTERPRET=1` would not do. It makes `@triton.jit` return another class, which torch.compile
and `triton_op` do not know. It copies each argument to the CPU and back, which hides races. And it
computes wrong values without an error, for example in bf16.

So everything up to the compiler stays Triton's own, as on a GPU: binding the arguments, heuristics,
specialization and the grid. The compiler's front end still checks the kernel. What it returns then
runs the kernel's Python in the interpreter, on the device's own memory.

- launches.py has the compiled kernel, the driver and the autotuner.
- language.py makes a kernel's Python mean what it means to the compiler.
- arithmetic.py mends and extends the interpreter's operations.
- accesses.py records which bytes a launch reads and writes.
"""

from harness.startup.imports import import_after


def install() -> None:
    import_after("triton", f"{__name__}.launches", "install")
    import_after("triton.runtime.interpreter", f"{__name__}.arithmetic", "install")
