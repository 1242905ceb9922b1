"""What can be asked of the libraries that own the training loop. `compare` judges their scripts."""

from harness.case import Case
from harness.engines.declarations import Declarations

_ZERO = ("deepspeed1", "deepspeed2", "deepspeed3")


class _Trainer(Declarations):
    """A checkpoint case saves, and resumes in a second launch."""

    loop_axes = ("short_last_step", "average_tokens")

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        if cls.options_of(case)["strategy"] in _ZERO:
            return (cls.library, "deepspeed")
        return (cls.library,)

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        return cls.options_of(case)["strategy"] != "ddp" or case.precision == "fp16"


class HuggingFaceTrainer(_Trainer):
    name, library, install_command = (
        "trainer",
        "transformers",
        "pip install transformers accelerate",
    )
    axes = {
        "strategy": ("ddp", "fsdp", "fsdp2", *_ZERO),
        "short_last_step": (False, True),
        "average_tokens": (True, False),
    }

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        return (*super().libraries(case), "accelerate")


class Accelerate(_Trainer):
    name, library, install_command = "accelerate", "accelerate", "pip install accelerate"
    axes = {"strategy": ("ddp", "fsdp", "fsdp2", *_ZERO), "short_last_step": (False, True)}


class LightningTrainer(_Trainer):
    name, library, install_command = "lightning-trainer", "lightning", "pip install lightning"
    axes = {"strategy": ("ddp", "fsdp", "fsdp2", *_ZERO), "short_last_step": (False, True)}


TRAINERS: dict[str, type[Declarations]] = {
    trainer.name: trainer for trainer in (HuggingFaceTrainer, Accelerate, LightningTrainer)
}
