"""What the scripts are put together from. They import only torch and their engine."""
