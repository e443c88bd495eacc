"""The public `Ledger`, which reads a ledger as Polars frames, and its filter `Selection`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self
from urllib.parse import unquote

import polars as pl
from polars import col

from ..assessment.verdict import build_verdict_condition, has_verdict
from ..errors import UsageError
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger import schema, versions, views
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import History, list_histories
from ..ledger.state_backend import LedgerStateBackend
from ..timestamps import SECOND, from_datetime, to_datetime
from .finding_counts import count_findings
from .history_selection import get_latest_versions, get_shared_timezone, select_histories
from .recompute.explain import list_missing_items, list_scope_evidence
from .recompute.open_scopes_as_of import recompute_open_scopes
from .recompute.subject_evidence import list_subject_evidence
from .refused_records import iter_refused_records
from .scope_totals import COUNT_KEY, COUNT_MEASURES, ScopeSubset, count_scopes
from .sql import NO_FILTER, OrderClause, WhereClause, build_as_of_filter, build_in_filter, build_query
from .typed_frames import build_schema, cast_columns, fetch_typed_frame, iter_typed_frames
from .workers import list_workers

SCOPE_KEY_COLUMNS = {"_history": "r.history", "_window": "r.window_key"}
_OPEN_SCOPE_COLUMNS = views.OPEN_SCOPE_COLUMNS | SCOPE_KEY_COLUMNS
_POLICY_KEY = ("policy_id", "policy_version")
_COUNT_COLUMNS = {
    **{name: f"h.{name}" for name in _POLICY_KEY},
    **{name: f"r.{name}" for name in (*COUNT_KEY, *COUNT_MEASURES)},
}
_PUBLICATION_ORDER = OrderClause(("history", "known_at", "row"))
_SCOPE_ORDER = OrderClause(schema.SCOPE_KEY)
_REVISION_ORDER = OrderClause((*schema.SCOPE_KEY, "revision"))
_IS_INCOMPLETE = WhereClause(build_verdict_condition("incomplete", "r."))


@dataclass(frozen=True)
class Selection:
    """A filter on scopes. A field that is None matches everything."""

    policy: str | None = None
    version: int | None = None
    contract: str | None = None
    tenant: str | None = None
    environment: str | None = None
    group: str | None = None
    window: datetime | str | None = None
    """The window's start."""
    revision: int | None = None
    as_of: datetime | str | None = None
    """Only what was known at this time."""

    def matches_policy(self, policy: str, version: int) -> bool:
        """Returns whether this selection includes the policy id `policy` at `version`."""
        return self.policy in (None, policy) and self.version in (None, version)

    def matches_batches(self, window: int | None) -> bool:
        """Returns whether this selection can match a batch scope. `window` is `self.window` in microseconds, or None.

        A batch has no window, so a window filter excludes it. The exception is window 0 together with a group, which is
        how a batch's scope id is parsed.
        """
        return window is None or (window == 0 and self.group is not None)

    def list_scope_filters(self) -> list[str]:
        """Returns the names of those of the fields tenant, environment, group and window that are not None."""
        return [name for name in ("tenant", "environment", "group", "window") if getattr(self, name) is not None]

    @classmethod
    def from_assessment_id(cls, assessment_id: str) -> Self | None:
        """Returns the selection of the revision with `assessment_id`, or None if the id is malformed."""
        parts = assessment_id.split("/")
        try:
            policy, version, contract, tenant, environment, group, window, revision = map(unquote, parts)
            window_start = to_datetime(int(window) * SECOND)
            version_number, revision_number = int(version.removeprefix("v")), int(revision)
        except (ValueError, OverflowError):
            return None
        if not 0 <= revision_number < 2**31 or "\x00" in unquote(assessment_id):
            return None
        return cls(policy, version_number, contract, tenant, environment, group, window_start, revision_number)

    @classmethod
    def from_scope_id(cls, scope_id: str) -> Self | None:
        """Parses a scope or assessment id into a selection of that scope or revision. Returns None if malformed."""
        scope = cls.from_assessment_id(f"{scope_id}/1")
        return cls.from_assessment_id(scope_id) if scope is None else replace(scope, revision=None)


SELECT_ALL = Selection()


