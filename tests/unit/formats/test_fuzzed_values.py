"""Property tests of timestamps, durations, SQL, scope ids and cursors, against independent references."""

import json
import operator
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import unquote
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from coverage_engine import UsageError
from coverage_engine.formats.field_reader import FieldReader, FieldSpec
from coverage_engine.formats.json_extraction import ExtractionSpec
from coverage_engine.policy.inputs import TimestampOptions
from coverage_engine.policy.types import SqlExpression
from coverage_engine.query.pagination import CursorInt, CursorText, decode_cursor, encode_cursor
from coverage_engine.query.scope_ids import add_scope_id
from coverage_engine.timestamps import format_duration, parse_duration

more_examples = settings(max_examples=4 * settings().max_examples)
EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
DATETIMES = st.datetimes(datetime(1900, 1, 2), datetime(2099, 12, 30))  # noqa: DTZ001
OFFSETS = st.integers(-14 * 4, 14 * 4).map(lambda quarters: timezone(timedelta(minutes=15 * quarters)))
DATE_FORMATS = [
    "%Y-%m-%dT",
    "%Y-%m-%d ",
    "%Y/%m/%d ",
    "%d.%m.%Y ",
    "%d/%m/%Y ",
    "%a, %d %b %Y ",
    "%B %d, %Y ",
    "%d-%b-%Y ",
]
TIME_FORMATS = ["%H:%M:%S.%f", "%H:%M:%S", "%H:%M", "%I:%M:%S %p"]
STRFTIME_FORMATS = st.sampled_from(
    [*(date + clock for date in DATE_FORMATS for clock in TIME_FORMATS), "%Y%m%dT%H%M%S"]
)


def read_field(records, spec, **options):
    """Return the value of the field `spec` in each of `records`, or "refused" where a check fails."""
    reader = FieldReader({"it": spec}, TimestampOptions(**options), "[input]", 1 << 20)
    values = reader.read_fields(pl.DataFrame({"text": records, "file": "f"}))
    is_invalid = pl.any_horizontal(False, *(predicate for predicate, _ in values.field_checks["it"]))
    rows = values.frame.with_columns(wrong=is_invalid).iter_rows(named=True)
    return ["refused" if row["wrong"] else row.get("it") for row in rows]


def parse_timestamp_texts(texts, **options):
    records = pl.DataFrame({"t": texts}).select(pl.struct("t").struct.json_encode()).to_series()
    return read_field(records, FieldSpec("t", ExtractionSpec([["t"]], "input", "time"), "time"), **options)


def to_epoch_microseconds(value):
    return (value - EPOCH) // MICROSECOND


@given(st.lists(st.tuples(DATETIMES, OFFSETS, STRFTIME_FORMATS), min_size=1, max_size=40))
def test_timestamp_with_offset_matches_strptime(cases):
    texts = [(value.replace(tzinfo=offset).strftime(layout + "%z"), layout) for value, offset, layout in cases]
    expected = [to_epoch_microseconds(datetime.strptime(text, layout + "%z")) for text, layout in texts]  # noqa: DTZ007
    assert parse_timestamp_texts([text for text, _ in texts], date_order="dmy") == expected


DST_NIGHTS = st.builds(
    datetime, st.integers(1990, 2036), st.sampled_from([3, 4, 10, 11]), st.integers(1, 30), st.integers(0, 3)
)


@given(st.sampled_from(["Europe/Stockholm", "America/New_York", "Australia/Lord_Howe"]), DST_NIGHTS, STRFTIME_FORMATS)
def test_local_timestamp_matches_zoneinfo(zone, night, layout):
    local_times = [night + timedelta(days=days, minutes=minutes) for days in range(40) for minutes in (0, 45, 105)]
    folds = [
        {to_epoch_microseconds(local_time.replace(tzinfo=ZoneInfo(zone), fold=fold)) for fold in (0, 1)}
        for local_time in local_times
    ]
    expected = [timestamps.pop() if len(timestamps) == 1 else "refused" for timestamps in folds]
    assert (
        parse_timestamp_texts([value.strftime(layout) for value in local_times], timezone=zone, date_order="dmy")
        == expected
    )


