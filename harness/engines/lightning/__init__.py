"""Lightning Fabric, under its own strategies and under one over ColossalAI's Gemini."""
