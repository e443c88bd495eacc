"""Granting and revoking waivers, whether or not a worker is running."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

import polars as pl
from polars import col

from ..errors import HistoryBusyError, UsageError
from ..formats.timestamp_parsing import parse_timestamp_argument
from ..ledger.db.base import Database
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import History, check_reassessment_finished
from ..ledger.state_backend import LedgerStateBackend
from ..ledger.waiver_store import WaiverRequest, WaiverStore
from ..names import normalize_name
from ..query.history_selection import select_histories, select_single_history
from ..query.waiver_corrections import count_waiver_corrections
from ..query.workers import list_workers
from ..sources.base import StepReader
from ..sources.ledger_reader import WaiverReader
from ..timestamps import cast_to_datetime, to_datetime
from .runner import run_reader

_MAX_SUBJECT_COUNT = 10_000
_MAX_TEXT_CHARACTERS = 1_000
_APPLY_TIMEOUT_SECONDS = 10.0  # for a running writer to apply a request
_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Waived:
    """The result of granting or revoking a waiver."""

    number: int
    """The waiver's number within its history."""
    policy_id: str
    policy_version: int
    known_at: datetime | None
    """The tick at which it was applied. None if the running writer's clock is stalled; it is applied later."""
    corrections: int
    """The number of revisions that it caused."""


def waive(
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    reason: str,
    author: str,
    subjects: Sequence[str] = (),
    start: datetime | str | None = None,
    until: datetime | str | None = None,
    policy: str | None = None,
    version: int | None = None,
    contract: str | None = None,
    tenant: str | None = None,
    environment: str | None = None,
    group: str | None = None,
) -> Waived:
    """Grants a waiver for `subjects`, or for all that is expected from `start` up to `until`, and applies it.

    What it covers counts as `waived` instead of `missing`, in later scopes too, until it is revoked. `policy`,
    `version` and `contract` select the contract; `tenant`, `environment` and `group` narrow the waiver.
    """
    if not subjects and (start is None or until is None):
        raise UsageError("A waiver names subjects, or a range of time with both ends.")
    if len(subjects) > _MAX_SUBJECT_COUNT:
        raise UsageError(f"A waiver names at most {_MAX_SUBJECT_COUNT:,} subjects.")
    _check_texts(
        reason=[reason], author=[author], subject=subjects, tenant=[tenant], environment=[environment], group=[group]
    )
    with closing(connect_to_ledger(ledger)) as database:
        history = _select_target_history(database, policy, version, contract)
        start_timestamp = parse_timestamp_argument(start, "--from", history.timezone)
        until_timestamp = parse_timestamp_argument(until, "--until", history.timezone)
        if start_timestamp is not None and until_timestamp is not None and start_timestamp >= until_timestamp:
            raise UsageError(f"The waiver's range of time ends before it begins: --until {until}, --from {start}.")
        distinct_subjects = list(dict.fromkeys(map(normalize_name, subjects))) or None
        group = group and normalize_name(group)
        contract = contract or _get_only_contract(history)
        request = WaiverRequest(
            contract, reason, author, distinct_subjects, tenant, environment, group, start_timestamp, until_timestamp
        )
        return _apply_request(ledger, database, history, request)


def revoke(
    ledger: LedgerLocation,
    number: int,
    *,
    reason: str,
    author: str,
    policy: str | None = None,
    version: int | None = None,
) -> Waived:
    """Revokes the waiver `number`. What it covered and is still unobserved is `missing` again."""
    _check_texts(reason=[reason], author=[author])
    with closing(connect_to_ledger(ledger)) as database:
        history = _select_target_history(database, policy, version)
        waivers = WaiverStore(database, history.history).list_requests().filter(col("revokes").is_null())
        contracts = dict(waivers["number", "contract"].rows())
        if number not in contracts:
            raise UsageError(f"The history {history.label} has no waiver {number}.")
        return _apply_request(
            ledger, database, history, WaiverRequest(contracts[number], reason, author, revokes=number)
        )


