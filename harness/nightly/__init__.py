"""`make nightly`: the suites in each environment of a rows file, and what changed overnight."""
