"""Applies waivers to scopes. A grant or a revocation starts a new scope version, so a version's waivers are fixed."""

import polars as pl
from polars import col

from ..columnar.frames import concat_frames
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND
from .entries import NAMESPACE_COLUMNS, decode_group_key

WAIVER_REQUEST_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys(("number", "revokes", "low", "high"), pl.Int64()),
    **dict.fromkeys(("contract", *NAMESPACE_COLUMNS, "group", "reason", "author"), pl.String()),
    "subjects": pl.List(pl.String),
}
"""A null matches any value. A request that `revokes` another has only its number, contract, reason and author."""


class ContractWaivers:
    """Tracks the granted and revoked waivers of one contract, and matches them to scopes."""

    def __init__(self, contract: str, subject_is_group: bool) -> None:
        self._contract, self._subject_is_group = contract, subject_is_group
        self._requests = self._waivers = pl.DataFrame()

    def __bool__(self) -> bool:
        """Return whether the contract has any waiver, including a revoked one."""
        return bool(self._waivers.height)

    def add_requests(self, requests: pl.DataFrame) -> None:
        """Add the grants and revocations in `requests` that are for this contract, and rebuild the waiver table.

        `requests` has the columns of `WAIVER_REQUEST_SCHEMA`, and `known_at`.
        """
        if requests.is_empty():
            return
        self._requests = concat_frames([self._requests, requests.filter(col("contract") == self._contract)])
        attribution = pl.format('by {} ("{}")', "author", "reason")
        revocations = self._requests.select(
            number="revokes", revoked_at="known_at", revoked="Corrected by the revocation of a waiver, " + attribution
        )
        grants = self._requests.filter(col("revokes").is_null()).join(revocations, on="number", how="left")
        self._waivers = grants.select(
            "number",
            "subjects",
            "revoked",
            col("low").fill_null(MIN_TIMESTAMP),
            col("high").fill_null(MAX_TIMESTAMP),
            *(col(name).alias(f"only_{name}") for name in (*NAMESPACE_COLUMNS, "group")),
            granted_at="known_at",
            granted="Corrected by a waiver, granted " + attribution,
            revoked_at=col("revoked_at").fill_null(MAX_TIMESTAMP + SECOND),
        )
        if self._subject_is_group:
            per_subject = self._waivers.explode("subjects")
            matching = per_subject.filter((col("only_group") == col("subjects")).fill_null(True))
            self._waivers = matching.with_columns(
                only_group=pl.coalesce("only_group", "subjects"),
                subjects=pl.lit(None, WAIVER_REQUEST_SCHEMA["subjects"]),
            )

    def list_changes_at(self, tick: int) -> pl.DataFrame:
        """Return the waivers that are granted or revoked at `tick`. The columns include low, high and only_group."""
        if not self:
            return self._waivers
        return self._waivers.filter((col("granted_at") == tick) | (col("revoked_at") == tick))

    def join_scopes(self, scopes: pl.DataFrame, waivers: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return `scopes` joined with the `waivers` (default: all) that match the group key in their `series`."""
        waivers = self._waivers if waivers is None else waivers
        decoded, has_group = scopes.with_columns(decode_group_key()), col("only_group").is_not_null()
        by_group = decoded.join(waivers.filter(has_group), left_on="group", right_on="only_group")
        pairs = concat_frames([by_group, decoded.join(waivers.filter(~has_group).drop("only_group"), how="cross")])
        return pairs.filter((col(f"only_{name}") == col(name)).fill_null(True) for name in NAMESPACE_COLUMNS)

    def _join_overlapping_waivers(self, versions: pl.DataFrame) -> pl.DataFrame:
        """Return `versions`, with their index as `row`, joined with the waivers that overlap their time range."""
        pairs = self.join_scopes(
            versions.select("series", "window_start", "deadline", "since", "until").with_row_index("row")
        )
        return pairs.filter(col("low") <= col("deadline"), (col("high") > col("window_start")).fill_null(True))

    def split_scope_versions(self, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the scope `versions`, split at each tick at which an overlapping waiver is granted or revoked.

        The column `waiver` of a new version has the text that describes the grant or the revocation.
        """
        pairs = self._join_overlapping_waivers(versions)
        changes = concat_frames(
            pairs.select("row", "number", "since", "until", tick=f"{action}_at", waiver=action)
            for action in ("granted", "revoked")
        ).filter(col("tick").is_between("since", "until", closed="left"))
        changes = changes.sort("number", maintain_order=True).unique(["row", "tick"], keep="last")
        new_versions = versions[changes["row"]].with_columns(changes["waiver"], since=changes["tick"])
        return concat_frames([versions, new_versions]).sort("scope", "since", maintain_order=True)

    def list_active_waivers(self, versions: pl.DataFrame) -> pl.DataFrame:
        """Return the waivers that are granted, and not revoked, at the start of each of the scope `versions`.

        Columns: version, subject (null for all subjects), and the half-open time range from low to high.
        """
        if not self:
            return pl.DataFrame(schema={"version": pl.UInt32, "subject": pl.String, "low": pl.Int64, "high": pl.Int64})
        active = self._join_overlapping_waivers(versions).filter(
            col("since").is_between("granted_at", "revoked_at", closed="left")
        )
        waived = active.select("low", "high", version=versions["version"].gather(active["row"]), subject="subjects")
        return waived.explode("subject").select("version", "subject", "low", "high").unique()
