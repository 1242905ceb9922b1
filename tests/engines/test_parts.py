import subprocess
import sys

from torch import nn, optim

from harness.engines.reader import ModelReader

DECLARE_EVERYTHING = """
import sys
from harness.case import Case
from harness.engines.catalog import BUILT_IN, declarations_of
for name in BUILT_IN:
    declarations_of(name).options_of(Case(model="simple_net", engine=name))
print(sorted({"torch", "colossalai", "deepspeed", "lightning", "megatron"} & sys.modules.keys()))
"""


def test_declarations_import_neither_torch_nor_a_library():
    words = [sys.executable, "-c", DECLARE_EVERYTHING]
    assert subprocess.check_output(words, text=True, timeout=60) == "[]\n"


def test_a_reader_needs_only_a_live_model_and_its_optimizer():
    model = nn.Linear(3, 2)
    optimizer = optim.Adafactor(model.parameters())
    reader = ModelReader(model, optimizer)
    model.weight.sum().backward()
    given = reader.gradients(optimizer)
    optimizer.step()
    assert {name: own.gradient.values.tolist() for name, own in given.items()} == {
        "weight": [1] * 6
    }
    assert reader.masters()["weight"].values.tolist() == model.weight.flatten().tolist()
    assert reader.optimizer_state()["weight"]["row_var"].shape == (2, 1)
