"""Copies a migrated history, as it was at its migration, into a temporary ledger in which `verify` continues it."""

from contextlib import closing
from pathlib import Path

from .baselines import read_baseline
from .db.base import Database, quote_identifiers
from .db.connect import connect_to_ledger
from .hash_chain import ChainLink
from .history import History, get_or_create_history
from .raw_table_reader import RawTableReader
from .schema import APPEND_ONLY_TABLES
from .state_backend import LedgerStateBackend


def seed_temporary_ledger(database: Database, history: History, migration: ChainLink, target_path: Path) -> None:
    """Creates a ledger at `target_path` that holds `history` as it was at the hash chain link `migration`.

    Copies the baseline (the mutable state saved at the migration) and the append-only rows written up to that link.
    """
    baseline = read_baseline(database, history)
    _, history_rows = next(baseline)
    history_fields = history_rows.row(0, named=True)
    with closing(connect_to_ledger(target_path, create=True)) as target:
        history_id = get_or_create_history(target, history.policy, history.start, migration.until).history
        with target.open_transaction():
            assignments = ", ".join(f"{quote_identifiers([name])} = ?" for name in history_fields)
            target.execute(f"UPDATE histories SET {assignments}", list(history_fields.values()))
            for table, rows in baseline:
                target.insert_rows(table, rows.with_columns(history=history_id))
            conditions = _build_copy_conditions(database, history, migration, is_sealed=bool(history_fields["sealed"]))
            for table, (order_column, condition) in conditions.items():
                for rows in RawTableReader(database, table, history.history).iter_frames(condition, (), order_column):
                    target.insert_rows(table, rows.with_columns(history=history_id))


def _build_copy_conditions(
    database: Database, history: History, migration: ChainLink, is_sealed: bool
) -> dict[str, tuple[str, str]]:
    """Returns (column to order by, SQL condition) by table name, to select the rows written up to `migration`.

    `is_sealed` is whether the history was already sealed at the migration.
    """
    tick_predicate = f"<= {migration.until}"
    if is_sealed:  # the seal's link spans all later ticks, except those of the waivers that followed it
        ticks = LedgerStateBackend(database, history.history).list_steps_after_seal()
        later_ticks = ", ".join(str(tick) for tick in ticks if tick > migration.until)
        tick_predicate = f"NOT IN ({later_ticks})" if later_ticks else "IS NOT NULL"
    conditions = {table: (column, f'"{column}" {tick_predicate}') for table, (column, *_) in APPEND_ONLY_TABLES.items()}
    return conditions | {"links": ("number", f'"number" <= {migration.number}'), "baselines": ("part", "part = 0")}
