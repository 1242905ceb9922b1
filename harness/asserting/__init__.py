"""`assert_agrees`: the judge, for a result that a hand-written test has computed itself."""