@given(st.lists(st.tuples(st.integers(10**9, 4 * 10**9), st.integers(0, 10**9 - 1), st.integers(0, 3)), min_size=1))
def test_epoch_unit_is_inferred_from_magnitude(cases):
    texts = [f"{seconds}{f'{nanos:09}'[: 3 * unit]}" for seconds, nanos, unit in cases]
    expected = [int(text[:16].ljust(16, "0")) for text in texts]
    assert parse_timestamp_texts(texts) == expected


@st.composite
def generate_mistyped_timestamp(draw):
    text = list(
        draw(st.sampled_from(["2026-03-11T13:05:09.123Z", "2024-02-29T23:59:59+01:00", "2026-12-31 00:00:00Z"]))
    )
    for _ in range(draw(st.integers(1, 2))):
        text[draw(st.integers(0, len(text) - 1))] = draw(st.sampled_from([*"0123469-+:.,/ TZ٣", "", "00"]))
    return "".join(text)


@more_examples
@given(st.lists(generate_mistyped_timestamp(), min_size=20, max_size=40))
def test_mistyped_timestamp_parses_identically_in_duckdb_polars_and_python(texts):
    """Padding bypasses the RFC 3339 parser in DuckDB."""
    unpadded, padded = parse_timestamp_texts(texts), parse_timestamp_texts([f"  {text}  " for text in texts])
    assert dict(zip(texts, unpadded, strict=True)) == dict(zip(texts, padded, strict=True))
    for text, timestamp in zip(texts, unpadded, strict=True):
        with suppress(ValueError, TypeError):
            expected = to_epoch_microseconds(datetime.fromisoformat(text))
            assert timestamp in ("refused", expected) or not 100 < int(text[:4]) < 9000 or "." in text[:17], text


def test_five_digit_year_is_refused():
    assert parse_timestamp_texts(["20026-03-11T13:05:09.13Z"]) == ["refused"]


UNITS = {"w": "weeks", "d": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "milliseconds"}


@more_examples
@given(st.dictionaries(st.sampled_from(list(UNITS)), st.integers(0, 999), min_size=1), st.sampled_from(["", " "]))
def test_duration_parses_to_sum_of_parts(parts, space):
    duration = parse_duration(space.join(f"{count}{space}{unit}" for unit, count in parts.items()))
    assert duration == timedelta(**{UNITS[unit]: count for unit, count in parts.items()}) // MICROSECOND
    assert parse_duration(format_duration(duration)) == duration


@more_examples
@given(st.integers(0, 99), st.sampled_from([*".,-e/xM", "mo", "sec"]), st.integers(0, 99), st.sampled_from(list(UNITS)))
def test_duration_with_invalid_characters_is_refused(before, junk, after, unit):
    with pytest.raises(ValueError, match="is no duration"):
        parse_duration(f"{before}{junk}{after}{unit}")


# A term is its SQL and a Python function of a record that evaluates it. The numbers are such that doubles are exact.
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
COMPARISON_OPERATORS = {"<": operator.lt, "=": operator.eq, ">=": operator.ge, "<>": operator.ne}
PATHS = st.sampled_from(
    [("a", lambda r: r["a"]), ("data.b", lambda r: r["data"]["b"]), ('"it\'s ""c"""', lambda r: r['it\'s "c"'])]
)
LITERALS = st.sampled_from([-3, 0, 2, 10, 2.5, -0.5, 1e1]).map(lambda n: (f"({n})", lambda _: n))


def build_binary_terms(operators, left, right):
    def combine_terms(sign, left_term, right_term):
        return f"({left_term[0]} {sign} {right_term[0]})", lambda r: operators[sign](left_term[1](r), right_term[1](r))

    return st.builds(combine_terms, st.sampled_from(list(operators)), left, right)


