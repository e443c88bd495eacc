"""`advise`: estimates how often results would be corrected, for each `watermark_delay` and `allowed_lateness`.

The revisions are recomputed with both set to 0, so that every change is emitted. With a longer wait, a result is
corrected if and only if one of those changes comes after the result was due.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col

from ..columnar.frames import concat_frames, get_column_or_null
from ..columnar.scans import is_run_start
from ..core.contracts import build_contracts
from ..core.contracts.base import Contract
from ..core.records import Disposition
from ..core.scopes import filter_counted_records
from ..errors import UsageError
from ..ledger.db.connect import DEFAULT_LEDGER, LedgerLocation, connect_to_ledger
from ..ledger.history import History
from ..ledger.state_backend import LedgerStateBackend
from ..query.history_selection import get_latest_versions, select_histories
from ..timestamps import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND, ceil_to_tick, parse_duration
from .recompute_revisions import recompute_revisions

_DEFAULT_WAITS = "0s 1s 2s 3s 5s 10s 30s 1m 2m 5m 10m 20m 30m 1h 2h 6h 12h 1d 2d 7d 30d 90d 365d"
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}
_SIGNIFICANCE_LEVEL = 0.05
_ROUNDING_TOLERANCE = 1e-9
Duration = timedelta | str


@dataclass(frozen=True)
class DelayDistribution:
    """Summary statistics of the delay from `occurred_at` to `observed_at`, over a contract's accepted events.

    `events` is the number of events measured. The other fields are delays in seconds: the minimum (`shortest`), the
    maximum (`longest`), and the 50th, 90th, 99th and 99.9th percentiles, rounded to four significant digits.
    """

    events: int
    shortest: float
    median: float
    p90: float
    p99: float
    p999: float
    longest: float


@dataclass(frozen=True)
class RecommendedWait:
    """The shortest wait, in `seconds`, with which the target fraction of results would have needed no correction."""

    seconds: int
    scopes: int
    """The number of scopes that would have had the result by now."""
    corrected: int
    """The number of those scopes whose result would have been corrected."""


@dataclass(frozen=True)
class Recommendation:
    """The shortest waits with which at least the share `target` of results is never corrected."""

    target: float
    first: RecommendedWait
    """The `watermark_delay` with which the first result meets the target."""
    stable: RecommendedWait
    """The sum of `watermark_delay` and `allowed_lateness` with which the stable result does."""
    scopes_needed: int
    """The minimum sample size at which zero corrections show, with 95% confidence, that the target is met."""
    has_enough_evidence: bool


@dataclass(frozen=True)
class Advice:
    """The result of `advise` for one contract."""

    policy_id: str
    policy_version: int
    contract: str
    watermark_delay_s: int
    allowed_lateness_s: int
    delays: DelayDistribution | None
    """None if lateness was never measured."""
    unmeasured: int
    """The number of events without an observation time, which are treated as having no delay."""
    curve: pl.DataFrame
    """A row for each `watermark_delay_s` and `allowed_lateness_s`. Of the `first_scopes` that would have had a first
    result by now, `first_corrected` (a `first_share`) would have changed after it; likewise `stable_*`."""
    recommendation: Recommendation | None
    """None without a target, without measured lateness, or without any result."""


def advise(
    ledger: LedgerLocation = DEFAULT_LEDGER,
    *,
    policy: str | None = None,
    version: int | None = None,
    contract: str | None = None,
    target: float | None = None,
    watermark_delays: Sequence[Duration] = (),
    allowed_latenesses: Sequence[Duration] = (),
) -> list[Advice]:
    """Return an `Advice` for each contract of each policy's highest version. This reads all of their evidence.

    `policy`, `version` and `contract` restrict the selection. `target` is the share of results, in (0, 1), that should
    need no correction. `watermark_delays` and `allowed_latenesses` are the waits to evaluate; by default they range
    from 0 to the first that needs no correction, and include the policy's own.
    """
    if target is not None and not 0 < target < 1:
        raise UsageError(f"--target is a share above 0 and below 1, such as 0.999, not {target}.")
    delay_seconds = _parse_waits(watermark_delays, "--watermark-delay")
    lateness_seconds = _parse_waits(allowed_latenesses, "--allowed-lateness")
    advice_list = []
    with closing(connect_to_ledger(ledger)) as database, database.open_snapshot():
        for history in get_latest_versions(select_histories(database, policy, version, contract)):
            backend = LedgerStateBackend(database, history.history)
            advice_list += [
                _compute_advice(candidate, backend, history, target, delay_seconds, lateness_seconds)
                for contract_id, candidate in build_contracts(history.policy).items()
                if contract in (None, contract_id)
            ]
    return advice_list


def _parse_waits(waits: Sequence[Duration], option_name: str) -> list[int]:
    """Return the distinct `waits` in seconds, sorted. An error names `option_name`."""
    try:
        seconds = [parse_duration(wait) / SECOND if isinstance(wait, str) else wait.total_seconds() for wait in waits]
    except ValueError as error:
        raise UsageError(f"{option_name}: {error}.") from None
    for value in seconds:
        if value % 1 or value < 0:
            raise UsageError(f"{option_name} takes whole seconds, since results are due at ticks, and not {value}s.")
    return sorted({int(value) for value in seconds})


@dataclass(frozen=True)
class _WaitDistribution:
    """The required and the elapsed waits of a contract's scopes, for one result type (first or stable).

    A wait is the delay in seconds before a scope's result is emitted. Each array is sorted, with one item per scope.
    """

    required_waits: NDArray[np.int64]
    """The shortest wait that no correction follows."""
    elapsed_waits: NDArray[np.int64]
    """The longest wait with which the result would have been emitted by now."""

    def count_results(self, waits: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return, for each of `waits`, the number of emitted results and the number of corrected ones."""
        emitted_counts = len(self.elapsed_waits) - np.searchsorted(self.elapsed_waits, waits)
        corrected_counts = len(self.required_waits) - np.searchsorted(self.required_waits, waits, side="right")
        return emitted_counts, corrected_counts

    def find_shortest_wait(self, target: float) -> RecommendedWait:
        """Return the shortest wait with which at least the share `target` of results is never corrected."""
        waits = np.unique(np.append(self.required_waits, 0))
        emitted_counts, corrected_counts = self.count_results(waits)
        meets_target = emitted_counts - corrected_counts >= target * emitted_counts - _ROUNDING_TOLERANCE
        index = np.flatnonzero(meets_target)[0]
        return RecommendedWait(int(waits[index]), int(emitted_counts[index]), int(corrected_counts[index]))