class Ledger:
    """A read-only connection to a ledger, to which a worker may be writing.

    Times in its frames are UTC. The columns `outcomes`, `stages`, `stats` and `records` are JSON text.
    """

    def __init__(self, location: LedgerLocation = DEFAULT_LEDGER) -> None:
        self.database = connect_to_ledger(location)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def histories(self, selection: Selection = SELECT_ALL) -> list[History]:
        """Returns the selected histories, in order of policy id and version."""
        return [
            history
            for history in list_histories(self.database)
            if selection.matches_policy(history.policy_id, history.policy_version)
        ]

    def require_histories(self, selection: Selection) -> list[History]:
        """Returns the selected histories. Raises `NotFoundError` if the policy, version or contract does not exist."""
        if (names := (selection.policy, selection.version, selection.contract)) != (None, None, None):
            select_histories(self.database, *names)
        return self.histories(selection)

    def workers(self, selection: Selection = SELECT_ALL) -> list[dict[str, Any]]:
        """Returns the last heartbeat of each live worker, with its `state`, `partitions` and `problems`."""
        return [
            worker
            for worker in list_workers(self.database)
            if selection.matches_policy(worker["policy_id"], worker["policy_version"])
        ]

    def get_timezone(self, selection: Selection = SELECT_ALL) -> str:
        """Returns the time zone for display: that of the selected policies, or UTC if they differ."""
        return get_shared_timezone(self.histories(selection)) or "UTC"

    def resolve_timestamp(self, selection: Selection, name: str) -> int | None:
        """Returns the timestamp field `name` ("window" or "as_of") of `selection` in microseconds, or None if unset.

        A value without a UTC offset is interpreted in the time zone of the selected policies.
        """
        if (value := getattr(selection, name)) is None:
            return None
        if isinstance(value, datetime) and value.tzinfo:
            return from_datetime(value)
        option_name = f"--{name.replace('_', '-')}"
        return parse_timestamp_argument(value, option_name, get_shared_timezone(self.histories(selection)))

    def is_as_of_past(self, selection: Selection) -> bool:
        """Whether the clock of a selected history has passed `selection.as_of`."""
        as_of = self.resolve_timestamp(selection, "as_of")
        return as_of is not None and any(history.clock > as_of for history in self.histories(selection))

    def list_other_versions(self, history: History, selection: Selection) -> tuple[int, ...]:
        """Returns the other version numbers of `history`'s policy, or an empty tuple if `selection` names a version."""
        all_versions = self.histories(Selection(history.policy_id)) if selection.version is None else []
        return tuple(other.policy_version for other in all_versions if other.history != history.history)

    def build_scope_filter(self, selection: Selection) -> WhereClause:
        """Returns the filter for `selection`'s contract, tenant, environment, group and window."""
        window = self.resolve_timestamp(selection, "window")
        where = WhereClause.from_optional(
            {
                "r.contract = ?": selection.contract,
                "r.tenant = ?": selection.tenant,
                "r.environment = ?": selection.environment,
                'r."group" = ?': selection.group,
                "r.window_key = ?": window,
            }
        )
        return where if selection.matches_batches(window) else where & WhereClause("c.is_windowed")

    def build_version_filter(self, selection: Selection, table: str) -> WhereClause:
        """Returns the filter that excludes the rows of `table` that another selected version replaces."""
        histories = self.histories(selection)
        if len(get_latest_versions(histories)) == len(histories):  # no policy has two selected versions
            return NO_FILTER
        return WhereClause(versions.build_current_row_condition(table, self.resolve_timestamp(selection, "as_of")))

    def _build_filter(self, selection: Selection) -> WhereClause:
        """Returns the filter for all fields of `selection`."""
        where = build_in_filter("r.history", (history.history for history in self.require_histories(selection)))
        where &= self.build_scope_filter(selection) & WhereClause.from_optional({"r.revision = ?": selection.revision})
        has_scope_key = selection.window is not None or selection.group is not None
        return where & build_as_of_filter(self.resolve_timestamp(selection, "as_of"), use_index=not has_scope_key)

    def _build_current_filter(self, selection: Selection) -> WhereClause:
        """Returns the filter for each scope's selected or else latest revision, under its current version."""
        where = self._build_filter(selection)
        if selection.revision is None:
            where &= WhereClause(views.build_latest_revision_condition(self.resolve_timestamp(selection, "as_of")))
        return where & self.build_version_filter(selection, "revisions")

    def _build_open_filter(self, selection: Selection) -> WhereClause:
        """Returns the filter for the selected open scopes, each under its current version."""
        return self._build_filter(selection) & self.build_version_filter(selection, "open_tallies")

    def _build_assessment_columns(self, selection: Selection) -> dict[str, str]:
        """Returns the SQL expression of each assessment column by name, as known at `selection.as_of`."""
        return views.build_assessment_columns(self.resolve_timestamp(selection, "as_of"))

    def _iter_frames(
        self, columns: dict[str, str], table: str, where: WhereClause, order: OrderClause, limit: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yields `columns` of up to `limit` rows of `table` that match `where`, in `order`, as typed frames."""
        sql = build_query(columns, table, where, order, limit)
        return iter_typed_frames(self.database, columns, sql, where.parameters)

    def _count_rows(self, table: str, where: WhereClause) -> int:
        ((row_count,),) = self.database.fetch_all(build_query({"scopes": "count(*)"}, table, where), where.parameters)
        return int(row_count)

    def iter_assessments(self, selection: Selection = SELECT_ALL, current: bool = False) -> Iterator[pl.DataFrame]:
        """Yields the selected revisions in frames of bounded size; with `current`, only each scope's latest."""
        where = self._build_current_filter(selection) if current else self._build_filter(selection)
        return self._iter_frames(self._build_assessment_columns(selection), "revisions", where, _PUBLICATION_ORDER)

    def assessments(self, selection: Selection = SELECT_ALL, current: bool = False) -> pl.DataFrame:
        """Returns every revision in the order of publication; or with `current`, only each scope's latest."""
        return pl.concat(self.iter_assessments(selection, current))

    def history(self, selection: Selection = SELECT_ALL, limit: int | None = None) -> pl.DataFrame:
        """Returns up to `limit` revisions, scope by scope, under the highest version that has assessed each scope."""
        where = self._build_filter(selection) & self.build_version_filter(selection, "revisions")
        columns = self._build_assessment_columns(selection)
        return pl.concat(self._iter_frames(columns, "revisions", where, _REVISION_ORDER, limit))

    def open_scopes(self, selection: Selection = SELECT_ALL, limit: int | None = None) -> pl.DataFrame:
        """Returns the running counts of up to `limit` scopes that have no assessment yet, or had none at `as_of`."""
        return self._read_open_scopes(selection, NO_FILTER, limit).drop(SCOPE_KEY_COLUMNS)

    def list_open_scopes(self, history: History, selection: Selection, limit: int) -> pl.DataFrame:
        """Returns the running counts of the first `limit` currently open scopes of `history` that match `selection`."""
        history_filter = build_in_filter("r.history", [history.history])
        return self._read_open_scopes(selection, history_filter, limit).drop(SCOPE_KEY_COLUMNS)

    def _read_open_scopes(self, selection: Selection, extra_filter: WhereClause, limit: int | None) -> pl.DataFrame:
        """Returns up to `limit` selected open scopes that match `extra_filter`, with the `SCOPE_KEY_COLUMNS`.

        If `selection.as_of` is in the past, the scopes are recomputed. A non-empty `extra_filter` is then not applied
        and neither is `limit`, so the caller must filter the result.
        """
        if self.is_as_of_past(selection):
            return self.recompute_open_scopes(selection, limit=None if extra_filter else limit)
        where = self._build_open_filter(selection) & extra_filter
        return pl.concat(self._iter_frames(_OPEN_SCOPE_COLUMNS, "open_tallies", where, _SCOPE_ORDER, limit))

    def recompute_open_scopes(self, selection: Selection, offset: int = 0, limit: int | None = None) -> pl.DataFrame:
        """Returns up to `limit` of the scopes that were open at `as_of`, from `offset` on, computed from evidence."""
        as_of = self.resolve_timestamp(selection, "as_of")
        assert as_of is not None
        fields = {name: getattr(selection, name) for name in ("contract", "tenant", "environment", "group")}
        fields["window"] = self.resolve_timestamp(selection, "window")
        key_filter = {name: value for name, value in fields.items() if value is not None}
        started = [history for history in self.require_histories(selection) if history.start <= as_of]
        # Of each policy, the highest of the versions whose clock was latest.
        started.sort(key=lambda history: (history.policy_id, history.get_clock_as_of(as_of)))
        frames = recompute_open_scopes(self.database, get_latest_versions(started), key_filter, as_of, offset, limit)
        empty = pl.DataFrame(schema=build_schema(_OPEN_SCOPE_COLUMNS))
        return cast_columns(pl.concat([empty, *(rows.select(empty.columns).cast(empty.schema) for rows in frames)]))

    def list_scopes(
        self, selection: Selection, extra_filter: WhereClause = NO_FILTER, limit: int | None = None
    ) -> pl.DataFrame:
        """Returns each scope's selected or else latest revision, and then the open scopes; up to `limit` of each."""
        where = self._build_current_filter(selection) & extra_filter
        columns = self._build_assessment_columns(selection) | SCOPE_KEY_COLUMNS
        assessed = pl.concat(self._iter_frames(columns, "revisions", where, _SCOPE_ORDER, limit))
        if selection.revision is not None or assessed.height == limit:
            return assessed
        return pl.concat([assessed, self._read_open_scopes(selection, extra_filter, limit)], how="diagonal")

    def count_assessed_scopes(self, selection: Selection, extra_filter: WhereClause = NO_FILTER) -> int:
        """Returns the number of selected scopes whose current revision matches `extra_filter`."""
        return self._count_rows("revisions", self._build_current_filter(selection) & extra_filter)

    def count_open_scopes(self, selection: Selection) -> int:
        """Returns the number of currently open scopes that match `selection`."""
        return self._count_rows("open_tallies", self._build_open_filter(selection))

    def scope_counts(self, selection: Selection = SELECT_ALL) -> pl.DataFrame:
        """Returns policy_id, policy_version, contract, status, verdict, scopes, expected, observed and missing.

        Unless `selection` names a version, each scope counts only under the version that is current for it.
        """
        if selection.list_scope_filters() or self.is_as_of_past(selection):
            scopes = self.list_scopes(replace(selection, revision=None))
            status = pl.when(col("is_stable")).then(pl.lit("stable")).otherwise("status")
            counts = count_scopes(scopes.with_columns(status=status), *_POLICY_KEY)
        else:
            frames = (self.count_history_scopes(history, selection) for history in self.require_histories(selection))
            counts = pl.concat([pl.DataFrame(schema=build_schema(_COUNT_COLUMNS)), *frames])
        return counts.sort(*_POLICY_KEY, *COUNT_KEY)

    def count_history_scopes(self, history: History, selection: Selection) -> pl.DataFrame:
        """Returns the scope counts of `history` by contract, status and verdict, with the columns of `scope_counts`.

        Only the `version` and `contract` fields of `selection` are used.
        """
        where = WhereClause("r.scopes > 0")
        where &= WhereClause.from_optional({"r.history = ?": history.history, "r.contract = ?": selection.contract})
        sql = build_query(_COUNT_COLUMNS, "scope_counts", where, OrderClause(COUNT_KEY))
        stored = fetch_typed_frame(self.database, _COUNT_COLUMNS, sql, where.parameters)
        if stored.is_empty() or not (other_versions := self.list_other_versions(history, selection)):
            return stored
        current = pl.concat(
            ScopeSubset(self.database, history, contract, other_versions=other_versions).count_current_scopes(rows)
            for (contract,), rows in stored.drop(_POLICY_KEY).group_by("contract")
        )
        current = current.with_columns(**{name: pl.lit(value) for name, value in history.policy_fields.items()})
        return current.select(stored.columns).cast(stored.schema).sort(COUNT_KEY)

    def iter_findings(self, selection: Selection = SELECT_ALL) -> Iterator[pl.DataFrame]:
        """Yields the selected findings in order of publication, in frames of bounded size."""
        where = self._build_filter(replace(selection, revision=None))
        return self._iter_frames(views.FINDING_COLUMNS, "finding_rows", where, _PUBLICATION_ORDER)

    def findings(self, selection: Selection = SELECT_ALL) -> pl.DataFrame:
        """Returns the selected findings in the order of publication."""
        return pl.concat(self.iter_findings(selection))

    def finding_counts(self, selection: Selection = SELECT_ALL) -> pl.DataFrame:
        """Returns policy_id, policy_version, kind, findings, count, and the `message` of one finding of each kind."""
        return count_findings(self.database, self._build_filter(replace(selection, revision=None)))

    def iter_refused(self, selection: Selection = SELECT_ALL) -> Iterator[pl.DataFrame]:
        """Yields the selected refused records in frames of bounded size. Raises `UsageError` for a scope filter."""
        unsupported = ([] if selection.contract is None else ["contract"]) + selection.list_scope_filters()
        if unsupported:
            raise UsageError(f"Refused records belong to no scope, and cannot be filtered by {', '.join(unsupported)}.")
        yield from iter_refused_records(self.database, self._build_filter(replace(selection, revision=None)))

    def refused(self, selection: Selection = SELECT_ALL) -> pl.DataFrame:
        """Returns each refused record's bytes, with its position and the reason."""
        return pl.concat(self.iter_refused(selection))

    def missing(self, selection: Selection = SELECT_ALL, limit: int | None = None) -> pl.DataFrame:
        """Returns the missing items of each selected scope: at the selected revision, else at its latest.

        A row is a `subject` with its `deadline`, a run of empty slots from `gap_start` to `gap_end`, a run of numbers
        from `first_number` to `last_number`, or a number of `unnamed` subjects of a batch that was declared by count.
        With `limit`, it may leave out the scopes that follow those of the first `limit` rows.
        """
        scope_limit = limit
        while True:
            scopes = self.list_scopes(selection, _IS_INCOMPLETE, scope_limit)
            if scopes.is_empty():
                self._require_match(selection)
            rows = list_missing_items(
                self.database, self.histories(selection), scopes.filter(has_verdict("incomplete"))
            )
            if not limit or not scope_limit or scopes.height < scope_limit or rows.height >= limit:
                return rows
            scope_limit *= 16  # an open scope gives no row until one of its missing items is due

    def explain(self, subject: str | None = None, selection: Selection = SELECT_ALL) -> pl.DataFrame:
        """Returns the records of `subject`, or of the selected scopes, as known at the selected revision."""
        histories, as_of = self.require_histories(selection), self.resolve_timestamp(selection, "as_of")
        selects_scopes = replace(selection, as_of=None) != Selection(selection.policy, selection.version)
        if selects_scopes:
            self._require_match(selection)
            at_revision = selection.revision is not None
            scopes = self.list_scopes(selection)
            return list_scope_evidence(self.database, histories, subject, scopes, as_of, at_revision)
        if subject is None:
            raise UsageError("Name a subject, or pick scopes with --group, --window or --contract.")
        return list_subject_evidence(self.database, histories, subject, as_of)

    def cursors(self, selection: Selection = SELECT_ALL) -> list[dict[str, Any]]:
        """Returns the read offset of each input file or partition of the selected histories.

        The offsets are those at the time of `selection.revision` if it is set, else at `selection.as_of`, else now.
        """
        offsets = []
        revisions = self.list_scopes(selection, limit=1) if selection.revision is not None else None
        for history in self.histories(selection):
            tick = history.get_clock_as_of(self.resolve_timestamp(selection, "as_of"))
            if revisions is not None:
                ticks = revisions.filter(col("_history") == history.history)["known_at"]
                if ticks.is_empty():
                    continue
                tick = from_datetime(ticks[0])
            offsets += LedgerStateBackend(self.database, history.history).get_source_offsets(tick // SECOND * SECOND)
        return offsets

    def _require_match(self, selection: Selection) -> None:
        """Raises `UsageError` if `selection` has a filter and matches no scope, as with a mistyped name."""
        if selection != SELECT_ALL and self.list_scopes(selection, limit=1).is_empty():
            fields = ", ".join(f"{name} {value}" for name, value in vars(selection).items() if value not in (None, ""))
            raise UsageError(f"No scope in {self.database.name} matches {fields}. `history` lists them.")
