"""Storage of the ledger: append-only histories, their evidence and state, and the SQL views on them."""
