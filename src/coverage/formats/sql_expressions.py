"""Connects to DuckDB, and validates and rewrites the policy's SQL expressions, whose column names are JSON paths."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import duckdb
import polars as pl

from ..errors import UsageError
from ..runtime import get_cpu_count

_ARITHMETIC_FUNCTIONS = {"+", "-", "*", "/", "//", "%", "**", "abs", "round", "floor", "ceil"}
_EXTREMUM_FUNCTIONS = {"greatest", "least"}
_NUMERIC_TYPE_PATTERN = re.compile(
    r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DOUBLE|FLOAT|REAL|DECIMAL|NUMERIC", re.IGNORECASE
)
_COMPARISON_CLASSES = {"COMPARISON", "BETWEEN"}
_WALL_CLOCK_FUNCTIONS = {
    *("now", "today", "current_date", "current_time", "current_timestamp", "localtime", "localtimestamp", "age"),
    *("get_current_timestamp", "get_current_time", "transaction_timestamp", "current_localtimestamp", "ago"),
}
_WALL_CLOCK_NAMES_ALLOWED_AS_COLUMNS = {"age", "today", "now", "ago"}
_TIMEZONE_ARGUMENT_INDEX = {("timezone", 2): 0, ("make_timestamptz", 7): 6}  # by function and argument count
NULL_MARKERS = ("", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL")


def connect_duckdb(threads: int | None = None, allow_file_access: bool = False) -> duckdb.DuckDBPyConnection:
    """Return an in-memory DuckDB connection in UTC that loads no extensions. `threads` defaults to the CPU count."""
    connection = _get_shared_database(threads, allow_file_access).cursor()
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false").fetchall()
    return connection


@cache
def _get_shared_database(threads: int | None, allow_file_access: bool) -> duckdb.DuckDBPyConnection:
    """Return an empty in-memory DuckDB database, cached per `threads` and `allow_file_access` since startup is slow."""
    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    settings |= {"enable_external_access": allow_file_access, "threads": threads or get_cpu_count()}
    return duckdb.connect(config=settings)


class ArrowStreamAdapter:
    """Exposes a Polars frame to DuckDB through the Arrow C stream interface, without PyArrow."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__()


class JsonQueryRunner:
    """Runs DuckDB queries over a frame of JSON texts. Not thread-safe."""

    def __init__(self) -> None:
        self.connection = connect_duckdb(threads=1)
        self._prepare_relation = lru_cache(16)(self.connection.sql)  # planning costs as much as reading 7,000 texts

    def run_query(self, lines: pl.DataFrame, build_query: Callable[[str], str]) -> pl.DataFrame:
        """Return the result of the query `build_query(text_sql)` over the table `lines`.

        `text_sql` is an SQL expression for the column `text`, which is null where the JSON is invalid.
        """
        self.connection.register("lines", ArrowStreamAdapter(lines))
        try:
            return pl.DataFrame(self._prepare_relation(build_query("text")))
        except (duckdb.Error, pl.exceptions.ComputeError):
            # Validation parses each text a second time, so it runs only for a batch with invalid JSON.
            return pl.DataFrame(self._prepare_relation(build_query("CASE WHEN json_valid(text) THEN text END")))
        finally:
            self.connection.unregister("lines")


