"""Operator state, and the interface to its state backend."""
