"""Extracts the policy's paths and SQL expressions from JSON texts, in one DuckDB query."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import duckdb
import polars as pl
from polars import col

from ..columnar.frames import get_column_or_null
from ..columnar.hashing import hash_texts
from ..errors import UsageError
from ..policy.types import FieldSource, SqlExpression
from .isolation import find_failing_rows
from .sql_expressions import ArrowStreamAdapter, JsonQueryRunner, quote_literal, rewrite_expression
from .timestamp_parsing import build_rfc3339_sql
from .type_conversion import invert_row_indices

FILE_PATH = "_file"
MAX_NESTING_DEPTH = 128


@dataclass(frozen=True)
class ExtractionSpec:
    """The specification of one column to extract from JSON. Its value is the first non-null value of `sources`."""

    sources: Sequence[FieldSource]
    config_path: str
    """The policy key that requests the column, for error messages."""
    shape: Literal["scalar", "time", "any", "predicate"] = "scalar"
    """A "predicate" is a boolean, and the others are text. "any" keeps an object or a list as JSON."""


class JsonExtractor:
    """Extracts columns from JSON texts, parsing each text once. Not thread-safe."""

    def __init__(self, specs: Mapping[str, ExtractionSpec], digest_excluded_source: FieldSource | None = None) -> None:
        """Build and validate the SQL for `specs`, which are keyed by output column name.

        If `digest_excluded_source` is set, each record without an `id` gets a `digest`: a hash of its content that
        excludes those paths.
        """
        self._query_runner = JsonQueryRunner()
        self._connection = self._query_runner.connection
        self._alias_by_path: dict[str, str] = {}
        self._scalar_paths: set[str] = set()
        self.paths_by_column: dict[str, list[str]] = {}

        self._specs, self._digest_excluded_source = specs, digest_excluded_source
        self._sql_by_column = {name: self._build_column_sql(name, spec) for name, spec in specs.items()}
        self._computed_columns = [name for name, spec in specs.items() if isinstance(spec.sources[0], SqlExpression)]
        keys = {key for path in self._alias_by_path for parts in _list_key_sequences(path) for key in parts}
        self._unseen_tokens = {
            _get_search_token(key) for key in keys if re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII)
        }
        self._connection.register(
            "lines", ArrowStreamAdapter(pl.DataFrame(schema={"text": pl.String, "file": pl.String}))
        )
        for name in self._computed_columns:
            self._validate_sql(self._sql_by_column[name], specs[name])

    def _discover_keys(self, texts: pl.Series) -> None:
        """Remove the keys that occur in `texts` from `_unseen_tokens`.

        Looking up an absent key costs as much as a present one, so the query reads a key only once it has occurred.
        """
        while tokens := self._get_next_unseen_tokens():
            pattern = "|".join([*map(pl.escape_regex, sorted(tokens)), r"\\u00[2-7]"])
            texts = texts.filter(texts.str.contains(pattern))
            if texts.is_empty():
                break
            seen = set(texts.head(100).str.extract_all(pattern).explode().unique())
            self._unseen_tokens = (
                self._unseen_tokens - seen if seen <= self._unseen_tokens else set()
            )  # a \u escape may encode any key

    def _get_next_unseen_tokens(self) -> set[str]:
        """Return the substrings to search the input for next, to detect JSON keys that have not occurred yet.

        For each path, only the outermost unseen key is included, since its nested keys cannot occur without it.
        """
        token_sequences = (
            map(_get_search_token, parts) for path in self._alias_by_path for parts in _list_key_sequences(path)
        )
        return {next((token for token in tokens if token in self._unseen_tokens), "") for tokens in token_sequences} - {
            ""
        }

    def _list_seen_pointers(self, path: str) -> list[str]:
        """Return the JSON pointers for `path` that consist only of keys that have occurred in the input so far."""
        return [
            _build_json_pointer(parts)
            for parts in _list_key_sequences(path)
            if self._unseen_tokens.isdisjoint(map(_get_search_token, parts))
        ]

    def _build_select_list(self, guarded_columns: Sequence[str] = ()) -> tuple[dict[str, str], list[str]]:
        """Return the SQL of each output column by name, and the aliased timestamp expressions that this SQL uses.

        The SQL of `guarded_columns[N]` is not evaluated for the rows in which the input column `skipN` is true.
        """
        timestamp_columns: list[str] = []
        selected = {
            "not_object": "CASE WHEN parsed IS NULL OR NOT prefix(text, '{') THEN true END",
            "nested": self._build_nested_value_sql(),
        }
        for name, column_sql in self._sql_by_column.items():
            sql = (
                f"CASE WHEN NOT skip{guarded_columns.index(name)} THEN {column_sql} END"
                if name in guarded_columns
                else column_sql
            )
            if name in self._computed_columns:
                selected |= {name: f"({sql}).v", f"failed:{name}": f"CASE WHEN {sql} IS NULL THEN true END"}
            elif any(map(self._list_seen_pointers, self.paths_by_column[name])):
                selected[name] = sql
            if name in selected and self._specs[name].shape == "time":
                timestamp_alias = f"timestamp{len(timestamp_columns)}"
                timestamp_columns.append(f"{build_rfc3339_sql(selected[name])} AS {timestamp_alias}")
                selected |= {
                    name: f"CASE WHEN {timestamp_alias} IS NULL THEN {selected[name]} END",
                    f"timestamp:{name}": timestamp_alias,
                }
        return selected, timestamp_columns

    def _build_column_sql(self, name: str, spec: ExtractionSpec) -> str:
        """Return the SQL of the column `name`, and register the paths that it reads."""
        paths = self.paths_by_column.setdefault(name, [])

        def register_path(path: str) -> str:
            """Record that the column reads `path`, and return the SQL alias that holds the value at `path`."""
            paths.append(path)
            return (
                "file" if path == FILE_PATH else self._alias_by_path.setdefault(path, f"path{len(self._alias_by_path)}")
            )

        first_source = spec.sources[0]
        if isinstance(first_source, SqlExpression):
            cast = "BOOLEAN" if spec.shape == "predicate" else "VARCHAR"
            expression = rewrite_expression(self._connection, first_source.sql, spec.config_path, register_path)
            return f"try(struct_pack(v := CAST({expression} AS {cast})))"
        compound_keys = [source for source in spec.sources if not isinstance(source, SqlExpression)]
        choices = [
            _build_join_sql([register_path(path) for path in key], is_key=spec.shape != "time") for key in compound_keys
        ]

        if spec.shape == "scalar":
            self._scalar_paths.update(paths)
        return _build_coalesce_sql(choices)

    def _build_path_projection(self) -> tuple[str, str]:
        """Return a select list with an alias for each path, and the SQL list of the JSON pointers that it reads."""
        pointers: list[str] = []
        columns = ["*"]
        for path, alias in self._alias_by_path.items():
            seen = self._list_seen_pointers(path)
            lookups = [f"parsed[{len(pointers) + index}]" for index in range(1, len(seen) + 1)]
            columns.append(f"{_build_coalesce_sql(lookups or ['NULL::VARCHAR'])} AS {alias}")
            pointers += seen
        return ", ".join(columns), f"[{', '.join(map(quote_literal, pointers or ['/_']))}]"

    def _build_nested_value_sql(self) -> str:
        """Return SQL that evaluates to the first path that must be scalar but holds an object or list, or NULL."""
        paths = {
            path: alias
            for path, alias in self._alias_by_path.items()
            if path in self._scalar_paths and self._list_seen_pointers(path)
        }
        json_types = {
            path: ", ".join(f"json_type(text, {quote_literal(pointer)})" for pointer in _list_json_pointers(path))
            for path in paths
        }
        cases = " ".join(
            f"WHEN coalesce({json_types[path]}) IN ('OBJECT', 'ARRAY') THEN {quote_literal(path)}" for path in paths
        )
        starts_with_bracket = " OR ".join(f"ascii({alias}) IN ({ord('[')}, {ord('{')})" for alias in paths.values())
        return f"CASE WHEN {starts_with_bracket} THEN CASE {cases} END END" if paths else "NULL::VARCHAR"

    def _build_query(self, columns: Sequence[str], text: str, timestamp_columns: Sequence[str] = ()) -> str:
        """Return the query that selects `columns` from `lines`. `text` is the SQL of the JSON text."""
        paths, pointers = self._build_path_projection()
        parsed = f"SELECT *, json_extract_string({text}, {pointers}) AS parsed FROM lines"
        with_timestamps = f"SELECT {', '.join(['*', *timestamp_columns])} FROM (SELECT {paths} FROM ({parsed}))"
        return f"SELECT {', '.join(columns)} FROM ({with_timestamps})"

    def _validate_sql(self, selected: str, spec: ExtractionSpec) -> None:
        """Raise `UsageError` if DuckDB cannot bind `selected`, the SQL of `spec`."""
        try:
            self._connection.sql(self._build_query([selected], "text"))
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            hint = "A path is text, or a DOUBLE beside a number; cast it for another type, as in minute::INTEGER."
            raise UsageError(f"{spec.config_path}: its SQL cannot run. {cause} {hint}") from None

    def extract_columns(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Extract one column for each spec from `lines`, which have the columns `text` (JSON) and `file`.

        The result may also have `failed:<column>` (its SQL raised an error), `not_object` (the text is not a JSON
        object), `nested` (a scalar path that holds an object or a list) and `digest` (the content hash). An RFC 3339
        timestamp is returned in epoch microseconds in `timestamp:<column>`, instead of as text in `<column>`.

        If `lines` have the column `canonical`, it is hashed instead of the normalized text. If they have `keys`, that
        column is searched for JSON keys instead of `text`.
        """
        self._discover_keys(lines.get_column("keys", default=lines["text"]))
        reads_file_name = any(FILE_PATH in paths for paths in self.paths_by_column.values())
        query_input = lines[["text", "file"] if reads_file_name else ["text"]]
        try:
            extracted = self._run_query(query_input)
        except (duckdb.Error, pl.exceptions.ComputeError):  # `try()` catches only some classes of error
            skips = {
                f"skip{index}": self._flag_failing_lines(name, query_input)
                for index, name in enumerate(self._computed_columns)
            }
            extracted = self._run_query(query_input.with_columns(**skips), guarded_columns=self._computed_columns)
        return extracted if self._digest_excluded_source is None else self._add_digests(extracted, lines)

    def _run_query(self, lines: pl.DataFrame, guarded_columns: Sequence[str] = ()) -> pl.DataFrame:
        """Run the extraction query on `lines`, and return the output columns.

        The SQL of `guarded_columns[N]` is skipped for the rows in which the column `skipN` of `lines` is true.
        """
        selected, timestamp_columns = self._build_select_list(guarded_columns)
        columns = [f"{sql} AS c{index}" for index, sql in enumerate(selected.values())]
        extracted = self._query_runner.run_query(
            lines, lambda text: self._build_query(columns, text, timestamp_columns)
        )
        extracted.columns = list(selected)
        return extracted

    def _flag_failing_lines(self, name: str, lines: pl.DataFrame) -> pl.Series:
        """Return a boolean for each of `lines`: whether the SQL expression of the column `name` raises an error on it.

        Each distinct combination of operand values is evaluated only once.
        """
        aliases = sorted({self._alias_by_path.get(path, "file") for path in self.paths_by_column[name]})
        operands = self._query_runner.run_query(
            lines, lambda text: self._build_query([*aliases, "true AS is_row"], text)
        )
        distinct = operands.unique(maintain_order=True).with_row_index("row")
        self._connection.register("lines", ArrowStreamAdapter(distinct))
        self._connection.execute("CREATE OR REPLACE TEMP TABLE operands AS FROM lines")
        self._connection.execute(
            f"PREPARE probe AS SELECT count({self._sql_by_column[name]}) FROM operands WHERE row BETWEEN $1 AND $2"
        )

        def run_probe(offset: int, length: int) -> None:
            """Evaluate the SQL expression on `length` operand rows from `offset`. DuckDB raises if any row fails."""
            self._connection.execute(f"EXECUTE probe({offset}, {offset + length - 1})").fetchall()

        failing_rows = list(find_failing_rows(distinct.height, run_probe))
        self._connection.execute("DROP TABLE operands")
        rows = operands.join(distinct, on=operands.columns, how="left", nulls_equal=True, maintain_order="left")
        return rows["row"].is_in(failing_rows)

    def _add_digests(self, extracted: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
        """Return `extracted` with `digest`, a 128-bit content hash, for the records that have no `id`."""
        has_no_id = extracted["not_object"].is_null()
        if "id" in extracted:
            has_no_id &= extracted["id"].is_null() | extracted["id"].eq_missing("")
        if not has_no_id.any():
            return extracted
        content_sql = "text"
        for path in self._digest_excluded_source if isinstance(self._digest_excluded_source, list) else ():
            for pointer in _list_json_pointers(path):
                content_sql = f"json_remove({content_sql}, {quote_literal(pointer)})"
        texts = lines.select("text", get_column_or_null(lines, "canonical")).filter(has_no_id)
        canonical = texts["canonical"]
        if canonical.has_nulls():
            query = f"SELECT coalesce(canonical, json_normalize({content_sql})) FROM lines"
            canonical = self._query_runner.run_query(texts, lambda _: query).to_series()
        digest_bytes = pl.Series([hash_texts(canonical)])
        digests = digest_bytes.bin.reinterpret(dtype=pl.Array(pl.Int128, len(canonical))).explode()
        if not has_no_id.all():
            digests = digests.gather(invert_row_indices(has_no_id.arg_true(), lines.height))
        return extracted.with_columns(digest=digests)

    def list_paths(self, texts: pl.Series) -> list[str]:
        """Return the distinct paths in `texts`, to a depth of two."""
        self._connection.register("lines", ArrowStreamAdapter(texts.to_frame("text")))
        top_level_sql = "SELECT text, unnest(json_keys(text)) AS key FROM lines WHERE json_valid(text)"
        second_level_sql = (
            f"SELECT key, unnest([NULL] || coalesce(json_keys(text, '/' || key), [])) AS child FROM ({top_level_sql})"
        )
        found = self._connection.sql(f"SELECT concat_ws('.', key, child) FROM ({second_level_sql})").fetchall()
        return list(dict.fromkeys(path for (path,) in found))

    def find_missing_paths(self, texts: pl.Series, paths: set[str]) -> set[str]:
        """Return the `paths` that occur in none of `texts`, not even with a null value."""
        self._connection.register("lines", ArrowStreamAdapter(texts.to_frame("text")))
        ordered = sorted(paths)
        predicates = [
            " OR ".join(f"json_exists(text, {quote_literal(pointer)})" for pointer in _list_json_pointers(path))
            for path in ordered
        ]
        columns = ", ".join(f"bool_or(CASE WHEN json_valid(text) THEN {predicate} END)" for predicate in predicates)
        found = self._connection.sql(f"SELECT {columns} FROM lines").fetchall()[0]
        return {path for path, exists in zip(ordered, found, strict=True) if not exists}


def find_overnested_rows(texts: pl.Series) -> pl.Series:
    """Return the indices of the `texts` that nest deeper than `MAX_NESTING_DEPTH`."""
    rows = texts.to_frame("text").with_row_index().filter(col("text").str.len_bytes() > 2 * MAX_NESTING_DEPTH)
    rows = rows.filter(
        sum(col("text").str.count_matches(bracket, literal=True) for bracket in "[{") > MAX_NESTING_DEPTH
    )
    if rows.is_empty():
        return rows["index"]
    brackets = col("text").str.replace_all(r'"(?:[^"\\]|\\.)*"|[^\[\]{}"]+', "").str.split("")
    depth = brackets.list.eval(pl.when(pl.element().is_in(["[", "{"])).then(1).otherwise(-1).cum_sum()).list.max()
    return rows.filter(depth > MAX_NESTING_DEPTH)["index"]


def _build_coalesce_sql(expressions: list[str]) -> str:
    """Return SQL for the first non-null value of the SQL `expressions`."""
    return expressions[0] if len(expressions) == 1 else f"coalesce({', '.join(expressions)})"


def _build_join_sql(parts: list[str], is_key: bool) -> str:
    """Return SQL that joins the SQL expressions `parts` with "/". With several parts, an empty one makes it NULL.

    If `is_key` is true, "/" is escaped in all parts but the last, so that different parts give different keys.
    """
    if len(parts) == 1:
        return parts[0]
    *leading, last = (f"nullif({part}, '')" for part in parts)
    if is_key:
        leading = [f"replace(replace(replace({part}, '%25', '%2525'), '%2F', '%252F'), '/', '%2F')" for part in leading]
    return " || '/' || ".join([*leading, last])


def _list_key_sequences(path: str) -> list[list[str]]:
    """Return the interpretations of `path` as nested JSON keys, by precedence: "a.b" gives [["a.b"], ["a", "b"]]."""
    return [[path], path.split(".")] if "." in path else [[path]]


def _get_search_token(key: str) -> str:
    """Return a substring that occurs in every JSON text that has `key`.

    It is the quoted key. For a dotted key it starts one character before the last dot, which makes the search faster.
    """
    return f'"{key}"'[max(0, key.rfind(".") - 1) :]


def _build_json_pointer(parts: list[str]) -> str:
    """Return the RFC 6901 JSON pointer for the nested keys `parts`."""
    return "".join("/" + part.replace("~", "~0").replace("/", "~1") for part in parts)


def _list_json_pointers(path: str) -> list[str]:
    """Return a JSON pointer for each interpretation of the dotted `path`, in order of precedence."""
    return [_build_json_pointer(parts) for parts in _list_key_sequences(path)]
