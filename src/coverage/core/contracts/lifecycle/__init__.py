"""The contract kind `lifecycle`."""
