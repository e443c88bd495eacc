"""Reads a whole input and sorts it."""
