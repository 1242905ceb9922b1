"""Each engine's options and rules. They import neither torch nor the library."""