def list_waivers(database: Database, history: History) -> pl.DataFrame:
    """Returns a row for each waiver, with its revocation if any. `known_at` is null until it has been applied."""
    requests = WaiverStore(database, history.history).list_requests()
    revocations = requests.select(number="revokes", revoked_by="author", revoked_for="reason", revoked_at="known_at")
    grants = requests.filter(col("revokes").is_null()).rename({"low": "start", "high": "until"})
    return grants.join(revocations, on="number", how="left", maintain_order="left").select(
        col("number", "contract", "tenant", "environment", "group", "subjects"),
        cast_to_datetime(col("start", "until")),
        col("reason", "author"),
        cast_to_datetime(col("requested_at", "known_at", "revoked_at")),
        col("revoked_by", "revoked_for"),
    )


def _check_texts(**texts_by_name: Sequence[str | None]) -> None:
    """Raises `UsageError` for a text that is blank, too long, or cannot be stored. None is valid."""
    for name, texts in texts_by_name.items():
        for text in (text for text in texts if text is not None):
            if not text.strip() or len(text) > _MAX_TEXT_CHARACTERS or "\x00" in text or _has_surrogates(text):
                raise UsageError(f"A waiver's {name} is a text of 1 to {_MAX_TEXT_CHARACTERS:,} characters.")


def _has_surrogates(text: str) -> bool:
    return any("\ud800" <= character <= "\udfff" for character in text)


def _select_target_history(
    database: Database, policy: str | None, version: int | None, contract: str | None = None
) -> History:
    """Returns the history that matches `policy`, `version` and `contract`, preferring one with a running worker.

    Among several, the highest version is chosen. Idle versions come last because a waiver advances the clock, which
    would keep them from catching up.
    """
    highest = select_single_history(database, policy, version, contract)
    running_versions = {
        worker["policy_version"]
        for worker in list_workers(database)
        if worker["policy_id"] == highest.policy_id and worker["state"] in ("running", "retrying")
    }
    candidates = select_histories(database, highest.policy_id, version, contract)
    running = [history for history in candidates if history.policy_version in running_versions]
    return running[-1] if running else highest


def _get_only_contract(history: History) -> str:
    """Returns the id of the history's contract. Raises `UsageError` unless it has exactly one."""
    if len(names := list(history.contracts)) != 1:
        raise UsageError(f"Name one of the contracts of {history.label}: {', '.join(names) or 'it has none'}.")
    return names[0]


def _apply_request(ledger: LedgerLocation, database: Database, history: History, request: WaiverRequest) -> Waived:
    """Stores `request`, and waits until the running writer, or else a job of one tick, has applied it."""
    store, deadline = WaiverStore(database, history.history), time.monotonic() + _APPLY_TIMEOUT_SECONDS
    check_reassessment_finished(history, LedgerStateBackend(database, history.history).get_cursors())
    request_number = store.store_request(request)
    waiver_number = request.revokes or request_number
    while (applied := store.get_applied_requests().filter(number=request_number)).is_empty():
        if time.monotonic() > deadline:
            return Waived(waiver_number, history.policy_id, history.policy_version, known_at=None, corrections=0)
        try:
            run_reader(history.policy, ledger, _create_single_tick_reader)
        except HistoryBusyError:
            time.sleep(_POLL_INTERVAL_SECONDS)
    tick = applied["known_at"][0]
    correction_count = count_waiver_corrections(database, history, request.contract, tick)
    return Waived(waiver_number, history.policy_id, history.policy_version, to_datetime(tick), correction_count)


def _create_single_tick_reader(history: History | None, backend: LedgerStateBackend | None) -> StepReader:
    """Returns a reader that advances the clock by one tick, at which the pending requests become known."""
    assert history and backend
    check_reassessment_finished(history, backend.get_cursors())
    return WaiverReader(history, [None])
