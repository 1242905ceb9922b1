"""ColossalAI's engines: Booster's plugins, and the legacy ZeRO-3."""
