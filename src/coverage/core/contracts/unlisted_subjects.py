"""Reports the subjects that send events and are not on a roster."""

import polars as pl
from polars import col

from ...columnar.frames import get_column_or_null
from ..entries import NAMESPACE_COLUMNS, SCOPE_COLUMNS, SEPARATOR, Role, decode_group_key, has_role
from ..findings.items import build_empty_finding_items, build_finding_items
from ..state.keyed_state import KeyedState, build_namespaced_key
from ..step import Step
from ..windows import TumblingWindows
from .roster_amendments import get_file_rows

_REPORTED_SUBJECT_SCHEMA: dict[str, pl.DataType] = {"known_at": pl.Int64()}


def find_unlisted_events(
    entries: pl.DataFrame, ranges: pl.DataFrame, windows: TumblingWindows, margin: int
) -> pl.DataFrame:
    """Return the events among `entries` whose window is more than `margin` microseconds from all of their ranges.

    `ranges` has the columns series, low and high.
    """
    if entries.is_empty():
        return entries
    first_window, last_window = entries.select(first=col("window").min(), last=col("window").max()).row(0)
    always_listed = ranges.filter(col("low") <= first_window, col("high") > last_window)["series"]
    events = entries.filter(~col("series").is_in(always_listed.implode()), has_role(Role.EVENT))
    if events.is_empty():
        return events
    overlaps = (col("low") < windows.get_end(col("window")) + margin) & (col("high") > col("window") - margin)
    listed_scopes = events.select(SCOPE_COLUMNS).unique().join(ranges, on="series").filter(overlaps)
    return events.join(listed_scopes, on=SCOPE_COLUMNS, how="anti", maintain_order="left")


def report_unlisted_subjects(
    step: Step, events: pl.DataFrame, subject: pl.Expr, population: pl.DataFrame, keyed_state: KeyedState
) -> pl.DataFrame:
    """Return an `unexpected_subject` finding item for the first of `events` of each `subject` that is not yet reported.

    `keyed_state` records the reported subjects. `population` is the roster, which is searched for near misses.
    """
    if events.is_empty():
        return build_empty_finding_items()
    first_events = events.select(*SCOPE_COLUMNS, "known_at", "record", subject=subject).unique(
        ["series", "subject"], keep="first", maintain_order=True
    )
    keyed = first_events.with_columns(key=build_namespaced_key(f"unlisted{SEPARATOR}" + col("subject"), col("series")))
    unreported = keyed.join(keyed_state.get_rows(step, keyed["key"], _REPORTED_SUBJECT_SCHEMA), on="key", how="anti")
    if unreported.is_empty():
        return build_empty_finding_items()
    keyed_state.put_rows(step, unreported.with_columns(wake=pl.lit(None, pl.Int64)), _REPORTED_SUBJECT_SCHEMA)
    message = pl.format('The subject "{}" is not on the roster for this window.', "subject")
    return append_similar_subject_hints(build_finding_items(unreported, "unexpected_subject", message), population)


def append_similar_subject_hints(finding_items: pl.DataFrame, population: pl.DataFrame) -> pl.DataFrame:
    """Return `finding_items`, with a hint in the message of each unexpected subject that has a near miss.

    A near miss is a row of `population` that differs only in letter case, tenant or environment.
    """
    if finding_items.is_empty():
        return finding_items
    file_rows, lowercase = get_file_rows(population), col("subject").str.to_lowercase().alias("lowercase")
    roster_rows = file_rows.with_columns(
        get_column_or_null(file_rows, name).fill_null("") for name in NAMESPACE_COLUMNS
    ).select(lowercase, col("subject", *NAMESPACE_COLUMNS).name.prefix("listed_"))
    subjects = finding_items.select("series", "subject", lowercase, *decode_group_key()[:2]).unique()
    differences = [
        pl.when(col("subject") != col("listed_subject")).then(pl.lit("letter case")),
        *map(_describe_difference, NAMESPACE_COLUMNS),
    ]
    closest = (
        subjects.join(roster_rows, on="lowercase")
        .with_columns(differences=pl.concat_list(differences).list.drop_nulls())
        .sort(col("differences").list.len(), "listed_subject", "listed_tenant", "listed_environment")
        .unique(["series", "subject"], keep="first")
        .filter(col("differences").list.len() > 0)
    )
    hint = pl.format(
        ' The roster has "{}", which differs only in {}.', "listed_subject", col("differences").list.join(" and ")
    )
    hinted = finding_items.join(closest.select("series", "subject", hint=hint), on=["series", "subject"], how="left")
    suffix = pl.when(col("kind") == "unexpected_subject").then("hint").fill_null("")
    return hinted.with_columns(col("message") + suffix).drop("hint")


def _describe_difference(name: str) -> pl.Expr:
    """Return a text with the roster's and the event's value of the column `name`, or null if they are equal."""

    def quote_value(column: str) -> pl.Expr:
        """Return the value of `column` in double quotes, or the text "none" if it is empty."""
        return pl.when(col(column) == "").then(pl.lit("none")).otherwise(pl.format('"{}"', column))

    description = pl.format(
        f"{name} ({{}} in the roster, {{}} in the event)", quote_value(f"listed_{name}"), quote_value(name)
    )
    return pl.when(col(name) != col(f"listed_{name}")).then(description)
