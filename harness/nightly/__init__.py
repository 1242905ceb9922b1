"""`shardcheck nightly`: tests in each environment of a rows file, and what changed overnight."""
