"""The errors that refuse an input as a whole, before anything is written."""

import polars as pl
from polars import col

from ..columnar.frames import concat_frames, get_column_or_null
from ..core.findings.aggregation import format_location
from ..core.records import Disposition
from ..errors import UsageError
from ..policy import Policy
from ..timestamps import format_timestamp


def count_refusal_causes(records: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each cause for which `records` were refused. Columns: cause, count, example."""
    refused = records.filter(col("disposition").is_in([Disposition.INVALID.value, Disposition.CLOCK_SKEW.value]))
    refused = refused.with_columns(get_column_or_null(refused, "reason"))
    example = pl.format("{}: {}", format_location(refused), "reason").first()
    return refused.group_by(cause=col("reason").str.replace_all(r'"[^"]*"', "")).agg(count=pl.len(), example=example)


def build_all_refused_error(causes: list[pl.DataFrame]) -> UsageError:
    """Return the error that names the commonest of `causes`, which are results of `count_refusal_causes`."""
    totals = concat_frames(causes).group_by("cause").agg(col("count").sum(), col("example").first())
    count, example = totals.sort("count", "cause").select("count", "example").row(-1)
    return UsageError(
        f"Every record was refused ({totals['count'].sum():,}). The commonest cause ({count:,}) is as in {example}."
    )


def build_sealed_error(policy: Policy) -> UsageError:
    """Return the error for new input to the history of `policy` after `--final` has sealed it."""
    return UsageError(
        f"The history {policy.label} was sealed by --final, so it takes no new input and no edited population file. "
        "Raise the policy's `version` or name another --ledger, and replay all of the input."
    )


def build_no_start_error() -> UsageError:
    """Return the error for a new history that has neither `--from` nor a record with a valid timestamp."""
    return UsageError("The input has no record to start a history from. --from TIME starts one without.")


def build_early_until_error(start: int) -> UsageError:
    """Return the error for an `--until` that precedes the history's `start` (microseconds)."""
    return UsageError(f"--until is before the history would start, at {format_timestamp(start)}.")
