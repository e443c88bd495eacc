"""The interface with which a contract's records, entries and keyed state are partitioned and indexed."""

from abc import abstractmethod

import polars as pl

from .context import ContractContext


class KeySelector(ContractContext):
    """Provides the keys by which a contract's records, entries and keyed state are sharded and indexed.

    The three shard keys must be equal for one scope, so that a single shard holds all of its data.
    """

    @abstractmethod
    def get_record_shard_key(self, records: pl.DataFrame) -> pl.Expr:
        """Return the shard key of each of `records`. It is equal for records that share a scope or keyed state."""

    def get_state_shard_key(self) -> pl.Expr:
        """Return the shard key of a row of keyed state, from its `key` column."""
        return pl.lit(0)

    @abstractmethod
    def get_entry_shard_key(self) -> pl.Expr:
        """Return the shard key of an entry or a scope, from its `series` column."""

    @abstractmethod
    def get_index_key(self) -> pl.Expr:
        """Return the string under which the step index lists the steps that hold a scope's entries."""

    @abstractmethod
    def get_subject(self) -> pl.Expr:
        """Return the subject of an entry."""
