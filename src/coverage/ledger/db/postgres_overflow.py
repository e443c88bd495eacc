"""Stores rows whose keys exceed the 2,704 bytes of a PostgreSQL B-tree entry.

They go to an overflow table that inherits from theirs, so every SELECT, UPDATE and DELETE includes them unchanged. It
is created for the first such row: a ledger without any pays nothing for it in its queries.
"""

import polars as pl
from polars import col

from .base import Database

_MAX_KEY_BYTES = 2_500  # of an index entry's texts; its headers and numbers take the rest
_INDEX_COLUMNS = """pg_index, unnest(indkey) WITH ORDINALITY AS k(number, position), pg_attribute
    WHERE attrelid = indrelid AND attnum = k.number"""
# It runs as the ledger's owner, since a writer need not be that. The child gets the parent's triggers and grants. Each
# index becomes a B-tree on its numbers, and an SP-GiST index, which has no size limit, on each of its texts.
OVERFLOW_FUNCTION = f"""
CREATE FUNCTION create_overflow_table(parent regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    child text := parent::text || '_overflow';
    statement text;
BEGIN
    IF NOT has_table_privilege(caller, parent, 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for table %s', parent);
    END IF;
    -- Another history's writer may be here too. This lock blocks neither reads nor writes.
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', parent);
    IF to_regclass(child) IS NOT NULL THEN
        RETURN;
    END IF;
    EXECUTE format('CREATE TABLE %s () INHERITS (%s)', child, parent);
    FOR statement IN
        SELECT format('CREATE INDEX ON %s (%s)', child, string_agg(quote_ident(attname), ', ' ORDER BY k.position))
        FROM {_INDEX_COLUMNS} AND indrelid = parent AND atttypid <> 'text'::regtype GROUP BY indexrelid
        UNION SELECT format('CREATE INDEX ON %s USING spgist (%I)', child, attname)
        FROM {_INDEX_COLUMNS} AND indrelid = parent AND atttypid = 'text'::regtype
        UNION SELECT replace(pg_get_triggerdef(oid), format(' ON %s ', parent), format(' ON %s ', child))
        FROM pg_trigger WHERE tgrelid = parent AND NOT tgisinternal
        UNION SELECT format(
            'GRANT %s ON %s TO %s', privilege_type, child, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
        FROM pg_class, aclexplode(relacl) WHERE oid = parent
    LOOP
        EXECUTE statement;
    END LOOP;
END $$"""


class OverflowTables:
    """Detects rows whose index keys exceed PostgreSQL's B-tree limit, and creates child tables to store them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._text_keys: dict[str, list[list[str]]] = {}  # by table: the text columns of each index

    def find_oversized_rows(self, table: str, rows: pl.DataFrame) -> pl.Series | None:
        """Returns a boolean mask of the `rows` with a key too large for an index of `table`, or None if none has."""
        keys = ([name for name in key if name in rows] for key in self._get_text_keys(table))
        sizes = [pl.sum_horizontal(col(names).cast(pl.String).str.len_bytes()) for names in keys if names]
        if not sizes:
            return None
        is_oversized = rows.select(pl.max_horizontal(sizes) > _MAX_KEY_BYTES).to_series()
        return is_oversized if is_oversized.any() else None

    def ensure_table(self, table: str) -> str:
        """Creates the overflow table of `table` if it is missing, and returns its name. Requires a transaction."""
        name = f"{table}_overflow"
        self._database.execute(
            "SELECT create_overflow_table(to_regclass(?)) WHERE to_regclass(?) IS NULL", (table, name)
        )
        return name

    def _get_text_keys(self, table: str) -> list[list[str]]:
        """Returns the text columns of each index of `table`."""
        if table not in self._text_keys:
            sql = f"""SELECT array_agg(attname::text) FROM {_INDEX_COLUMNS}
                AND indrelid = to_regclass(?) AND atttypid = 'text'::regtype GROUP BY indexrelid"""
            self._text_keys[table] = [names for (names,) in self._database.fetch_all(sql, (table,))]
        return self._text_keys[table]
