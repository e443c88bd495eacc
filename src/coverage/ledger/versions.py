"""Which version of a policy is current for a contract and a time, as SQL conditions.

Each condition is about a row `r` with its history `h`, as known at the timestamp `as_of` (None: now). Timestamps are
microseconds since the epoch.

A version has assessed the time from its start to the end of its last assessed window or, for batches, to the last
deadline that is due. It replaces each scope of a lower version that overlaps this time. A window that ended before a
version started stays with a lower version that started earlier and has assessed it, so one late event cannot hide it.
"""

from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from .schema import SCOPE_KEY

_SAME_SCOPE = " AND ".join(f'n."{name}" = r."{name}"' for name in SCOPE_KEY[1:])
# It is not correlated, so both databases evaluate it once for a query.
_HAS_NO_SECOND_VERSION = "(SELECT count(*) = count(DISTINCT policy_id) FROM histories)"
_IS_HIGHER = "other.policy_version > h.policy_version"


def _build_as_of_condition(as_of: int | None) -> str:
    """Returns the SQL suffix ` AND ...` that limits the row alias `n` to `known_at` <= `as_of`; "" for None."""
    # `+ 0` keeps SQLite from using an index on `known_at`.
    return "" if as_of is None else f" AND n.known_at + 0 <= {int(as_of)}"


def _build_same_scope_condition(as_of: int | None) -> str:
    """Returns a SQL condition: by `as_of`, the history aliased `other` had assessed the same scope as the row `r`."""
    where = f"n.history = other.history AND {_SAME_SCOPE} AND n.revision = 1{_build_as_of_condition(as_of)}"
    return f"(SELECT 1 FROM revisions n WHERE {where} LIMIT 1) IS NOT NULL"


def _build_next_window_subquery(timestamp: str, as_of: int | None) -> str:
    """Returns a scalar SQL subquery for the start of the first assessed window that ends after `timestamp`.

    `timestamp` is a SQL expression. The subquery searches the history aliased `other`, in the contract of the row `r`,
    as known at `as_of`.
    """
    where = f"n.history = other.history AND n.contract = r.contract AND n.window_end > {timestamp}"
    if as_of is not None:
        where += f" AND n.window_end <= {int(as_of)}{_build_as_of_condition(as_of)}"
    return f"(SELECT n.window_key FROM assessed_windows n WHERE {where} ORDER BY n.window_end LIMIT 1)"


def _build_time_ownership_condition(declared_at: str, deadline: str, as_of: int | None) -> str:
    """Returns a SQL condition: the policy version aliased `other` takes precedence for the time range of the row `r`.

    A higher version takes precedence if it had started by that range and has assessed it. A lower version does only for
    a window that it has assessed and that ended before `h`, the history of `r`, started.

    The range is the window aliased `w`; for a batch, it is given by the SQL expressions `declared_at` and `deadline`.
    Each subquery appears only once, since PostgreSQL's JIT compiles even those that are never executed.
    """
    due_at = f"coalesce(w.window_key, {deadline})"
    starts_at = f"coalesce(w.window_key, {declared_at}, {MIN_TIMESTAMP})"
    had_started = f"other.start <= h.start OR other.start <= coalesce(w.window_end - 1, {declared_at}, {deadline})"
    had_started_first = "other.start < h.start AND w.window_end <= h.start"
    next_window_limit = f"CASE WHEN {_IS_HIGHER} THEN {MAX_TIMESTAMP} ELSE w.window_end END"
    is_clock_known = "true" if as_of is None else f"other.clock <= {int(as_of)}"
    clock = "other.clock" if as_of is None else f"CASE WHEN {is_clock_known} THEN other.clock ELSE {int(as_of)} END"
    has_assessed = (
        f"CASE WHEN oc.is_windowed THEN {_build_next_window_subquery(due_at, as_of)} < {next_window_limit} "
        f"WHEN NOT {_IS_HIGHER} THEN false "
        f"WHEN other.sealed AND {is_clock_known} THEN {starts_at} <= other.clock "
        f"ELSE {due_at} + oc.watermark_delay <= {clock} END"
    )
    return f"CASE WHEN {_IS_HIGHER} THEN {had_started} ELSE {had_started_first} END AND {has_assessed}"


