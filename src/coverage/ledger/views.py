"""The public views, and the SQL expression of each of their columns, which queries use too."""

from ..assessment.columns import PUBLIC_COLUMNS, ColumnType, list_public_names
from ..assessment.verdict import build_limited_by_sql
from .db.dialect import SqlDialect
from .schema import SCOPE_KEY
from .versions import (
    build_current_latest_revision_condition,
    build_current_open_scope_condition,
    build_current_revision_condition,
)

TIMESTAMP_COLUMNS = frozenset(list_public_names(ColumnType.TIMESTAMP))
_JSON_COLUMNS = frozenset((*list_public_names(ColumnType.JSON), "records"))


def _escape_id_part(column: str) -> str:
    """Returns SQL that percent-encodes `%` and `/` in `column`, for use between the slashes of an id."""
    return f"replace(replace({column}, '%', '%25'), '/', '%2F')"


def build_latest_revision_condition(as_of: int | None = None) -> str:
    """Returns the SQL condition that no revision supersedes `r`, or that none did at the timestamp `as_of`."""
    same_scope = " AND ".join(f'n."{name}" = r."{name}"' for name in SCOPE_KEY)
    # `+ 0` makes SQLite use the index by scope. With the index by `known_at`, each row would scan the history.
    as_of_filter = "" if as_of is None else f" AND n.known_at + 0 <= {int(as_of)}"
    # PostgreSQL would plan NOT EXISTS as an anti-join, which is quadratic while a table has no statistics.
    is_successor = f"{same_scope} AND n.revision = r.revision + 1{as_of_filter}"
    return f"((SELECT 1 FROM revisions n WHERE {is_successor} LIMIT 1) IS NULL)"


_CURRENT_STALE_FLOW = (
    "(SELECT min(s.flow) FROM stale_flows s WHERE s.history = r.history AND s.contract = r.contract {})".format(
        " ".join(f"AND (r.{name} = '' OR s.{name} IN ('', r.{name}))" for name in ("tenant", "environment"))
    )
)


_SCOPE_ID = " || '/' || ".join(
    [
        "h.policy_id || '/v' || h.policy_version",
        "r.contract",
        *(_escape_id_part(f'r."{name}"') for name in ("tenant", "environment", "group")),
        "(r.window_key / 1000000)",
    ]
)


def _build_superseded_by_sql(as_of: int | None) -> str:
    """Returns SQL for the id of the revision that had superseded `r` at `as_of` (None: now), or NULL."""
    return f"CASE WHEN NOT {build_latest_revision_condition(as_of)} THEN {_SCOPE_ID} || '/' || (r.revision + 1) END"


RESULT_COLUMNS = {column.name: column.formula or f'r."{column.name}"' for column in PUBLIC_COLUMNS}
"""The columns that an assessment and an open scope share."""
_SCOPE_COLUMNS = {name: RESULT_COLUMNS[name] for name in ("contract", "tenant", "environment", "group")}
_POLICY_COLUMNS = {name: RESULT_COLUMNS[name] for name in ("policy_id", "policy_version")}
ASSESSMENT_COLUMNS = {
    "id": f"{_SCOPE_ID} || '/' || r.revision",
    "supersedes": f"CASE WHEN r.revision > 1 THEN {_SCOPE_ID} || '/' || (r.revision - 1) END",
    "superseded_by": _build_superseded_by_sql(None),
    **RESULT_COLUMNS,
}
# An open scope's values are valid as of the history's clock, regardless of when they last changed.
OPEN_SCOPE_COLUMNS = {
    **RESULT_COLUMNS,
    "known_at": "h.clock",
    "watermark": "h.clock - c.watermark_delay",
    "limited_by": build_limited_by_sql("h.unmeasured_since IS NOT NULL", _CURRENT_STALE_FLOW),
}
FINDING_COLUMNS = {
    "id": """h.policy_id || '/v' || h.policy_version || '/finding/' || (r.known_at / 1000000) || '/' || r."row\"""",
    "kind": "r.kind",
    "known_at": "r.known_at",
    **_SCOPE_COLUMNS,
    "window_start": "CASE WHEN c.is_windowed THEN r.window_key END",
    **{name: f'r."{name}"' for name in ("count", "message", "records")},
    **_POLICY_COLUMNS,
}
FLOW_CHANGE_COLUMNS = {
    **{name: f"r.{name}" for name in ("known_at", "source", "type")},
    **{name: f"nullif(r.{name}, '')" for name in ("tenant", "environment")},
    **{name: f"r.{name}" for name in ("state", "newest_occurred_at")},
    **_POLICY_COLUMNS,
}


def build_assessment_columns(as_of: int | None) -> dict[str, str]:
    """Returns `ASSESSMENT_COLUMNS`, with a `superseded_by` that ignores revisions later than `as_of`."""
    return ASSESSMENT_COLUMNS | {"superseded_by": _build_superseded_by_sql(as_of)}


def build_select(columns: dict[str, str], table: str) -> str:
    """Returns a SELECT of `columns` (SQL by name) from `table` as `r`, with its history `h` and its contract `c`."""
    select_list = ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())
    contract = "LEFT JOIN contracts c ON c.history = r.history AND c.contract = r.contract"
    contract_join = "" if table == "flow_rows" else contract
    return f"SELECT {select_list} FROM {table} r JOIN histories h ON h.history = r.history {contract_join}"


def _format_view_column(name: str, sql: str, dialect: SqlDialect) -> str:
    """Returns the expression `sql` of the column `name`, converted to the type that a view shows."""
    if name in TIMESTAMP_COLUMNS:
        return dialect.format_timestamp(sql)
    return dialect.format_json(sql) if name in _JSON_COLUMNS else sql


def build_view_ddl(dialect: SqlDialect) -> list[str]:
    """Returns the statements that create the public views."""

    def build_create_view(view: str, columns: dict[str, str], table: str, where_clause: str = "") -> str:
        """Returns the CREATE VIEW statement for `view`, which selects `columns` (SQL by name) from `table`."""
        formatted_columns = {name: _format_view_column(name, sql, dialect) for name, sql in columns.items()}
        return f"CREATE VIEW {view} AS {build_select(formatted_columns, table)} {where_clause}"

    is_current_assessment = f"{build_latest_revision_condition()} AND {build_current_latest_revision_condition()}"
    is_current_revision = build_current_revision_condition()
    is_current_open_scope = build_current_open_scope_condition()
    return [
        build_create_view("assessments", ASSESSMENT_COLUMNS, "revisions"),
        build_create_view("current_assessments", ASSESSMENT_COLUMNS, "revisions", f"WHERE {is_current_assessment}"),
        build_create_view("current_revisions", ASSESSMENT_COLUMNS, "revisions", f"WHERE {is_current_revision}"),
        build_create_view("open_scopes", OPEN_SCOPE_COLUMNS, "open_tallies", f"WHERE {is_current_open_scope}"),
        build_create_view("findings", FINDING_COLUMNS, "finding_rows"),
        build_create_view("flow_changes", FLOW_CHANGE_COLUMNS, "flow_rows"),
    ]
