# A plain checkout has no entry point. Once installed, the names match and it loads only once.
pytest_plugins = ["pytest_shardcheck", "pytester"]