def _compute_wait_distributions(
    contract: Contract[Any], backend: LedgerStateBackend, history: History
) -> dict[str, _WaitDistribution]:
    """Recompute the revisions of `contract` with zero waits, and return the "first" and "stable" distributions."""
    zero_wait_rules = {"watermark_delay": 0, "allowed_lateness": 0, "after_stable": "amend"}
    zero_wait_contract = type(contract)(contract.policy, contract.rules.model_copy(update=zero_wait_rules))
    clock = MAX_TIMESTAMP if history.sealed else history.clock
    next_change_tick = pl.when(col("scope") == col("scope").shift(-1)).then(col("tick").shift(-1))
    due_by_result_type = {"first": col("first_due"), "stable": ceil_to_tick(col("deadline"))}
    aggregations = {}
    for result_type, due in due_by_result_type.items():
        required_wait = (col("changed_at") - due).max().fill_null(0).clip(lower_bound=0)
        elapsed_wait = ((col("changed_at") - SECOND).fill_null(clock) - due).max()
        aggregations[f"{result_type}_required"] = required_wait // SECOND
        aggregations[f"{result_type}_elapsed"] = elapsed_wait // SECOND
    frames = [pl.DataFrame(schema=dict.fromkeys(aggregations, pl.Int64))]
    for revisions in recompute_revisions(zero_wait_contract, backend, history):
        changes = _filter_triggering_revisions(revisions).with_columns(changed_at=next_change_tick)
        frames.append(changes.group_by("scope").agg(**aggregations))
    scope_waits = concat_frames(frames)
    return {
        result_type: _WaitDistribution(
            required_waits=scope_waits[f"{result_type}_required"].drop_nulls().sort().to_numpy(),
            elapsed_waits=scope_waits[f"{result_type}_elapsed"].drop_nulls().sort().to_numpy(),
        )
        for result_type in due_by_result_type
    }


def _filter_triggering_revisions(revisions: pl.DataFrame) -> pl.DataFrame:
    """Return each scope's first revision, and its later `revisions` whose `trigger_hash` changed.

    Omits the changes that the end of the input caused, and the scopes whose window begins after that end.
    """
    input_end = get_column_or_null(revisions, "input_end", pl.Int64)
    begins_after_end = (col("window") > input_end).any().over("scope")
    return revisions.filter(
        is_run_start("scope") | (is_run_start("trigger_hash") & input_end.is_null()), ~begins_after_end
    )


