"""Which cases a tier runs, and which of them the ledger expects to fail."""