def _build_no_other_version_condition(condition: str) -> str:
    """Returns a SQL condition: no other version of the policy both has the contract of `r` and meets `condition`.

    The SQL `condition` may use the aliases `other` (that version's history), `oc` (its contract), `r` (the tested row),
    `h` (the history of `r`) and `w` (the window of `r`).
    """
    # A scalar subquery, since PostgreSQL's anti-join is quadratic while a table has no statistics.
    return (
        "((SELECT 1 FROM histories other JOIN contracts oc ON oc.history = other.history AND oc.contract = r.contract "
        "LEFT JOIN assessed_windows w "
        "ON w.history = r.history AND w.contract = r.contract AND w.window_key = r.window_key "
        f"WHERE other.policy_id = h.policy_id AND other.policy_version <> h.policy_version AND ({condition}) "
        "LIMIT 1) IS NULL)"
    )


def _build_current_scope_condition(declared_at: str, deadline: str, as_of: int | None) -> str:
    """Returns a SQL condition: at `as_of`, no other policy version replaces the scope of the row aliased `r`.

    `declared_at` and `deadline` are SQL expressions for the scope's time range, used if the scope is a batch.
    """
    has_same_batch = f"w.window_key IS NULL AND {_IS_HIGHER} AND {_build_same_scope_condition(as_of)}"
    is_current = _build_no_other_version_condition(
        f"({_build_time_ownership_condition(declared_at, deadline, as_of)}) OR ({has_same_batch})"
    )
    return f"({_HAS_NO_SECOND_VERSION} OR {is_current})"


def build_current_window_condition(as_of: int | None = None) -> str:
    """Returns a SQL condition: at `as_of`, no other policy version replaces the assessed window `r.window_key`."""
    return _build_no_other_version_condition(_build_time_ownership_condition("NULL", "NULL", as_of))


def build_current_latest_revision_condition(as_of: int | None = None) -> str:
    """Returns a SQL condition: at `as_of`, no other policy version replaces the scope of the row aliased `r`.

    `r` must be the latest revision of its scope.
    """
    return _build_current_scope_condition("r.window_start", "r.deadline", as_of)


def build_current_revision_condition(as_of: int | None = None) -> str:
    """Returns a SQL condition: at `as_of`, no other policy version replaces the scope of the row aliased `r`.

    `r` may be any revision. A batch's time range is read from its latest revision, so that the condition has the same
    value for all revisions of the batch.
    """
    where = f"n.history = r.history AND {_SAME_SCOPE}{_build_as_of_condition(as_of)}"
    declared_at, deadline = (
        f"(SELECT n.{column} FROM revisions n WHERE {where} ORDER BY n.revision DESC LIMIT 1)"
        for column in ("window_start", "deadline")
    )
    return _build_current_scope_condition(declared_at, deadline, as_of)


def build_current_open_scope_condition() -> str:
    """Returns a SQL condition: no higher policy version replaces the open scope aliased `r`.

    A higher version replaces it if that version has the same scope, or if its clock is at or past either the start of
    the scope's window or the clock of `h`. The query must alias the history of `r` as `h` and its contract as `c`.
    """
    has_contract = "(SELECT 1 FROM contracts n WHERE n.history = other.history AND n.contract = r.contract) IS NOT NULL"
    has_reached_window = f"c.is_windowed AND other.clock >= r.window_key AND {has_contract}"
    has_open_scope = f"(SELECT 1 FROM open_tallies n WHERE n.history = other.history AND {_SAME_SCOPE}) IS NOT NULL"
    is_replaced = (
        f"other.clock >= h.clock OR ({has_reached_window}) OR {has_open_scope} OR {_build_same_scope_condition(None)}"
    )
    where = f"other.policy_id = h.policy_id AND {_IS_HIGHER} AND ({is_replaced})"
    return f"((SELECT 1 FROM histories other WHERE {where} LIMIT 1) IS NULL)"


def build_current_row_condition(table: str, as_of: int | None = None) -> str:
    """Returns a SQL condition: no other policy version replaces the scope of the row aliased `r`.

    `table` is the table of `r`: `revisions` or `open_tallies`. `as_of` applies only to `revisions`.
    """
    return build_current_revision_condition(as_of) if table == "revisions" else build_current_open_scope_condition()
