"""The DDL of the ledger's tables. Timestamps are microseconds since the epoch."""

from ..assessment.columns import STORED_COLUMNS, Column, ColumnType, order_columns
from .db.base import quote_identifiers
from .db.dialect import SqlDialect

TOTALS = ("scopes", "corrected", "stable", "complete", "unknown", "expected", "observed", "waived", "missing")
"""The measures of one period in `rollups`."""
SCOPE_KEY = ("history", "contract", "window_key", "group", "tenant", "environment")
# The order in which the assessment tables were created. A later column follows these, as it does after a migration.
_ASSESSMENT_COLUMN_ORDER = (
    *("history", "known_at", *SCOPE_KEY[1:], "revision", "corrections", "status", "after_stable", "window_start"),
    *("deadline", "denominator", "expected", "observed", "observed_by_deadline", "known_by_deadline", "waived"),
    *("unexpected", "events", "duplicates", "collisions", "late", "retracted", "redispatches", "newest_occurred_at"),
    *("newest_observed_at", "meets_target", "in_gap", "outcomes", "stages", "stats", "statement", "stale_flow"),
    "unknown_cause",
)
# The append-only tables that steps write, each with its sort key, whose first column is a tick of the row's
# step. The hash chain covers these tables.
APPEND_ONLY_TABLES = {
    "revisions": ("known_at", "row"),
    "finding_rows": ("known_at", "row"),
    "refusals": ("known_at", "record"),
    "steps": ("step",),
    "entries": ("step", "contract", "shard"),
    "touches": ("step", "contract", "key"),
    "populations": ("known_at", "contract"),
    "gaps": ("known_at", "low", "high"),
    "flow_rows": ("known_at", "row"),
    "attachments": ("known_at", "kind"),
    "rollups": ("known_at", "contract", "period"),
    "snapshots": ("known_at", "contract", "period"),
}


def _build_column_ddl(column: Column, dialect: SqlDialect) -> str:
    """Returns the definition of `column` in CREATE TABLE."""
    sql_types = {
        ColumnType.COUNT: "BIGINT",
        ColumnType.INTEGER: "INTEGER",
        ColumnType.TIMESTAMP: "BIGINT",
        ColumnType.BOOLEAN: dialect.boolean,
        ColumnType.TEXT: "TEXT",
        ColumnType.KEY: dialect.text,
        ColumnType.JSON: "TEXT",
    }
    # Every count allows null, since the revisions from before its migration have none and never change.
    allows_null = column.is_nullable or column.type is ColumnType.COUNT
    return f'"{column.name}" {sql_types[column.type]}{"" if allows_null else " NOT NULL"}'


