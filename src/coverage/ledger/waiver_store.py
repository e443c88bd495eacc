"""Stores waivers. Any process may store a request; the history's writer applies it as a side input of its next step."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl
from polars import col

from ..clock import get_wall_clock
from ..columnar.frames import concat_frames
from ..core.waivers import WAIVER_REQUEST_SCHEMA
from ..errors import UsageError
from ..timestamps import MAX_TIMESTAMP
from .db.base import Database, build_placeholders, quote_identifiers
from .frame_codec import decode_frames
from .scope_keys import STORED_SCOPE_KEY, fetch_scopes
from .table_write import WAIVERS_ATTACHMENT
from .views import build_latest_revision_condition

_STORED_REQUEST_SCHEMA = WAIVER_REQUEST_SCHEMA | {"subjects": pl.String(), "requested_at": pl.Int64()}
_APPLIED_REQUEST_SCHEMA = WAIVER_REQUEST_SCHEMA | {"requested_at": pl.Int64(), "known_at": pl.Int64()}


@dataclass(frozen=True)
class WaiverRequest:
    """A request to waive or to revoke. The field names are columns of `waiver_requests`."""

    contract: str
    reason: str
    author: str
    subjects: list[str] | None = None
    tenant: str | None = None
    environment: str | None = None
    group: str | None = None
    low: int | None = None
    high: int | None = None
    """`low` and `high` bound the waived time range, in microseconds since the epoch."""
    revokes: int | None = None
    """The number of the waiver that this request revokes."""


class WaiverStore:
    """Stores and reads the waiver requests of one history. Implements the core's `WaiverBackend`."""

    def __init__(self, database: Database, history: int) -> None:
        self._database, self._history = database, history
        self._last_polled_number: int | None = None

    def store_request(self, request: WaiverRequest) -> int:
        """Stores `request` and returns its number. Raises `UsageError` if the waiver to revoke is already revoked."""
        with self._database.open_transaction():
            self._database.lock_ledger()  # so that requests are committed in the order of their numbers
            # Not only the table: a reassessed history has applied requests that are stored under another history.
            requests = self.list_requests()
            if request.revokes is not None and request.revokes in requests["revokes"]:
                raise UsageError(f"Waiver {request.revokes} is already revoked.")
            number = _get_last_number(requests) + 1
            row: dict[str, Any] = asdict(request) | {
                "history": self._history,
                "number": number,
                "requested_at": get_wall_clock(),
                "subjects": request.subjects and json.dumps(request.subjects),
            }
            sql = f"INSERT INTO waiver_requests ({quote_identifiers(row)}) VALUES ({build_placeholders(len(row))})"
            self._database.execute(sql, list(row.values()))
        return number

    def _read_requests(self, after_number: int) -> pl.DataFrame | None:
        """Returns the stored requests with a number above `after_number` in order, or None if there are none."""
        sql = f"""SELECT {quote_identifiers(_STORED_REQUEST_SCHEMA)} FROM waiver_requests
            WHERE history = ? AND "number" > ? ORDER BY 1"""
        rows = self._database.fetch_all(sql, (self._history, after_number))
        if not rows:
            return None
        subjects = col("subjects").str.json_decode(WAIVER_REQUEST_SCHEMA["subjects"])
        return pl.DataFrame(rows, _STORED_REQUEST_SCHEMA, orient="row").with_columns(subjects)

    def get_applied_requests(self, tick: int = MAX_TIMESTAMP) -> pl.DataFrame:
        """Returns the requests that the history had applied at `tick`, each with its `known_at`."""
        sql = "SELECT known_at, content FROM attachments WHERE history = ? AND kind = ? AND known_at <= ? ORDER BY 1"
        applied = (
            decode_frames(content).with_columns(known_at=pl.lit(known_at, pl.Int64))
            for known_at, content in self._database.fetch_all(sql, (self._history, WAIVERS_ATTACHMENT, tick))
        )
        return concat_frames([pl.DataFrame(schema=_APPLIED_REQUEST_SCHEMA), *applied])

    def list_requests(self) -> pl.DataFrame:
        """Returns all requests in order. `known_at` is null for those that are not applied yet."""
        applied = self.get_applied_requests()
        return concat_frames([applied, self._read_requests(_get_last_number(applied))])

    def poll_pending_requests(self) -> pl.DataFrame | None:
        """Returns the requests that are neither applied nor returned by an earlier call, or None if there are none."""
        if self._last_polled_number is None:
            self._last_polled_number = _get_last_number(self.get_applied_requests())
        pending = self._read_requests(self._last_polled_number)
        if pending is not None:
            self._last_polled_number = _get_last_number(pending)
        return pending

    def list_incomplete_scopes(self, contract: str, low: int, high: int, groups: list[str] | None) -> pl.DataFrame:
        """Returns the `SCOPE_COLUMNS` of the scopes of `contract` whose `expected` is null or exceeds `observed`.

        Only scopes whose window starts before `high` and whose deadline is at or after `low` (both in microseconds
        since the epoch) are returned. A non-empty `groups` restricts the result to those groups.
        """
        where = (
            "WHERE r.history = ? AND r.contract = ? AND r.window_key < ? AND r.deadline >= ? "
            "AND (r.expected IS NULL OR r.expected > r.observed)"
        )
        parameters = [self._history, contract, max(high, 1), low]
        if groups:
            group_predicate, group_parameter = self._database.build_in_predicate('r."group"', groups)
            where += f" AND {group_predicate}"
            parameters.append(group_parameter)
        select = f"SELECT {quote_identifiers(STORED_SCOPE_KEY)}"
        sql = f"""{select} FROM revisions r {where} AND {build_latest_revision_condition()}
            UNION ALL {select} FROM open_tallies r {where}"""
        return fetch_scopes(self._database, sql, parameters * 2)


def _get_last_number(requests: pl.DataFrame) -> int:
    """Returns the number of the last of the sorted `requests`, or 0 if there are none."""
    return int(requests["number"][-1]) if requests.height else 0
