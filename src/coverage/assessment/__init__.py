"""The definition of an assessment: its columns and its verdict. The core, the ledger and the API all derive from it."""
