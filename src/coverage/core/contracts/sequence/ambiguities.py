"""Sequence numbers that have two interpretations: their entries, and their findings."""

from enum import IntEnum

import polars as pl
from polars import col

from ...entries import SCOPE_COLUMNS, Role, decode_group_key, has_role
from ...findings.items import build_empty_finding_items, build_finding_items
from ..base import join_version_columns

UNKNOWN_CAUSE = "ambiguous sequence"
# An entry adds `sign` times `ambiguous_count` to the ambiguity of `ambiguous_record`, which is resolved at 0. The count
# is the size of the gap where late numbers can resolve it, and else 1. `after` is the highest number before `number`.
AMBIGUITY_SCHEMA = dict.fromkeys(("ambiguity", "ambiguous_record", "ambiguous_count", "number", "after"), pl.Int64())


class Ambiguity(IntEnum):
    """The reason why a sequence number has two interpretations. The values are stored."""

    RESET_CANDIDATE = 1
    RESTART_OR_WRAP = 2
    WHOLE_CYCLES = 3
    RESTART_OVERTAKES = 4
    PREVIOUS_RUN_RESUMES = 5


_INTERPRETATIONS = {
    Ambiguity.RESET_CANDIDATE: "Either it is a resend, or the counter restarted.",
    Ambiguity.RESTART_OR_WRAP: "Either the counter restarted, or the numbers between were lost as it went on.",
    Ambiguity.WHOLE_CYCLES: "Either the sender paused, or whole cycles of the counter were lost.",
    Ambiguity.RESTART_OVERTAKES: (
        "Either the lower number before it was a resend, or the counter restarted there and the numbers between were"
        " lost."
    ),
    Ambiguity.PREVIOUS_RUN_RESUMES: (
        "Either the numbers between were lost, or the last restart was a resend and the run before it goes on."
    ),
}


def build_ambiguity_findings(version_entries: pl.DataFrame, versions: pl.DataFrame, after: int) -> pl.DataFrame:
    """Return a finding item for each ambiguity that is unresolved at or after its scope's first result.

    Only ticks later than `after` are reported. The arguments are those of `compute_deltas`, where `version_entries` has
    all ambiguity entries of the scopes.
    """
    entries = version_entries.filter(has_role(Role.AMBIGUITY))
    if entries.is_empty():
        return build_empty_finding_items()
    # A record that begins an ambiguous restart was a candidate before, so it has two ambiguities.
    key = ["version", "ambiguous_record", "is_candidate"]
    entries = join_version_columns(entries, versions, "first_due").with_columns(
        is_candidate=col("ambiguity").eq_missing(Ambiguity.RESET_CANDIDATE.value),
        known_at=pl.max_horizontal("known_at", "first_due"),
        delta=col("sign") * col("ambiguous_count"),
    )
    deltas = entries.group_by(*key, "known_at").agg(col("delta").sum()).sort("known_at")
    balance = col("delta").cum_sum().over(key)
    opened = deltas.filter(balance > 0, balance - col("delta") <= 0, col("known_at") > after)
    opened = join_version_columns(opened, versions, *SCOPE_COLUMNS, "since", "until")
    opened = opened.filter(col("known_at").is_between("since", "until", closed="left"))
    described = entries.filter(col("ambiguity").is_not_null(), col("sign") > 0).sort("ambiguity", "after")
    first_described = described.filter(col("known_at") == col("known_at").min().over(key)).unique(key, keep="first")
    message = pl.format(
        'The number {} of "{}" came after {}. {} The verdict is unknown.',
        "number",
        decode_group_key()[-1],
        "after",
        col("ambiguity").replace_strict({kind.value: text for kind, text in _INTERPRETATIONS.items()}),
    )
    opened = opened.join(first_described.select(*key, "ambiguity", "number", "after"), on=key)
    return build_finding_items(opened, "sequence_ambiguous", message, record=col("ambiguous_record"))
