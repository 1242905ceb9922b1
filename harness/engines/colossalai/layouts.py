"""Recognises ColossalAI's layouts, whose master weights only their optimizers can reach."""

from types import SimpleNamespace
from typing import Any

from harness.engines.colossalai.readers.gemini import GeminiReader
from harness.engines.colossalai.readers.zero import ZeroReader
from harness.engines.layout_protocol import Layout, LiveModel, Unreadable

# No model refers to its optimizer, so the watcher adds each one that a script makes.
known_optimizers: list[Any] = []


def gemini(model: LiveModel) -> Layout | None:
    wrappers = model.instances_of("colossalai.zero.gemini.gemini_ddp", "GeminiDDP")
    if not wrappers:
        return None
    for optimizer in known_optimizers:
        if getattr(optimizer, "module", None) is wrappers[0]:
            return Layout(
                engine="ColossalAI Gemini",
                settings={"engine": "colossalai-gemini"},
                reader=GeminiReader(wrappers[0], optimizer),
                wrapper=optimizer,
                shares_updates=True,
            )
    raise Unreadable("a model under Gemini has no optimizer to read it through")


def zero(model: LiveModel) -> Layout | None:
    for optimizer in known_optimizers:
        stores = getattr(optimizer, "pid_to_bucket_store", ())
        if any(id(parameter) in stores for parameter in model.parameters):
            return Layout(
                engine="ColossalAI ZeRO",
                settings={"engine": "colossalai-zero"},
                reader=ZeroReader(SimpleNamespace(unwrap=lambda: model.root), optimizer),
                dtypes=(optimizer._communication_dtype,),
                wrapper=optimizer,
                shares_updates=True,
            )
    return None