SUMS = st.recursive(
    build_binary_terms(ARITHMETIC, PATHS, PATHS | LITERALS),
    lambda s: build_binary_terms(ARITHMETIC, s, s),
    max_leaves=3,
)
STRING_LITERALS = st.sampled_from(["10", "9", "it's", "a"]).map(
    lambda w: ("'" + w.replace("'", "''") + "'", lambda _: w)
)
NUMBERS = st.sampled_from([("1e1", lambda _: 10), ("-2", lambda _: -2), ("2::DOUBLE", lambda _: 2)]) | LITERALS
COMPARISONS = st.one_of(
    build_binary_terms(COMPARISON_OPERATORS, PATHS | SUMS, NUMBERS | SUMS),
    build_binary_terms(COMPARISON_OPERATORS, NUMBERS, PATHS),
    build_binary_terms(
        COMPARISON_OPERATORS, PATHS.map(lambda path: (path[0], lambda r: str(path[1](r)))), STRING_LITERALS
    ),
    PATHS.map(lambda path: (f"{path[0]} BETWEEN 2 AND 10", lambda r: 2 <= path[1](r) <= 10)),
    PATHS.map(lambda path: (f"{path[0]} IN (2, 10)", lambda r: path[1](r) in (2, 10))),
    PATHS.map(lambda path: (f"coalesce({path[0]}, 0) > 3", lambda r: path[1](r) > 3)),
    PATHS.map(lambda path: (f"greatest({path[0]}, 3) > 9", lambda r: path[1](r) > 9)),
)
PREDICATES = st.recursive(
    COMPARISONS, lambda t: build_binary_terms({"AND": operator.and_, "OR": operator.or_}, t, t), max_leaves=3
)
AMOUNTS = st.sampled_from([-3, 0, 2, 9, 10, 2.5, 100])
RECORDS = st.fixed_dictionaries({"a": AMOUNTS, "data": st.fixed_dictionaries({"b": AMOUNTS}), 'it\'s "c"': AMOUNTS})


def evaluate_predicate(sql, records):
    return read_field(
        list(map(json.dumps, records)),
        FieldSpec("where", ExtractionSpec([SqlExpression(sql=sql)], "where", "predicate"), kind=None),
    )


@more_examples
@given(PREDICATES, st.lists(RECORDS, min_size=5, max_size=10))
def test_sql_predicate_matches_python_evaluation(term, records):
    sql, evaluate_in_python = term
    assert evaluate_predicate(sql, records) == [evaluate_in_python(record) for record in records], sql


TOKENS = """a data.b ( ) ( ) , ; ' " -- /* * ? $1 1 'x' = + :: INT [ ] { } : . -> lambda x AND NOT IN NULL SELECT FROM
    count( sum( random() COLUMNS( OVER () AS CASE WHEN THEN END #1 UNION unnest( DEFAULT"""


@more_examples
@given(st.lists(st.sampled_from(TOKENS.split()), min_size=1, max_size=5))
def test_arbitrary_sql_runs_or_error_names_config_path(tokens):
    try:
        assert len(evaluate_predicate(" ".join(tokens), [{"a": 1}, {"a": "x"}, {}])) == 3
    except UsageError as error:
        assert str(error).startswith("where: ")


NAMES = st.none() | st.text(alphabet="a/%2F5 é", min_size=1, max_size=6)


@more_examples
@given(st.tuples(NAMES, NAMES, NAMES), st.integers(-(10**10), 10**10))
def test_scope_id_round_trips(names, window):
    scope = pl.DataFrame([names], dict.fromkeys(("tenant", "environment", "group"), pl.String), orient="row")
    rows = scope.with_columns(policy_id=pl.lit("p"), policy_version=1, contract=pl.lit("c"), _window=window * 10**6)
    parts = [unquote(part) or None for part in add_scope_id(rows)["scope"][0].split("/")]
    assert parts == ["p", "v1", "c", *names, str(window)]


POSITION = TypeAdapter(tuple[CursorInt, CursorText])


@pytest.mark.long
@more_examples
@given(st.integers(-(10**18), 10**18), st.text(st.characters(codec="utf-8", min_codepoint=1)), st.text(), st.data())
def test_cursor_round_trips_and_corrupt_cursor_is_refused_or_in_range(number, name, junk, data):
    cursor = encode_cursor((number, name))
    assert decode_cursor(cursor, POSITION) == (number, name)
    with suppress(UsageError):
        number, name = decode_cursor(cursor[: data.draw(st.integers(0, len(cursor)))] + junk, POSITION)
        assert abs(number) <= 10**18
        assert "\x00" not in name
