"""The event formats that wrap a record."""
