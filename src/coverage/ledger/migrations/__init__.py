"""Migrates a ledger of an earlier format. No other package knows an earlier layout."""

from .runner import is_outdated, migrate_ledger

__all__ = ["is_outdated", "migrate_ledger"]