def _compute_delay_distribution(
    contract: Contract[Any], backend: LedgerStateBackend
) -> tuple[DelayDistribution | None, int]:
    """Return the distribution of the measured delays, if there are any, and the number of unmeasured events."""
    histogram = pl.DataFrame()
    unmeasured_count = 0
    extremes: list[float] = []
    for _, evidence in backend.read_evidence(backend.list_steps_after(MIN_TIMESTAMP)):
        events = filter_counted_records(contract, evidence.filter(col("disposition") == Disposition.ACCEPTED))
        measured = events
        if "unmeasured" in events:
            measured = events.remove(get_column_or_null(events, "unmeasured", pl.Boolean))
        unmeasured_count += events.height - measured.height
        if measured.height:
            delays = measured.select(delay=(col("observed_at") - col("occurred_at")) / SECOND)
            extremes += delays.select(min=col("delay").min(), max=col("delay").max()).row(0)
            rounded_delays = delays.select(col("delay").round_sig_figs(4), events=pl.lit(1, pl.Int64))
            histogram = concat_frames([histogram, rounded_delays]).group_by("delay").sum()
    if not extremes:
        return None, unmeasured_count
    event_count = int(histogram["events"].sum())
    cumulative = histogram.sort("delay").with_columns(col("events").cum_sum())
    min_delay, max_delay = round(min(extremes), 6), round(max(extremes), 6)
    quantiles = {
        name: min(max_delay, cumulative.filter(col("events") >= share * event_count)["delay"][0])
        for name, share in _QUANTILES.items()
    }
    return DelayDistribution(event_count, min_delay, longest=max_delay, **quantiles), unmeasured_count


def _list_default_waits(first_results: _WaitDistribution, configured_seconds: int) -> list[int]:
    """Return `configured_seconds`, and the default waits up to the first that needs no correction, in seconds."""
    max_required_wait = int(first_results.required_waits.max(initial=0))
    candidates = [parse_duration(wait) // SECOND for wait in _DEFAULT_WAITS.split()]
    last_wait = min((wait for wait in candidates if wait >= max_required_wait), default=max_required_wait)
    return sorted({configured_seconds, last_wait, *(wait for wait in candidates if wait < last_wait)})


def _build_curve(
    distributions: dict[str, _WaitDistribution], delay_seconds: list[int], lateness_seconds: list[int]
) -> pl.DataFrame:
    """Return `Advice.curve`, with a row for each pair of `delay_seconds` and `lateness_seconds`."""
    curve = pl.DataFrame({"watermark_delay_s": delay_seconds}).join(
        pl.DataFrame({"allowed_lateness_s": lateness_seconds}), how="cross", maintain_order="left_right"
    )
    waits_by_result_type = {"first": curve["watermark_delay_s"], "stable": curve.sum_horizontal()}
    for result_type, waits in waits_by_result_type.items():
        result_counts = distributions[result_type].count_results(waits.to_numpy())
        emitted, corrected = (pl.Series(counts, dtype=pl.Int64) for counts in result_counts)
        columns = {"scopes": emitted, "corrected": corrected, "share": (corrected / emitted).fill_nan(None)}
        curve = curve.with_columns(column.alias(f"{result_type}_{name}") for name, column in columns.items())
    return curve


def _build_recommendation(distributions: dict[str, _WaitDistribution], target: float) -> Recommendation:
    """Return the shortest first and stable waits that meet `target`, and whether the sample size is sufficient."""
    first = distributions["first"].find_shortest_wait(target)
    stable = distributions["stable"].find_shortest_wait(target)
    min_scope_count = math.ceil(math.log(_SIGNIFICANCE_LEVEL) / math.log(target))
    has_enough_evidence = min(first.scopes, stable.scopes) >= min_scope_count
    return Recommendation(target, first, stable, min_scope_count, has_enough_evidence)


def _compute_advice(
    contract: Contract[Any],
    backend: LedgerStateBackend,
    history: History,
    target: float | None,
    delay_seconds: list[int],
    lateness_seconds: list[int],
) -> Advice:
    """Return the advice for `contract`. An empty `delay_seconds` or `lateness_seconds` selects the default waits."""
    distributions = _compute_wait_distributions(contract, backend, history)
    configured_delay = ceil_to_tick(contract.rules.watermark_delay) // SECOND
    configured_lateness = ceil_to_tick(contract.rules.allowed_lateness) // SECOND
    curve = _build_curve(
        distributions,
        delay_seconds or _list_default_waits(distributions["first"], configured_delay),
        lateness_seconds or _list_default_waits(distributions["first"], configured_lateness),
    )
    delays, unmeasured_count = _compute_delay_distribution(contract, backend)
    recommendation = None
    if target is not None and delays is not None and len(distributions["first"].elapsed_waits):
        recommendation = _build_recommendation(distributions, target)
    return Advice(
        policy_id=history.policy_id,
        policy_version=history.policy_version,
        contract=contract.rules.id,
        watermark_delay_s=configured_delay,
        allowed_lateness_s=configured_lateness,
        delays=delays,
        unmeasured=unmeasured_count,
        curve=curve,
        recommendation=recommendation,
    )
