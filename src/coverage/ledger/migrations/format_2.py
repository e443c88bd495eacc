"""The migration from format 1 to format 2.

A change to a table, or to the shape of keyed state or cursors, adds a step to `MIGRATION_STEPS`. The views are always
rebuilt from `views.py`, and need none. A step must not change a row of the hash-chained `schema.APPEND_ONLY_TABLES`.
"""

from .assessed_windows import fill_assessed_windows
from .sequence_state import migrate_sequence_state
from .steps import MigrationStep, add_column, create_table, execute_sql

MIGRATION_STEPS: list[MigrationStep] = [
    # In order of execution. `steps.py` has the building blocks; any function of a `Database` will do.
    *(add_column(table, "known_by_deadline BIGINT") for table in ("revisions", "open_tallies")),
    create_table("baselines"),
    *(add_column(table, "unknown_cause TEXT") for table in ("revisions", "open_tallies")),
    add_column("histories", "newest_occurred_at BIGINT"),
    execute_sql(
        """UPDATE histories SET newest_occurred_at =
        (SELECT max(newest_occurred_at) FROM flows WHERE flows.history = histories.history)"""
    ),
    add_column("contracts", "is_windowed {boolean} NOT NULL DEFAULT true"),
    create_table("assessed_windows"),
    fill_assessed_windows,
    migrate_sequence_state,
]