def _build_history_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create the tables of results, evidence, state and the hash chain."""
    text, blob, boolean, clustered = dialect.text, dialect.blob, dialect.boolean, dialect.clustered
    scope = f'contract {text}, window_key BIGINT, "group" {text}, tenant {text}, environment {text}'
    assessment_columns = order_columns(STORED_COLUMNS, _ASSESSMENT_COLUMN_ORDER)
    assessment = ", ".join(_build_column_ddl(column, dialect) for column in assessment_columns)
    return [
        f"""CREATE TABLE histories (
            history INTEGER PRIMARY KEY, policy_id {text} NOT NULL, policy_version INTEGER NOT NULL,
            rules TEXT NOT NULL,
            start BIGINT NOT NULL, clock BIGINT NOT NULL, opened BIGINT NOT NULL, sealed {boolean} NOT NULL,
            unmeasured_since BIGINT, accepted BIGINT NOT NULL, duplicates BIGINT NOT NULL, collisions BIGINT NOT NULL,
            refused BIGINT NOT NULL, irrelevant BIGINT NOT NULL, committed_at BIGINT, pruned_before BIGINT,
            newest_occurred_at BIGINT, UNIQUE (policy_id, policy_version))""",
        f"""CREATE TABLE contracts (
            history INTEGER, contract {text}, kind TEXT NOT NULL, watermark_delay BIGINT NOT NULL,
            allowed_lateness BIGINT NOT NULL, is_windowed {boolean} NOT NULL DEFAULT true,
            PRIMARY KEY (history, contract)) {clustered}""",
        f"""CREATE TABLE assessed_windows (
            history INTEGER, contract {text}, window_key BIGINT, window_end BIGINT NOT NULL, known_at BIGINT NOT NULL,
            PRIMARY KEY (history, contract, window_key)) {clustered}""",
        "CREATE INDEX assessed_windows_by_end ON assessed_windows (history, contract, window_end)",
        f'CREATE TABLE revisions ({assessment}, "row" INTEGER, PRIMARY KEY (history, known_at, "row"))',
        f"CREATE INDEX revisions_by_scope ON revisions ({quote_identifiers(SCOPE_KEY)}, revision)",
        f"""CREATE TABLE scope_counts (
            history INTEGER, contract {text}, status {text}, verdict {text}, scopes BIGINT NOT NULL,
            expected BIGINT NOT NULL, observed BIGINT NOT NULL, missing BIGINT NOT NULL,
            PRIMARY KEY (history, contract, status, verdict)) {clustered}""",
        f"""CREATE TABLE rollups (
            history INTEGER, contract {text}, period BIGINT, known_at BIGINT, first_row INTEGER, last_row INTEGER,
            {", ".join(f'"{name}" BIGINT NOT NULL' for name in TOTALS)},
            PRIMARY KEY (history, contract, period, known_at)) {clustered}""",
        f"""CREATE TABLE snapshots (
            history INTEGER, contract {text}, period BIGINT, known_at BIGINT, names {blob} NOT NULL,
            counts {blob} NOT NULL, PRIMARY KEY (history, contract, period, known_at))""",
        f"CREATE TABLE open_tallies ({assessment}, PRIMARY KEY ({quote_identifiers(SCOPE_KEY)})) {clustered}",
        f"""CREATE TABLE finding_rows (
            history INTEGER, known_at BIGINT, "row" INTEGER, kind TEXT NOT NULL, {scope},
            "count" BIGINT NOT NULL, message TEXT NOT NULL, records TEXT NOT NULL,
            PRIMARY KEY (history, known_at, "row"))""",
        f"""CREATE TABLE finding_totals (
            history INTEGER, kind {text}, findings BIGINT NOT NULL, "count" BIGINT NOT NULL,
            PRIMARY KEY (history, kind))""",
        """CREATE TABLE waiver_requests (
            history INTEGER, "number" BIGINT, revokes BIGINT, contract TEXT NOT NULL, tenant TEXT, environment TEXT,
            "group" TEXT, subjects TEXT, low BIGINT, high BIGINT, reason TEXT NOT NULL, author TEXT NOT NULL,
            requested_at BIGINT NOT NULL, PRIMARY KEY (history, "number"))""",
        f"""CREATE TABLE refusals (
            history INTEGER, record BIGINT, known_at BIGINT NOT NULL, kind TEXT NOT NULL, origin TEXT NOT NULL,
            "partition" INTEGER, "position" BIGINT NOT NULL, subject TEXT, reason TEXT NOT NULL, content {blob},
            PRIMARY KEY (history, record))""",
        f"""CREATE TABLE steps (
            history INTEGER, step BIGINT, first_record BIGINT NOT NULL, cursors TEXT NOT NULL, evidence {blob} NOT NULL,
            PRIMARY KEY (history, step))""",
        "CREATE INDEX steps_by_record ON steps (history, first_record, step)",
        f"""CREATE TABLE entries (
            history INTEGER, contract {text}, step BIGINT, shard INTEGER, due BIGINT, chunk {blob},
            PRIMARY KEY (history, contract, step, shard))""",
        "CREATE INDEX entries_by_due ON entries (history, contract, due)",
        f"""CREATE TABLE touches (
            history INTEGER, contract {text}, "key" {text}, step BIGINT,
            PRIMARY KEY (history, contract, "key", step)) {clustered}""",
        f"""CREATE TABLE populations (
            history INTEGER, contract {text}, known_at BIGINT, content {blob} NOT NULL,
            PRIMARY KEY (history, contract, known_at))""",
        # The most selective column leads the key, which makes SQLite's comparisons shortest.
        f"""CREATE TABLE memories (
            history INTEGER, contract {text}, "key" {text}, wake BIGINT, state TEXT NOT NULL,
            PRIMARY KEY ("key", history, contract)) {clustered}""",
        "CREATE INDEX memories_by_wake ON memories (history, contract, wake) WHERE wake IS NOT NULL",
        f"""CREATE TABLE cohorts (
            history INTEGER, contract {text}, cohort BIGINT, series TEXT, "window" BIGINT,
            PRIMARY KEY (history, contract, cohort)) {clustered}""",
        f"""CREATE TABLE cohort_members (
            history INTEGER, contract {text}, node BIGINT, slots {blob} NOT NULL,
            PRIMARY KEY (history, contract, node))""",
        "CREATE TABLE gaps (history INTEGER, known_at BIGINT NOT NULL, low BIGINT NOT NULL, high BIGINT NOT NULL)",
        f"""CREATE TABLE attachments (
            history INTEGER, known_at BIGINT, kind {text}, content {blob} NOT NULL,
            PRIMARY KEY (history, known_at, kind))""",
        """CREATE TABLE links (
            history INTEGER, "number" BIGINT, "after" BIGINT NOT NULL, "until" BIGINT NOT NULL, content TEXT NOT NULL,
            hash TEXT NOT NULL, PRIMARY KEY (history, "number"))""",
        f"""CREATE TABLE baselines (
            history INTEGER, part INTEGER, clock BIGINT NOT NULL, "table" TEXT NOT NULL, content {blob} NOT NULL,
            PRIMARY KEY (history, part))""",
        f"""CREATE TABLE workers (
            policy_id {text}, policy_version INTEGER, reported_at BIGINT NOT NULL, state TEXT NOT NULL,
            PRIMARY KEY (policy_id, policy_version))""",
        f"""CREATE TABLE cursors (
            history INTEGER, source {text}, state TEXT NOT NULL, PRIMARY KEY (history, source)) {clustered}""",
    ]


def _build_freshness_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create the tables of flows."""
    text, key = dialect.text, "history, source, type, tenant, environment"
    flow = f"history INTEGER, source {text}, type {text}, tenant {text}, environment {text}"
    return [
        f"""CREATE TABLE flows (
            {flow}, input {text}, first_known_at BIGINT NOT NULL, events BIGINT NOT NULL, uncorrelated BIGINT NOT NULL,
            measured BIGINT NOT NULL, delay_s DOUBLE PRECISION NOT NULL, longest_delay BIGINT, greatest_skew BIGINT,
            newest_occurred_at BIGINT, newest_observed_at BIGINT, PRIMARY KEY ({key}, input)) {dialect.clustered}""",
        f"""CREATE TABLE flow_rows (
            {flow}, known_at BIGINT, "row" INTEGER, state TEXT NOT NULL, newest_occurred_at BIGINT,
            PRIMARY KEY (history, known_at, "row"))""",
        f"CREATE INDEX flow_rows_by_flow ON flow_rows ({key}, known_at)",
        f"CREATE TABLE stale_flows (history INTEGER, contract {text}, tenant {text}, environment {text}, flow {text})",
    ]


