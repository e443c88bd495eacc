"""Builds the WHERE and ORDER BY clauses of all queries. The queried table has the alias `r`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ledger import views
from ..ledger.db.base import Database
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP

SortKey = tuple[Any, ...]
"""The values of the columns of an `OrderClause`, or of its first columns. The empty key bounds nothing."""


class WhereClause:
    """A conjunction of SQL conditions, with their parameters in order. `&` combines two."""

    def __init__(self, *conditions: str, parameters: Sequence[Any] = ()) -> None:
        self._conditions, self.parameters = conditions, tuple(parameters)

    @classmethod
    def from_optional(cls, conditions: dict[str, Any]) -> "WhereClause":
        """Returns those of `conditions` whose value is not None. Each takes its value as its one parameter."""
        provided = {condition: value for condition, value in conditions.items() if value is not None}
        return cls(*provided, parameters=list(provided.values()))

    def __and__(self, other: "WhereClause") -> "WhereClause":
        return WhereClause(*self._conditions, *other._conditions, parameters=self.parameters + other.parameters)

    def __bool__(self) -> bool:
        return bool(self._conditions)

    def __str__(self) -> str:
        return " AND ".join(self._conditions) or "true"


NO_FILTER = WhereClause()


def build_in_filter(column: str, values: Iterable[int]) -> WhereClause:
    """Returns the condition that `column` has one of the integer `values`."""
    literals = ", ".join(str(int(value)) for value in values)
    return WhereClause(f"{column} IN ({literals})" if literals else "false")


def build_contract_filter(history: int, contract: str) -> WhereClause:
    """Returns the condition for the rows of `contract` in the history with the number `history`."""
    return WhereClause("r.history = ?", "r.contract = ?", parameters=(history, contract))


def build_as_of_filter(as_of: int | None, use_index: bool = False) -> WhereClause:
    """Returns the condition for the rows known by `as_of` (microseconds), or for all rows if that is None.

    Without `use_index`, adding 0 keeps the planner from preferring the index on `known_at` to the index by scope.
    """
    return WhereClause.from_optional({"r.known_at <= ?" if use_index else "r.known_at + 0 <= ?": as_of})


@dataclass(frozen=True)
class OrderClause:
    """A sort order. For keyset pagination, `columns` are those of an index that follow the ones which a query fixes."""

    columns: tuple[str, ...]
    descending: bool = False

    def __str__(self) -> str:
        direction = " DESC" if self.descending else ""
        return ", ".join(f'r."{name}"{direction}' for name in self.columns)

    def _compare_key(self, operator: str, key: SortKey) -> WhereClause:
        """Returns the condition `(leading sort columns) operator (key)`, or no condition if `key` is empty."""
        if not key:
            return NO_FILTER
        names = ", ".join(f'r."{name}"' for name in self.columns[: len(key)])
        placeholders = ", ".join("?" * len(key))
        return WhereClause(f"({names}) {operator} ({placeholders})", parameters=key)

    def build_after_filter(self, key: SortKey) -> WhereClause:
        """Returns the condition for the rows that follow `key` in this order."""
        return self._compare_key("<" if self.descending else ">", key)

    def build_up_to_filter(self, key: SortKey) -> WhereClause:
        """Returns the condition for the rows that precede or equal `key` in this order."""
        return self._compare_key(">=" if self.descending else "<=", key)

    def fetch_key_at(self, database: Database, table: str, where: WhereClause, offset: int) -> SortKey:
        """Returns the key of the matching row at `offset`, or () if there is none. It reads only the index."""
        names = ", ".join(f'r."{name}"' for name in self.columns)
        sql = f"SELECT {names} FROM {table} r WHERE {where} ORDER BY {self} LIMIT 1 OFFSET {int(offset)}"
        return next((tuple(row) for row in database.fetch_all(sql, where.parameters)), ())


def build_query(
    columns: dict[str, str], table: str, where: WhereClause, order: OrderClause | None = None, limit: int | None = None
) -> str:
    """Returns a SELECT of `columns` (SQL expressions by name) from `table`, with WHERE, ORDER BY and LIMIT clauses.

    Execute it with `where.parameters`. A `limit` of 0 or None means no limit.
    """
    order_clause = f" ORDER BY {order}" if order else ""
    limit_clause = f" LIMIT {int(limit)}" if limit else ""
    return f"{views.build_select(columns, table)} WHERE {where}{order_clause}{limit_clause}"


def list_distinct_values(
    database: Database, table: str, where: WhereClause, order: OrderClause, after: int | None, limit: int
) -> list[int]:
    """Returns up to `limit` distinct values of the first column of `order` that follow `after`, by one seek each."""
    column_order = OrderClause(order.columns[:1], order.descending)
    column = f'r."{order.columns[0]}"'
    operator = "<" if order.descending else ">"

    def build_seek(previous: str) -> str:
        """Returns a SELECT of the first value of the column that follows the SQL expression `previous`."""
        # Not max or min, for which PostgreSQL may read every row.
        rows = f"FROM {table} r WHERE {where} AND {column} {operator} {previous}"
        return f"SELECT (SELECT {column} {rows} ORDER BY {column_order} LIMIT 1)"

    if after is None:
        after = MAX_TIMESTAMP if order.descending else MIN_TIMESTAMP
    sql = (
        f"WITH RECURSIVE found(value) AS ({build_seek('?')} UNION ALL {build_seek('found.value')} "
        f"FROM found WHERE value IS NOT NULL) SELECT value FROM found WHERE value IS NOT NULL LIMIT {int(limit)}"
    )
    return [value for (value,) in database.fetch_all(sql, (*where.parameters, after, *where.parameters))]
