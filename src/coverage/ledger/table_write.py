"""The description of one change to a table, and builders for the rows of such changes."""

from dataclasses import dataclass

import polars as pl

from ..columnar.scans import compute_running_sum, is_run_start
from ..core.step import Step
from .frame_codec import encode_frame

# The kinds of a step's side inputs, as stored in `attachments.kind`.
FINDING_ITEMS_ATTACHMENT = "notes"
INPUT_END_ATTACHMENT = "input_end"
RAW_RECORDS_ATTACHMENT = "originals"
WAIVERS_ATTACHMENT = "waivers"


@dataclass(frozen=True)
class TableWrite:
    """An insert, upsert or delete on one table, within one history."""

    table: str
    rows: pl.DataFrame
    """The rows to write, or the keys to delete. They omit the column `history`, which the writer adds."""
    upsert_key: tuple[str, ...] = ()
    """The table's primary key, if a row is to replace a stored row with the same key."""
    is_delete: bool = False


def build_attachment_writes(kind: str, rows: pl.DataFrame, step: Step) -> list[TableWrite]:
    """Returns a list with the write that stores `rows` in `attachments` under `kind`; empty if `rows` is empty.

    An attachment is an input of `step` other than its records, such as waivers, that is needed to reprocess the step.
    """
    if rows.is_empty():
        return []
    attachment = {"known_at": step.first_tick, "kind": kind, "content": encode_frame(rows)}
    return [TableWrite("attachments", pl.DataFrame([attachment]))]


def add_row_numbers(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns `rows`, which must be sorted by `known_at`, with a column `row` that counts from 1 within each tick."""
    return rows.with_columns(row=compute_running_sum(pl.repeat(1, pl.len()), is_run_start("known_at")))