def _build_outbox_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create the tables of sink offsets, alerts, deliveries and acknowledgements."""
    text = dialect.text
    return [
        f"CREATE TABLE outlets (history INTEGER, outlet {text}, tick BIGINT NOT NULL, PRIMARY KEY (history, outlet))",
        f"""CREATE TABLE quiet_spans (
            history INTEGER, low BIGINT, high BIGINT NOT NULL, ended {dialect.boolean} NOT NULL,
            PRIMARY KEY (history, low))""",
        f"""CREATE TABLE alerts (
            id {text} PRIMARY KEY, history INTEGER NOT NULL, condition TEXT NOT NULL, contract TEXT, about TEXT,
            fired_at BIGINT NOT NULL, summary TEXT NOT NULL, details TEXT NOT NULL, last_at BIGINT NOT NULL,
            "count" BIGINT NOT NULL, unresolved BIGINT NOT NULL, resolved_at BIGINT, resolution TEXT)""",
        "CREATE INDEX alerts_by_time ON alerts (fired_at)",
        "CREATE INDEX alerts_firing ON alerts (history, condition) WHERE resolved_at IS NULL",
        f"""CREATE TABLE alert_scopes (
            history INTEGER, contract {text}, window_key BIGINT, "group" {text}, tenant {text}, environment {text},
            condition {text}, alert {text} NOT NULL,
            PRIMARY KEY ({quote_identifiers(SCOPE_KEY)}, condition)) {dialect.clustered}""",
        f"""CREATE TABLE deliveries (
            history INTEGER, webhook {text}, alert {text}, told_at BIGINT, PRIMARY KEY (history, webhook, alert))""",
        """CREATE TABLE acknowledgements (
            policy_id TEXT NOT NULL, alert TEXT, contract TEXT, acknowledged_at BIGINT NOT NULL, until BIGINT,
            reason TEXT NOT NULL, author TEXT NOT NULL)""",
    ]


def build_table_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create all tables, and the triggers that protect the append-only ones."""
    protected_tables = ("contracts", "links", "baselines", "waiver_requests", *APPEND_ONLY_TABLES)
    triggers = [
        sql
        for table in protected_tables
        for operation in ("UPDATE", "DELETE")
        for sql in dialect.build_append_only_triggers(table, operation)
    ]
    return [*_build_history_ddl(dialect), *_build_freshness_ddl(dialect), *_build_outbox_ddl(dialect), *triggers]
