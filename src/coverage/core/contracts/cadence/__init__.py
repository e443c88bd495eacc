"""The contract kind `cadence`."""
