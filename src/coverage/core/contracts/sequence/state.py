"""The keyed state of `sequence` contracts, and its paged storage. A stream is one subject in one session."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, drop_null_columns, get_column_or_null
from ....policy.contracts.sequence import Sequence
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP
from ...state.keyed_state import KeyedState, build_namespaced_key
from ...step import Step
from .counters import find_nearest_position

# A numbered event; or, without a `number`, a declaration. The column names in this module are stored as JSON keys.
EVENT_COLUMNS = ("known_at", "arrived_at", "record", "occurred_at", "observed_at", "number", "says_first", "says_last")
# A run's columns, with their initial values. A position is a number with the counter's wraparound undone.
INITIAL_RUN_VALUES = {
    "run": MIN_TIMESTAMP,  # the run before it had its highest number at this time
    "began_at": MIN_TIMESTAMP,
    "began_with": MIN_TIMESTAMP,
    "previous_high": MIN_TIMESTAMP,  # the highest number of the run before it
    "paged_below": MIN_TIMESTAMP,  # the end position of the gaps that are stored in pages
}
INITIAL_PROGRESS_VALUES = {
    "low": MAX_TIMESTAMP,
    "high": MIN_TIMESTAMP,
    "high_at": MIN_TIMESTAMP,
    "first": MAX_TIMESTAMP,
    "last": MIN_TIMESTAMP,
    "last_at": MIN_TIMESTAMP,
    "head": MIN_TIMESTAMP,  # the position of the first number that arrived
    "head_at": MIN_TIMESTAMP,
    "tail_at": MIN_TIMESTAMP,
    "shortest_interval": MAX_TIMESTAMP,  # the least time that one number took, in microseconds; with `modulus` only
}
_COLUMNS_BY_PART = {
    "runs": (*INITIAL_RUN_VALUES, *INITIAL_PROGRESS_VALUES),
    "gaps": ("run", "low", "high", "dated", "ambiguous_record"),
    "reset_candidates": (*EVENT_COLUMNS, "position", "role", "is_marked"),
    "log": EVENT_COLUMNS,
}
_JSON_KEY_BY_PART = {"runs": "runs", "gaps": "holes", "reset_candidates": "suspects", "log": "log"}
_STATE_SCHEMA: dict[str, pl.DataType] = {
    "pages": pl.Int64(),
    "series": pl.String(),  # of the stream's scopes, where the migration from format 1 has changed its key
    **{
        _JSON_KEY_BY_PART[part]: pl.List(pl.Struct(dict.fromkeys(names, pl.Int64)))
        for part, names in _COLUMNS_BY_PART.items()
    },
}
_MIN_PAGE_ROWS = 64


@dataclass(frozen=True)
class StreamState:
    """Holds the runs, gaps, reset candidates and event log of several streams, as one frame each.

    A stream is one subject in one session. The `stream` column of each frame is the stream's index.
    """

    runs: pl.DataFrame
    gaps: pl.DataFrame
    """Half-open ranges of unseen positions. An expected one is `dated` with the time of the event that revealed it."""
    reset_candidates: pl.DataFrame
    """The events that may have begun a new run, in order, with the `role` that they have until that is decided."""
    log: pl.DataFrame
    """All events in order, if the policy has retractions."""

    @classmethod
    def concat_states(cls, states: Iterable["StreamState"]) -> Self:
        """Return the rows of all `states`, in order; an empty state if there are none."""
        frames_by_part = {part: [_build_empty_part(part)] for part in _COLUMNS_BY_PART}
        for state in states:
            for part, frames in frames_by_part.items():
                frames.append(getattr(state, part))
        return cls(**{part: concat_frames(frames) for part, frames in frames_by_part.items()})

    def filter_streams(self, streams: pl.Series, exclude: bool = False) -> Self:
        """Return the state of `streams`; with `exclude`, that of all other streams."""
        is_selected = col("stream").is_in(streams.implode()) != exclude
        return replace(self, **{part: rows.filter(is_selected) for part, rows in vars(self).items()})


def _build_empty_part(part: str) -> pl.DataFrame:
    """Return an empty frame with the schema of the `StreamState` field named `part`."""
    return pl.DataFrame(schema={"stream": pl.UInt32} | dict.fromkeys(_COLUMNS_BY_PART[part], pl.Int64))


def build_new_runs(partial_runs: pl.DataFrame, rules: Sequence) -> pl.DataFrame:
    """Return `partial_runs`, which have at least `stream`, with the initial value of each absent or null column."""
    fixed_bounds = {name: bound for name in ("first", "last") if isinstance(bound := getattr(rules, name), int)}
    initial_values = INITIAL_RUN_VALUES | INITIAL_PROGRESS_VALUES | fixed_bounds
    columns = {
        name: get_column_or_null(partial_runs, name, pl.Int64).fill_null(value)
        for name, value in initial_values.items()
    }
    return partial_runs.select("stream", **columns)


def _mark_cold_rows(streams: StreamState, cold_before: int) -> dict[str, pl.DataFrame]:
    """Return each part of `streams` with `is_cold`, which is true for the rows that later steps rarely need."""
    latest_runs = streams.runs.group_by("stream").agg(latest_run=col("run").max())
    is_earlier_run = col("run") < col("latest_run")
    gaps, runs = (rows.join(latest_runs, on="stream") for rows in (streams.gaps, streams.runs))
    return {
        "runs": runs.with_columns(is_cold=is_earlier_run),
        "gaps": gaps.with_columns(is_cold=is_earlier_run | (col("dated") < cold_before).fill_null(True)),
        "reset_candidates": streams.reset_candidates.with_columns(is_cold=False),
        "log": streams.log.with_columns(is_cold=True),
    }


class SequenceStateStore:
    """Loads and saves the keyed state of one step's streams. A stream's number is its index in `keys`.

    Rarely needed (cold) rows are stored in pages under separate keys, so a step's cost does not grow with the history.
    """

    def __init__(self, step: Step, keyed_state: KeyedState, keys: pl.Series, rules: Sequence) -> None:
        self._step, self._keyed_state, self._rules = step, keyed_state, rules
        self._keys = keys.to_frame("key").with_row_index("stream")
        self._loaded_pages = self._keys.clear()
        self.pinned_series = pl.DataFrame(schema={"stream": pl.UInt32, "series": pl.String})
        """After `load_streams`: the streams whose state names the series of their scopes."""

    def load_streams(self, events: pl.DataFrame, complete_streams: pl.Series) -> StreamState:
        """Return the streams' state, with the pages that `events` may affect and all pages of `complete_streams`."""
        states = self._read_states(self._keys)
        self.pinned_series = states.select("stream", "series").drop_nulls()
        self._page_counts = states.select("stream", "pages").filter(col("pages") > 0)
        streams = self._decode_states(states)
        if self._page_counts.is_empty():
            return streams
        streams_requiring_pages = self._find_streams_requiring_pages(events, streams.runs)
        requires_pages = col("stream").is_in(pl.concat([streams_requiring_pages, complete_streams]).implode())
        requested, self._page_counts = (
            self._page_counts.filter(requires_pages),
            self._page_counts.filter(~requires_pages),
        )
        if requested.is_empty():
            return streams
        pages = requested.select("stream", page=pl.int_ranges("pages")).explode("page")
        self._loaded_pages = self._build_page_keys(pages)
        merged = StreamState.concat_states([self._decode_states(self._read_states(self._loaded_pages)), streams])
        is_loaded = col("stream").is_in(requested["stream"].implode())
        paged_below = pl.when(is_loaded).then(MIN_TIMESTAMP).otherwise("paged_below")
        return replace(merged, runs=merged.runs.with_columns(paged_below=paged_below))

    def _find_streams_requiring_pages(self, events: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
        """Return the paged streams with one of `events` that may belong to a paged gap or to an earlier run."""
        latest_runs = runs.sort("run").unique("stream", keep="last").join(self._page_counts, on="stream", how="semi")
        events = events.select("stream", "number", "occurred_at").join(
            latest_runs.select("stream", "high", "paged_below", "began_at"), on="stream"
        )
        is_paged = find_nearest_position(col("number"), col("high"), self._rules.modulus) < col("paged_below")
        return events.filter(is_paged | (col("occurred_at") < col("began_at")))["stream"]

    def save_streams(self, streams: StreamState, cold_before: int) -> None:
        """Write `streams` to the keyed state. A gap dated before the timestamp `cold_before` may move to a page."""
        parts = _mark_cold_rows(streams, cold_before)
        cold_counts = pl.concat(rows.filter("is_cold")["stream"] for rows in parts.values()).value_counts()
        new_pages = cold_counts.filter(col("count") >= _MIN_PAGE_ROWS).join(self._page_counts, on="stream", how="left")
        new_pages = new_pages.select("stream", page=col("pages").fill_null(0))
        is_paged = col("is_cold") & col("stream").is_in(new_pages["stream"].implode())
        paged = {part: rows.filter(is_paged) for part, rows in parts.items()}
        inline = {part: rows.filter(~is_paged) for part, rows in parts.items()}
        paged_ends = paged["gaps"].group_by("stream", "run").agg(paged_end=col("high").max())
        inline["runs"] = (
            inline["runs"]
            .join(paged_ends, on=["stream", "run"], how="left")
            .with_columns(paged_below=pl.max_horizontal("paged_below", "paged_end"))
        )
        page_counts = concat_frames([self._page_counts, new_pages.select("stream", pages=col("page") + 1)])
        roots = self._keys.join(page_counts.unique("stream", keep="last"), on="stream", how="left")
        roots = roots.join(self.pinned_series, on="stream", how="left")
        root_states = self._encode_states(roots, inline).filter(col("runs").is_not_null())
        page_states = self._encode_states(self._build_page_keys(new_pages), paged)
        states = concat_frames([root_states, page_states]).with_columns(wake=pl.lit(None, pl.Int64))
        replaced_keys = pl.concat([self._keys["key"], self._loaded_pages["key"], states["key"]])
        self._keyed_state.put_rows(self._step, states, _STATE_SCHEMA, replaced_keys)

    def _build_page_keys(self, pages: pl.DataFrame) -> pl.DataFrame:
        """Return the `stream` and the keyed state `key` of each row (stream, page) of `pages`."""
        keys = pages.with_columns(self._keys["key"].gather(pages["stream"]))
        return keys.select("stream", key=build_namespaced_key(col("page"), col("key")))

    def _read_states(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Return `keys` joined with their rows of keyed state, omitting the keys that have none."""
        return keys.join(
            self._keyed_state.get_rows(self._step, keys["key"], _STATE_SCHEMA), on="key", maintain_order="left"
        )

    def _decode_states(self, states: pl.DataFrame) -> StreamState:
        """Convert `states`, which are rows of keyed state with a list column for each part, to a `StreamState`."""
        parts = {
            part: states.select("stream", json_key).drop_nulls().explode(json_key).unnest(json_key)
            for part, json_key in _JSON_KEY_BY_PART.items()
        }
        return StreamState(**parts | {"runs": build_new_runs(parts["runs"], self._rules)})

    def _encode_states(self, keys: pl.DataFrame, parts: dict[str, pl.DataFrame]) -> pl.DataFrame:
        """Return `keys` with a list column for each of `parts`. Initial values and null fields are omitted."""
        non_initial_values = (
            pl.when(col(name) != value).then(name)
            for name, value in (INITIAL_RUN_VALUES | INITIAL_PROGRESS_VALUES).items()
        )
        for part, rows in (parts | {"runs": parts["runs"].with_columns(non_initial_values)}).items():
            fields = drop_null_columns(rows[list(_COLUMNS_BY_PART[part])]).columns or [
                "run" if "run" in rows else "record"
            ]
            lists = rows.group_by("stream").agg(pl.struct(fields).alias(_JSON_KEY_BY_PART[part]))
            keys = keys.join(lists, on="stream", how="left")
        return keys
