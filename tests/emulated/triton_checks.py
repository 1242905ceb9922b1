"""Triton's kernels on emulated GPUs. test_triton.py runs these with Triton on the path."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

from harness.emulated import NO_KERNEL, races

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def applied(function, x, y=None, dtype=None):
    """The function of two blocks, through a kernel."""
    out = torch.empty_like(x, dtype=dtype)
    apply[(1,)](x, x if y is None else y, out, function, len(x))
    return out


@triton.jit
def apply(x, y, out, function: tl.constexpr, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(out + offsets, function(tl.load(x + offsets), tl.load(y + offsets)))


@triton.jit
def scale(x, out, factor, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < count)
    tl.store(out + offsets, values * factor, mask=offsets < count)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_argument_is_fp32_and_the_result_is_rounded_to_nearest(dtype):
    x = random(100, dtype=dtype)
    out = torch.empty_like(x)
    scale[lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]),)](x, out, 0.1, 100, BLOCK=32)
    assert torch.equal(out, (x.float() * 0.1).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_on_values_and_in_the_operands_type(dtype):
    @triton.jit
    def function(x, y):
        return tl.where(x > y, tl.abs(x * y) + 1.5, -x - y)

    x, y = random(2, 256, dtype=dtype)
    assert torch.equal(applied(function, x, y), torch.where(x > y, (x * y).abs() + 1.5, -x - y))


def test_casts_of_narrow_types():
    @triton.jit
    def bits(x, y):
        return x.to(tl.int16, bitcast=True)

    @triton.jit
    def truncated(x, y):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    @triton.jit
    def same(x, y):
        return x

    x = random(64)
    assert torch.equal(
        applied(bits, x.bfloat16(), dtype=torch.int16), x.bfloat16().view(torch.int16)
    )
    assert torch.equal(applied(truncated, x), (x.view(torch.int32) & -0x10000).view(torch.float32))
    wide = x * 10.0 ** torch.linspace(-7, 7, 64, device="cuda")
    saturated = wide.clamp(-57344, 57344).to(torch.float8_e5m2)
    assert torch.equal(applied(same, wide, dtype=torch.float8_e5m2).float(), saturated.float())
    assert torch.equal(applied(same, saturated, dtype=torch.float32), saturated.float())


def test_pythons_operators_work_element_by_element():
    @triton.jit
    def function(x, y):
        return tl.where(x > 0 and not (y > 0), min(x, y), max(x, y))

    x, y = random(2, 64)
    expected = torch.where((x > 0) & ~(y > 0), x.minimum(y), x.maximum(y))
    with pytest.warns(UserWarning, match="deprecated"):
        assert torch.equal(applied(function, x, y), expected)


def test_libdevice_and_tritons_own_functions():
    @triton.jit
    def function(x, y):
        return tanh(x) + tl.extra.libdevice.pow(y, 2.0) + tl.sigmoid(x) + x.sum() + tl.sort(y)

    x, y = random(2, 16)
    expected = x.tanh() + y**2 + x.sigmoid() + x.sum() + y.sort().values
    torch.testing.assert_close(applied(function, x, y), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_matrix_product(dtype):
    @triton.jit
    def product(a, b, out, depth):
        rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        total = tl.zeros((16, 16), tl.float32)
        for start in range(0, depth, 16):
            left = tl.load(a + rows * depth + columns + start.to(tl.int64))
            right = tl.load(b + (rows + start) * 16 + columns)
            total += tl.dot(left, right, input_precision="bf16x6")
        tl.store(out + rows * 16 + columns, total)

    a, b, out = random(16, 48, dtype=dtype), random(48, 16, dtype=dtype), random(16, 16)
    product[(1,)](a, b, out, 48)
    torch.testing.assert_close(out, (a.double() @ b.double()).float())


@pytest.mark.parametrize("dtype", FLOATS)
def test_atomic_sums_to_one_address(dtype):
    @triton.jit
    def count(totals):
        tl.atomic_add(totals + tl.arange(0, 8) % 2, 0.5)

    totals = torch.zeros(2, dtype=dtype, device="cuda")
    count[(3,)](totals)
    assert totals.tolist() == [6, 6]


def test_the_autotuner_takes_the_first_config_that_compiles():
    configs = [triton.Config({"BLOCK": block}) for block in (2, 8, 16)]

    def increment(x, BLOCK: tl.constexpr, SIZE: tl.constexpr):
        tl.static_assert(BLOCK >= SIZE)
        offsets = tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets, offsets < SIZE) + 1, offsets < SIZE)

    sized = triton.heuristics({"SIZE": lambda arguments: len(arguments["x"])})(
        triton.jit(increment)
    )
    for restored, expected in ((["x"], 1), ([], 2)):  # a trial changes what is not restored
        kernel = triton.autotune(configs, key=[], restore_value=restored)(sized)
        x = torch.zeros(4, device="cuda")
        kernel[(1,)](x)
        assert kernel.best_config is configs[1]
        assert x.tolist() == [expected] * 4


def test_the_driver_describes_the_device():
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("cuda", 80)
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 108
    assert scale.warmup(torch.float32, torch.float32, 2.0, 4, BLOCK=4, grid=(1,)).n_regs > 0


def test_it_refuses_what_a_gpu_refuses():
    @triton.jit
    def changes_a_type_in_a_loop(x, y):
        for _ in range(2):
            x = x.to(tl.float16)
        return x

    x = random(8)
    with pytest.raises(triton.CompilationError):
        applied(changes_a_type_in_a_loop, x)
    for elsewhere in ("cpu", "cuda:1"):
        with pytest.raises(ValueError, match=r"\(at 1\) cannot be accessed"):
            scale[(1,)](x, x.to(elsewhere), 2.0, 8, BLOCK=8)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        scale[(1,)](x, random(4), 2.0, 8, BLOCK=8)
    with pytest.raises(RuntimeError, match="invalid argument"):
        scale[1, 65536](x, x, 2.0, 8, BLOCK=8)
    scale[(1,)](random(4), x, 2.0, 8, BLOCK=8)
    assert x.isnan().tolist() == [False] * 4 + [True] * 4


def test_assembly_cannot_run():
    @triton.jit
    def function(x, y):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    with pytest.raises(NotImplementedError, match=f"{NO_KERNEL}.*triton_checks.py"):
        applied(function, random(8))


def test_a_kernel_follows_a_table_of_addresses():
    @triton.jit
    def clear(addresses):
        tl.store(tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32)), 0.0)

    tensors = [random(1), random(1)]
    clear[(2,)](torch.tensor([tensor.data_ptr() for tensor in tensors], device="cuda"))
    assert torch.cat(tensors).tolist() == [0, 0]


@torch.library.triton_op("checks::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scale)[(1,)](x, out, 2.0, x.numel(), BLOCK=8)
    return out


def test_kernels_in_operators_and_in_compiled_code():
    def function(x):
        out = torch.empty_like(x)
        scale[(1,)](doubled(x) + 1, out, 3.0, 8, BLOCK=8)
        return out

    x = random(8)
    for run in (function, torch.compile(function, fullgraph=True)):
        assert torch.equal(run(x), (2 * x + 1) * 3)


def test_a_kernel_in_a_cuda_graph():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale[(1,)](x + 1, x, 2.0, 8, BLOCK=8)
    graph.replay()
    graph.replay()
    assert x.tolist() == [10] * 8


@triton.jit
def fill_column(matrix, column):
    tl.store(matrix + tl.arange(0, 4) * 4 + column, 1.0)


def races_of(on_the_side, on_the_default):
    torch.cuda.synchronize()
    with races.collected() as found:
        with torch.cuda.stream(torch.cuda.Stream()):
            on_the_side()
        on_the_default()
        torch.cuda.synchronize()
    races.start_afresh()
    return [str(race) for race in found]


def test_a_launch_is_one_kernel_that_uses_the_bytes_that_it_touches():
    matrix, out = random(4, 4), random(16)

    def fill(column):
        return lambda: fill_column[(1,)](matrix, column)

    def read():
        scale[(1,)](matrix, out, 2.0, 16, BLOCK=16)

    assert not races_of(fill(0), fill(2))
    assert not races_of(read, matrix.sum)
    (race,) = races_of(fill(0), matrix.sum)
    assert "fill_column writes" in race
    assert "triton_checks.py" in race
    assert "scale reads" in races_of(read, matrix.zero_)[0]


def test_a_launch_does_not_make_the_host_wait():
    matrix, other = random(2, 4, 4)
    assert races_of(lambda: (matrix.zero_(), fill_column[(1,)](other, 0)), matrix.sum)
