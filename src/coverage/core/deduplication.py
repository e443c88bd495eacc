"""Classifies records as new, duplicate or colliding, and matches retractions with the records that they retract."""

import secrets
from dataclasses import dataclass

import numpy as np
import polars as pl
from polars import col

from ..columnar.frames import concat_frames, get_column_or_null
from ..columnar.sorted_runs import Keys, SortedRuns, evaluate_keys
from ..policy import Policy
from ..timestamps import MIN_TIMESTAMP
from .records import Disposition, list_content_columns, list_occurrence_keys
from .state.backend import StateBackend
from .step import Shard, Step

_IDENTITY_COLUMNS = ["source", "id"]


@dataclass(frozen=True)
class DeduplicationResult:
    """The output of deduplicating one step: its classified records, and its duplicates and collisions."""

    records: pl.DataFrame
    """The step's records with their dispositions, and a copy of each retracted one, in order of `known_at`."""
    repeats: pl.DataFrame
    """The duplicates and collisions. Columns: record, disposition, first (the record that a collision is with)."""


def get_identity_shard_key(policy: Policy, records: pl.DataFrame) -> pl.Expr:
    """Return an expression for the key that assigns `records` with the same identity to the same shard.

    It is constant if `policy` has retractions, so that a retraction and its target are on one shard.
    """
    if policy.has_retractions:
        return pl.lit(0)
    return pl.coalesce(get_column_or_null(records, "id"), get_column_or_null(records, "digest").cast(pl.String))


