"""What a migration must also do on PostgreSQL, which has roles, dependent views and locks that an outage releases."""

from ..db.base import Database, quote_identifiers

_LOCK_TIMEOUT = "10s"
_IN_SCHEMA = "relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'ledger_format'::regclass)"


def begin_migration(database: Database) -> None:
    """Switches the current transaction to the role that owns the ledger, and sets its `lock_timeout`."""
    ((owner,),) = database.fetch_all(
        "SELECT relowner::regrole::text FROM pg_class WHERE oid = 'ledger_format'::regclass"
    )
    database.execute(f"SET LOCAL ROLE {owner}")
    # Every other reader queues behind a waiting ALTER TABLE.
    database.execute(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")


def fence_earlier_writers(database: Database) -> None:
    """Adds a CHECK constraint on `links` that rejects new rows without `rules_version`, as older releases write.

    This stops an older worker that lost its lock in an outage and reconnects without rechecking the ledger format.
    """
    is_current = """strpos(content, '"rules_version":') > 0"""
    database.execute(f"ALTER TABLE links ADD CONSTRAINT ledger_was_migrated_so_upgrade CHECK ({is_current}) NOT VALID")


def list_relations(database: Database) -> set[str]:
    """Returns the names of the tables and views in the ledger's schema."""
    sql = f"SELECT relname::text FROM pg_class WHERE {_IN_SCHEMA} AND relkind IN ('r', 'v')"
    return {name for (name,) in database.fetch_all(sql)}


def copy_grants(database: Database, relations: set[str]) -> None:
    """Grants each role the same privileges on the tables and views `relations` as it has on the table `histories`."""
    grantee = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
    sql = f"SELECT privilege_type, {grantee} FROM pg_class, aclexplode(relacl) WHERE oid = 'histories'::regclass"
    for privilege, role in database.fetch_all(sql) if relations else ():
        database.execute(f"GRANT {privilege} ON {quote_identifiers(sorted(relations))} TO {role}")


def replace_view(database: Database, name: str, query: str) -> None:
    """Redefines the view `name` as `query`, preserving its grants and dependent views.

    Existing columns keep their order and new columns are appended, as CREATE OR REPLACE VIEW requires.
    """
    database.execute(f"CREATE VIEW migrated_view AS {query}")
    columns = dict.fromkeys([*_list_columns(database, name), *_list_columns(database, "migrated_view")])
    database.execute("DROP VIEW migrated_view")
    database.execute(
        f"CREATE OR REPLACE VIEW {name} AS SELECT {quote_identifiers(list(columns))} FROM ({query}) definition"
    )


def _list_columns(database: Database, relation: str) -> list[str]:
    """Returns the column names of the table or view `relation`, in definition order."""
    sql = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0 ORDER BY attnum"
    return [name for (name,) in database.fetch_all(sql, (relation,))]
