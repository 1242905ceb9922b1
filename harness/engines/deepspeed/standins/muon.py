"""DeepSpeed compiles Muon's functions for each shape, which on a CPU takes most of a minute."""

import sys

from harness.engines.standins import stand_in

_COMPILED = ("muon_update", "zeropower_via_newtonschulz5", "zeropower_via_gram_newtonschulz")


@stand_in("DeepSpeed's Muon without torch.compile")
def install() -> None:
    for module in [module for name, module in sys.modules.items() if name.startswith("deepspeed.")]:
        for name in vars(module).keys() & _COMPILED:
            function = getattr(module, name)
            setattr(module, name, getattr(function, "__wrapped__", function))