def quote_literal(text: str) -> str:
    """Return `text` as a single-quoted SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def rewrite_expression(
    connection: duckdb.DuckDBPyConnection, sql: str, config_path: str, get_column_sql: Callable[[str], str]
) -> str:
    """Return the SQL expression `sql` with each JSON path replaced by `get_column_sql(path)`.

    A path is read as text, but is cast to DOUBLE if it is an arithmetic operand or is compared with a number. The type
    depends only on the expression, and never on the data. Raises a `UsageError` that names the policy key `config_path`
    if `sql` is not a single expression or reads the wall clock.
    """

    def parse_statement(expression: str) -> Any:
        """Return DuckDB's syntax tree of `SELECT (expression)`, or raise `UsageError` if it is not one statement."""
        (tree,) = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT ({expression}\n)"]).fetchall()[0]
        parsed = json.loads(tree)
        if parsed["error"] or len(parsed["statements"]) != 1:
            raise UsageError(f"{config_path}: `{sql}` is not one SQL expression: {parsed.get('error_message', '')}")
        return parsed

    def parse_expression(expression: str) -> Any:
        """Return the syntax tree node of the SQL `expression`."""
        return parse_statement(expression)["statements"][0]["node"]["select_list"][0]

    def rewrite_node(node: Any, is_numeric: bool, lambda_parameters: frozenset[str]) -> Any:
        """Return a copy of the syntax tree `node` with its column references replaced, except `lambda_parameters`.

        If `is_numeric` is true and `node` is a column reference, it is cast to DOUBLE.
        """
        if isinstance(node, list):
            return [rewrite_node(child, is_numeric, lambda_parameters) for child in node]
        if not isinstance(node, dict):
            return node
        name = ".".join(node.get("column_names", ())) or node.get("function_name", "")
        is_plain_column = "column_names" in node and name.lower() in _WALL_CLOCK_NAMES_ALLOWED_AS_COLUMNS
        if name.lower() in _WALL_CLOCK_FUNCTIONS and not is_plain_column:
            raise UsageError(f"{config_path}: `{sql}` reads the wall clock, so a replay would not repeat its result.")
        if node.get("class") == "COLUMN_REF" and node["column_names"][0] not in lambda_parameters:
            text = get_column_sql(name)
            number = f"CASE WHEN {text} NOT IN {NULL_MARKERS} THEN CAST({text} AS DOUBLE) END"
            return parse_expression(number if is_numeric else text)
        if node.get("class") == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
            lambda_parameters |= {
                descendant["column_names"][0] for descendant in _list_nodes(node["lhs"]) if "column_names" in descendant
            }
        if "class" in node:
            is_numeric = _has_numeric_operands(node)
        rewritten = {key: rewrite_node(child, is_numeric, lambda_parameters) for key, child in node.items()}
        arguments = _list_operands(rewritten) if node.get("class") == "FUNCTION" else []
        if (index := _TIMEZONE_ARGUMENT_INDEX.get((name.lower(), len(arguments)))) is not None:
            guard_timezone(arguments[index])
        return rewritten

    def guard_timezone(zone: dict[str, Any]) -> None:
        """Wrap the syntax tree node `zone`, in place, so that an unknown time zone raises a conversion error.

        DuckDB's `try()` catches conversion errors, but not the error that DuckDB raises for an unknown time zone.
        """
        if zone["class"] == "CONSTANT":
            return
        known_zones = quote_literal(_get_timezone_pattern())
        is_unknown = f"typeof(zone) = 'VARCHAR' AND NOT regexp_full_match(zone::VARCHAR, {known_zones})"
        failure = "CASE WHEN ('unknown zone ' || zone)::BOOLEAN THEN zone END"
        guard = parse_expression(f"CASE WHEN {is_unknown} THEN {failure} ELSE zone END")
        for placeholder in [descendant for descendant in _list_nodes(guard) if "column_names" in descendant]:
            placeholder.clear()
            placeholder.update(zone)
        zone.clear()
        zone.update(guard)

    try:
        tree = json.dumps(rewrite_node(parse_statement(sql), False, frozenset()))
    except RecursionError:
        raise UsageError(f"{config_path}: its SQL nests too deeply.") from None
    return str(connection.execute("SELECT json_deserialize_sql(?)", [tree]).fetchall()[0][0]).removeprefix("SELECT ")


@cache
def _get_timezone_pattern() -> str:
    """Return a regular expression that matches a superset of the time zone names that DuckDB accepts."""
    names = connect_duckdb(threads=1).sql("SELECT name FROM pg_timezone_names()").fetchall()
    return f"(?i)(?:UTC|GMT).*|Etc/Unknown|{'|'.join(pl.escape_regex(name) for (name,) in names)}"


@cache
def list_expression_paths(sql: str, config_path: str) -> list[str]:
    """Return the distinct paths that `sql` reads. `config_path` names it in errors."""
    paths: dict[str, str] = {}
    rewrite_expression(connect_duckdb(threads=1), sql, config_path, lambda path: paths.setdefault(path, "path"))
    return list(paths)


def _list_nodes(node: Any) -> list[dict[str, Any]]:
    """Return every dictionary in the syntax tree `node`, including the root."""
    children = node if isinstance(node, list) else node.values() if isinstance(node, dict) else ()
    return ([node] if isinstance(node, dict) else []) + [
        descendant for child in children for descendant in _list_nodes(child)
    ]


def _has_numeric_operands(node: dict[str, Any]) -> bool:
    """Return whether the paths that are direct operands of `node` are read as numbers."""
    if node["class"] in _COMPARISON_CLASSES or node["type"] in ("COMPARE_IN", "COMPARE_NOT_IN"):
        return any(map(_is_numeric_node, _list_operands(node)))
    return node["class"] != "CAST" and _is_numeric_node(node)


def _is_numeric_node(node: dict[str, Any]) -> bool:
    """Return whether the syntax tree `node` is a numeric literal, a cast to a number, or an arithmetic operation.

    `greatest`, `least` and `coalesce` are numeric if any of their operands is.
    """
    if node.get("function_name") in _EXTREMUM_FUNCTIONS or node["type"] == "OPERATOR_COALESCE":
        return any(map(_is_numeric_node, _list_operands(node)))
    if node["class"] == "CAST":
        return bool(_NUMERIC_TYPE_PATTERN.fullmatch(node["type_expr"].get("type_name", "")))
    is_numeric_literal = node.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC")
    return is_numeric_literal or node.get("function_name") in _ARITHMETIC_FUNCTIONS


def _list_operands(node: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the direct operands or function arguments of the syntax tree `node`."""
    sides = [node[key] for key in ("left", "right", "input", "lower", "upper") if key in node]
    return [*sides, *node.get("children", ()), *(argument["expression"] for argument in node.get("arguments", ()))]
