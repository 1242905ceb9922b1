"""ColossalAI's Gemini: ZeRO over chunks of parameters that move between device and host."""

from harness.engines.colossalai_gemini.adapter import ColossalGemini

__all__ = ["ColossalGemini"]