class Deduplicator:
    """Deduplicates one shard's records against a cache of an identity hash and a content hash for each record.

    The hashes are seeded per process and never stored. A duplicate must match both (128 bits). A collision or a
    retraction is confirmed against the stored record.
    """

    def __init__(self, policy: Policy, backend: StateBackend, shard: Shard, clock: int) -> None:
        self._policy, self._backend, self._shard = policy, backend, shard
        self._horizon = policy.policy.identity_horizon
        self._seed = secrets.randbits(48)
        self._hash_cache = SortedRuns("key")  # by identity: content, record
        self._retractions = SortedRuns()  # by retracted identity: record
        self._uncommitted: dict[int, pl.DataFrame] = {}
        self._loaded_steps: dict[int, int] = {}  # evicted steps that were reloaded, with the tick of the reload
        # Evicted records are found by `occurred_at`, which a retraction lacks and which `compare` may let differ.
        comparisons = [input_.compare for input_ in policy.named_inputs.values() if input_.compare]
        self._can_evict = not policy.has_retractions and all("occurred_at" in names for names in comparisons)
        self._evicted_until = clock - self._horizon if self._can_evict else MIN_TIMESTAMP
        self._load_steps(backend.list_steps_after(self._evicted_until))

    def deduplicate_records(self, step: Step, records: pl.DataFrame) -> DeduplicationResult:
        """Classify `records` as accepted, duplicate or colliding, cache their hashes, and apply retractions.

        `records` are this shard's valid and relevant records of `step`, sorted by record number.
        """
        self._uncommitted = {until: buffered for until, buffered in self._uncommitted.items() if until > step.committed}
        self._evict_expired_hashes(step)
        self._load_original_steps(step, records)
        hashes = self._hash_records(records)
        repeats = self._find_repeats(hashes, records)
        rows = records["record"].search_sorted(repeats["record"])
        records = records.with_columns(records["disposition"].clone().scatter(rows, repeats["disposition"]))
        self._uncommitted[step.until] = records
        self._cache_hashes(records, hashes, step.until)
        retracted = self._find_retracted_records(step, records, hashes)
        if retracted is not None:
            records = concat_frames([records, retracted]).sort("known_at", maintain_order=True)
        return DeduplicationResult(records, repeats)

    def _hash_columns(self, records: pl.DataFrame, names: list[str], salt: str) -> pl.Expr:
        """Return a hash of the columns `names`, which is the same for a null value and an omitted column."""
        combined_hash = pl.lit(0, pl.UInt64)
        for name in (name for name in names if name in records):
            value = get_column_or_null(records, name)
            column_hash = value.hash(hash((self._seed, salt, name)) % 2**63)
            combined_hash ^= (
                pl.when(value.is_not_null()).then(column_hash).otherwise(0)
                if records[name].has_nulls()
                else column_hash
            )
        return combined_hash

    def _mask_ignored_source(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return `records` with an empty `source` for the inputs whose identity does not include it."""
        names = [name for name, input_ in self._policy.named_inputs.items() if not input_.identity_includes_source]
        if not names or "source" not in records:
            return records
        ignores_source = get_column_or_null(records, "input").is_in(names).fill_null(True)
        return records.with_columns(source=pl.when(ignores_source).then(pl.lit("", pl.Categorical)).otherwise("source"))

    def _hash_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return the hashes of `records`, in the columns record, key (identity hash) and content (content hash)."""
        records = self._mask_ignored_source(records)
        content_columns = list_content_columns(records)
        content = self._hash_columns(records, content_columns, "content")
        for name, input_ in self._policy.named_inputs.items():
            if compared := self._policy.get_compared_columns(input_):
                compared_hash = self._hash_columns(
                    records, list(dict.fromkeys([*_IDENTITY_COLUMNS, *compared])), "content"
                )
                is_from_input = get_column_or_null(records, "input").fill_null(name) == name
                content = pl.when(is_from_input).then(compared_hash).otherwise(content)
        key = self._hash_columns(records, _IDENTITY_COLUMNS, "key")
        if "digest" in records:
            all_columns, has_no_id = [*content_columns, "digest"], col("digest").is_not_null()
            key = pl.when(has_no_id).then(self._hash_columns(records, all_columns, "key")).otherwise(key)
            content = pl.when(has_no_id).then(self._hash_columns(records, all_columns, "content")).otherwise(content)
        return records.select("record", key=key, content=content)

    def _cache_hashes(self, records: pl.DataFrame, hashes: pl.DataFrame, timestamp: int) -> None:
        """Cache the `hashes` of the non-duplicate `records`. `timestamp` determines when they are evicted."""
        new = hashes.filter(records["disposition"] != Disposition.DUPLICATE)
        self._hash_cache.add_rows(new["key"].to_numpy(), new["record", "content"], timestamp)
        if "retracts" in records:
            retractions = _select_retractions(records)
            self._retractions.add_rows(self._get_retracted_keys(retractions), retractions.select("record"))

    def _get_retracted_keys(self, retractions: pl.DataFrame) -> Keys:
        """Return the identity hash of the record that each of `retractions` names."""
        identities = self._mask_ignored_source(retractions).select("source", id="retracts")
        return evaluate_keys(identities, self._hash_columns(identities, _IDENTITY_COLUMNS, "key"))

    def _load_steps(self, steps: list[int], min_timestamp: int = MIN_TIMESTAMP) -> None:
        """Read this shard's records of the committed `steps` from the backend, and cache their hashes.

        For eviction, the hashes get the later of their step's last tick and `min_timestamp`.
        """
        for last_step, evidence in self._backend.read_evidence(steps):
            records = evidence.filter(col("disposition") <= Disposition.COLLISION)
            records = self._shard.filter_rows(records, get_identity_shard_key(self._policy, records))
            if records.height:
                self._cache_hashes(records, self._hash_records(records), max(min_timestamp, last_step))

    def _evict_expired_hashes(self, step: Step) -> None:
        """Evict the cached hashes that are committed and older than `identity_horizon`, if the policy allows it."""
        if self._can_evict and (
            evicted_until := self._hash_cache.expire_runs(min(step.after - self._horizon, step.committed))
        ):
            self._evicted_until = max(self._evicted_until, evicted_until)
            self._loaded_steps = {old: since for old, since in self._loaded_steps.items() if since > evicted_until}

    def _load_original_steps(self, step: Step, records: pl.DataFrame) -> None:
        """Reload the hashes of the evicted steps that may contain an earlier copy of one of `records`."""
        old_records = records.select("occurred_at").filter(
            col("occurred_at") <= self._evicted_until + self._policy.policy.max_clock_skew
        )
        candidate_steps = (
            self._backend.list_steps_by_event_time(list_occurrence_keys(old_records)) if old_records.height else []
        )
        evicted_steps = [
            candidate_step
            for candidate_step in candidate_steps
            if candidate_step <= self._evicted_until and candidate_step not in self._loaded_steps
        ]
        self._load_steps(evicted_steps, min_timestamp=step.until)
        self._loaded_steps |= dict.fromkeys(evicted_steps, step.until)

    def _fetch_records(self, record_numbers: pl.Series) -> pl.DataFrame:
        """Return the records with these `record_numbers`, from the uncommitted steps or from the backend."""
        uncommitted_frames = [
            buffered.filter(col("record").is_in(record_numbers.implode())) for buffered in self._uncommitted.values()
        ]
        for found in uncommitted_frames:
            record_numbers = record_numbers.filter(~record_numbers.is_in(found["record"].implode()))
        return concat_frames(
            [self._backend.get_records(record_numbers) if len(record_numbers) else None, *uncommitted_frames]
        )

    def _find_repeats(self, hashes: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
        """Return the duplicates and collisions among `records`, as `DeduplicationResult.repeats`."""
        keys = np.sort(hashes["key"].to_numpy())
        cached = concat_frames([hashes.clear(), *self._hash_cache.find_keys(keys)])
        repeated_keys = np.concatenate([keys[1:][keys[1:] == keys[:-1]], cached["key"].to_numpy()])
        candidates = concat_frames([cached, hashes.filter(col("key").is_in(pl.Series(repeated_keys).implode()))])
        candidates = candidates.with_columns(has_new_content=pl.struct("key", "content").is_first_distinct())
        is_in_step = col("record") >= records["record"][0]
        duplicates = candidates.filter(is_in_step & ~col("has_new_content"))
        repeats = duplicates.select("record", disposition=Disposition.DUPLICATE, first=None)
        is_conflicting = col("key").is_duplicated() & is_in_step.any().over("key")
        conflicting = candidates.filter("has_new_content").filter(is_conflicting)
        if conflicting.height:
            earlier_records = self._fetch_records(conflicting.filter(~is_in_step)["record"])
            new_records = records.join(conflicting, on="record", how="semi", maintain_order="left")
            repeats = concat_frames([repeats, self._find_collisions(earlier_records, new_records)])
        return repeats.cast({"disposition": pl.UInt8, "first": pl.Int64})

    def _find_collisions(self, earlier_records: pl.DataFrame, new_records: pl.DataFrame) -> pl.DataFrame | None:
        """Return the accepted records that reuse an identity within `identity_horizon` of its first record.

        Columns: record, disposition, first (the number of that first record). None if no accepted record has an `id`.

        The first record of an identity after its horizon has ended starts a new horizon.
        """
        unresolved = self._mask_ignored_source(concat_frames([earlier_records, new_records]))
        if "id" not in unresolved:
            return None
        unresolved = unresolved.filter(col("disposition") == Disposition.ACCEPTED, col("id").is_not_null()).sort(
            "record"
        )
        unresolved, collisions = unresolved.select(*_IDENTITY_COLUMNS, "record", "known_at"), []
        while unresolved.height:
            first_of_identity = col("record", "known_at").first().over(_IDENTITY_COLUMNS).name.prefix("first_")
            unresolved = unresolved.with_columns(first_of_identity)
            is_within_horizon = col("known_at") - col("first_known_at") <= self._horizon
            colliding = unresolved.filter(is_within_horizon & (col("record") != col("first_record")))
            collisions.append(colliding.select("record", disposition=Disposition.COLLISION, first="first_record"))
            unresolved = unresolved.filter(~is_within_horizon)
        return concat_frames(collisions) if collisions else None

    def _find_retracted_records(self, step: Step, records: pl.DataFrame, hashes: pl.DataFrame) -> pl.DataFrame | None:
        """Return a `RETRACTED` copy of each record whose retraction takes effect in `step`, or None."""
        if not len(self._retractions):
            return None
        keys = hashes["key"].to_numpy()
        retracted_keys = self._get_retracted_keys(_select_retractions(records)) if "retracts" in records else keys[:0]
        retractions = concat_frames([*self._retractions.find_keys(keys), *self._retractions.find_keys(retracted_keys)])
        if retractions.is_empty():
            return None
        retractions = self._fetch_records(retractions["record"].unique())
        targets = concat_frames(self._hash_cache.find_keys(self._get_retracted_keys(retractions)))
        if targets.is_empty():
            return None
        earliest = retractions.group_by("source", id="retracts").agg(retracted_at=col("known_at").min())
        return (
            self._fetch_records(targets["record"])
            .filter(col("disposition") == Disposition.ACCEPTED)
            .join(earliest, on=_IDENTITY_COLUMNS)
            .with_columns(
                arrived_at="known_at",
                known_at=pl.max_horizontal("known_at", "retracted_at"),
                disposition=pl.lit(Disposition.RETRACTED, pl.UInt8),
            )
            .filter(col("known_at") > step.after)
            .drop("retracted_at")
            .sort("record")
        )


def _select_retractions(records: pl.DataFrame) -> pl.DataFrame:
    """Return the accepted `records` that retract another record, that is, whose `retracts` is not null."""
    return records.filter(col("disposition") == Disposition.ACCEPTED, col("retracts").is_not_null())
