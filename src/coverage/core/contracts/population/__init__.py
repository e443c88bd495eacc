"""The contract kind `population`."""
