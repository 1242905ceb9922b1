"""The pytest plugin. It imports no torch until a dist test runs."""

pytest_plugins = [
    "harness.plugin.options",
    "harness.plugin.many_nodes",
    "harness.plugin.marker",
    "harness.plugin.running",
    "harness.plugin.selection",
    "harness.plugin.summary",
    "harness.plugin.cases",
    "harness.plugin.results",
    "harness.plugin.backend",  # last, so that it is configured before a user's models are read
]
