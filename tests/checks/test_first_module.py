import pytest

from benchmarks.locating import Plant, module_found
from harness.case import Case

MLP = "transformer.h.1.mlp"


@pytest.mark.parametrize(
    ("engine", "options", "precision", "module", "way"),
    [
        ("ddp", {}, "fp32", f"{MLP}.c_fc", "forward"),
        ("fsdp2", {"parallelism": "fsdp"}, "bf16", MLP, "backward"),
        ("fsdp2", {"parallelism": "tp"}, "fp32", f"{MLP}.c_proj", "forward"),
        ("colossalai-hybrid", {"parallel": "pp"}, "fp32", "transformer.h.1.ln_1", "backward"),
    ],
)
def test_a_fault_in_one_module_is_located(engine, options, precision, module, way):
    case = Case(model="gpt2", engine=engine, options=options, precision=precision, accumulate=2)
    assert module_found(Plant(case, module, way)) == module
