"""Assigns events to batches by their subject, for a `population` contract without `group_by`."""

import polars as pl
from polars import col

from ....columnar.frames import concat_frames, get_column_or_null
from ....timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, ceil_to_tick, format_duration
from ...entries import Role, has_role
from ...findings.items import build_finding_items
from ...state.keyed_state import KeyedState
from ...step import Step
from ..interfaces import FrameWithFindings
from ..outcomes import OutcomeMapping
from .declarations import get_batch_name, get_declaration_sort_key

_SUBJECT_STATE_SCHEMA = {
    "series": pl.String(),
    "role": pl.UInt8(),
    **dict.fromkeys(("known_at", "record", "occurred_at", "observed_at", "arrived_at"), pl.Int64()),
    **OutcomeMapping.COLUMNS,
}
"""A row of a subject's keyed state: one of its `MEMBER` entries, or one of its pending events."""


def assign_batches_by_subject(
    step: Step,
    declarations: pl.DataFrame | None,
    events: pl.DataFrame | None,
    keyed_state: KeyedState,
    allowed_lateness: int,
    single_batch: str | None,
    has_retractions: bool,
) -> FrameWithFindings:
    """Return the entries of `events`, each in the latest batch that has listed its subject.

    `declarations` has the declaration and member entries of `step`. The `series` of `events` is their subject's key.
    An event that no batch lists goes to the group key `single_batch`, if that is not None. Else it is buffered in
    `keyed_state` until a batch lists it, and is reported after `allowed_lateness` (microseconds). With
    `has_retractions` earlier memberships are kept too, since a retraction goes to the batch of its event.
    """
    new_members = _select_members(declarations)
    empty_rows = pl.DataFrame(schema=_SUBJECT_STATE_SCHEMA | {"key": pl.String()})
    keyed_events = None if events is None else events.with_columns(key="series")
    new_rows = concat_frames([empty_rows, new_members, keyed_events])
    rows = concat_frames([keyed_state.get_rows(step, new_rows["key"], _SUBJECT_STATE_SCHEMA), new_rows])
    rows = rows.with_columns(get_column_or_null(rows, name, dtype) for name, dtype in _SUBJECT_STATE_SCHEMA.items())
    rows = rows.select("key", *_SUBJECT_STATE_SCHEMA)

    memberships = _select_effective_memberships(rows.filter(has_role(Role.MEMBER)))
    first_listed = memberships.group_by("key").agg(listed_at=col("known_at").min())
    pending = rows.filter(~has_role(Role.MEMBER)).join(first_listed, on="key", how="left", maintain_order="left")
    if single_batch is not None:
        pending = pending.with_columns(col("listed_at").fill_null(MIN_TIMESTAMP))
    assigned = _join_batches(pending.filter(col("listed_at").is_not_null()), memberships)
    assigned = assigned.with_columns(col("series").fill_null(pl.lit(single_batch, pl.String)))

    timer = pl.when(has_role(Role.EVENT)).then(ceil_to_tick(col("known_at") + allowed_lateness))
    unlisted = pending.filter(col("listed_at").is_null()).with_columns(wake=pl.when(timer > step.until).then(timer))
    previously_buffered = pending.filter(col("known_at") <= step.after)
    changed_keys = concat_frames([new_members, unlisted, previously_buffered]).select("key")
    retained = memberships if has_retractions else memberships.unique("key", keep="last")
    state_rows = concat_frames([unlisted.clear(), retained.join(changed_keys, on="key", how="semi"), unlisted])
    keyed_state.put_rows(step, state_rows, _SUBJECT_STATE_SCHEMA, changed_keys["key"])

    listed_at = col("listed_at").fill_null(MAX_TIMESTAMP + 1)
    timed_out = pending.filter(timer > step.after, timer <= step.until, timer < listed_at).drop("series")
    timeout = format_duration(allowed_lateness)
    message = pl.format(f'No batch has listed the subject "{{}}" within {timeout}.', "subject")
    return FrameWithFindings(assigned, [build_finding_items(timed_out, "unexpected_subject", message, known_at=timer)])


def _select_members(entries: pl.DataFrame | None) -> pl.DataFrame | None:
    """Return the `MEMBER` entries of `entries` as rows of keyed state, or None if `entries` has no subjects.

    Their `key` encodes the batch's tenant and environment, and the subject, as that of an event does.
    """
    if entries is None or "subject" not in entries:
        return None
    entries = entries.with_columns(get_column_or_null(entries, "occurred_at", pl.Int64))
    declarations = entries.filter(has_role(Role.DECLARATION)).select(
        "series", "edition", occurred_at=get_declaration_sort_key()
    )
    members = entries.filter(has_role(Role.MEMBER)).drop("occurred_at").join(declarations, on=["series", "edition"])
    namespace = col("series").str.strip_suffix(get_batch_name(col("series")))
    return members.select("series", "role", "known_at", "occurred_at", key=namespace + col("subject"), record="edition")


def _select_effective_memberships(members: pl.DataFrame) -> pl.DataFrame:
    """Return the `members` rows that determine their subject's batch, sorted by `key` and `known_at`.

    A row is dropped if a later declaration of the same subject is already known at its `known_at`.
    """
    ranked = members.sort("key", "occurred_at", "record", "series").with_row_index("rank")
    latest = ranked.sort("key", "known_at", "rank").filter(col("rank") == col("rank").cum_max())
    return latest.unique(["key", "known_at"], keep="last", maintain_order=True)


def _join_batches(events: pl.DataFrame, memberships: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with the `series` of the membership in effect at their arrival, or at `listed_at` if later."""
    batch_by_tick = memberships.select("key", "series", assigned_at="known_at").sort("assigned_at")
    return (
        events.with_columns(arrived_at=pl.coalesce("arrived_at", "known_at"))
        .with_columns(
            known_at=pl.max_horizontal("known_at", "listed_at"),
            assigned_at=pl.max_horizontal("arrived_at", "listed_at"),
        )
        .drop("series")
        .sort("assigned_at", maintain_order=True)
        .join_asof(batch_by_tick, on="assigned_at", by="key", check_sortedness=False)
        .sort("known_at", "arrived_at", "record", "role")
    )
