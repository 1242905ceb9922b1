"""Lightning Fabric, under its own strategies and under one over ColossalAI's Gemini."""

from harness.engines.lightning.adapter import Lightning

__all__ = ["Lightning"]
