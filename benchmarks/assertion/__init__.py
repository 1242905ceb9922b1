"""`assert_agrees` beside `loose_close` and `assert_close`, on hand-written sharded code."""
