"""Queries that are answered by running the core over stored evidence."""
