"""The contract kind `sequence`."""
