"""Reads a ledger, for the CLI, the API and the Python API."""
