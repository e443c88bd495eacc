"""The `advise` command, which prints correction rates by waiting time."""

from typing import TYPE_CHECKING, Annotated

import polars as pl
import typer

from ...ledger.db.connect import DEFAULT_LEDGER
from ..json_output import print_json
from ..options import ContractOption, JsonOption, LedgerOption, PolicyOption, PolicyVersionOption
from ..rendering import format_count, print_line, print_table

if TYPE_CHECKING:
    from ...audit.advise import Advice, DelayDistribution, Recommendation, RecommendedWait

_SECONDS_BY_UNIT = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def show_advice(
    ledger: LedgerOption = DEFAULT_LEDGER,
    target: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Recommend the shortest wait with which this share of results is not corrected."
        ),
    ] = None,
    watermark_delay: Annotated[
        list[str] | None, typer.Option(metavar="DURATION", help="A value to evaluate. May be repeated.")
    ] = None,
    allowed_lateness: Annotated[
        list[str] | None, typer.Option(metavar="DURATION", help="A value to evaluate. May be repeated.")
    ] = None,
    policy: PolicyOption = None,
    version: PolicyVersionOption = None,
    contract: ContractOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate how often results would have been corrected.

    The rates are shown for a range of watermark_delay and allowed_lateness values.
    """
    from ...audit.advise import advise

    advice_list = advise(
        ledger,
        policy=policy,
        version=version,
        contract=contract,
        target=target,
        watermark_delays=watermark_delay or (),
        allowed_latenesses=allowed_lateness or (),
    )
    if as_json:
        print_json(advice_list)
        return
    for index, advice in enumerate(advice_list):
        if index:
            print_line()
        _print_advice(advice, target, include_all_delays=bool(watermark_delay))


def _format_wait(seconds: int) -> str:
    """Return `seconds` in the duration syntax of a policy, such as "1h 30m"."""
    components = []
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        count, seconds = divmod(seconds, unit_seconds)
        if count:
            components.append(f"{count}{unit}")
    return " ".join(components) or "0s"


def _format_delay(seconds: float) -> str:
    """Format `seconds`, which may be negative: as "250 ms" if it is under a minute, otherwise as "1h 30m"."""
    if abs(seconds) < 60:
        return f"{round(seconds * 1_000):,} ms"
    sign = "-" if seconds < 0 else ""
    return sign + _format_wait(round(abs(seconds)))


def _print_delay_distribution(delays: "DelayDistribution") -> None:
    """Print the event count, the percentiles and the maximum of `delays` on one line."""
    quantiles = {
        "median": delays.median,
        "90%": delays.p90,
        "99%": delays.p99,
        "99.9%": delays.p999,
        "longest": delays.longest,
    }
    summary = ", ".join(f"{name} {_format_delay(seconds)}" for name, seconds in quantiles.items())
    print_line(f"Delay from occurrence to observation, of {format_count(delays.events, 'event')}: {summary}.")


def _print_advice(advice: "Advice", target: float | None, include_all_delays: bool) -> None:
    """Print one contract's `advice`.

    The table of stable results covers only the policy's own `watermark_delay`, unless `include_all_delays` is set.
    """
    print_line(f"{advice.policy_id} v{advice.policy_version}, contract {advice.contract}", "bold")
    if advice.delays:
        _print_delay_distribution(advice.delays)
    if advice.unmeasured and not advice.delays:
        print_line(
            "Lateness was never measured: no event has an observation time, so every one looks punctual.", "yellow"
        )
        print_line("No wait can be recommended. Map `observed_at`, or read a topic, whose timestamps give it.")
        return
    if advice.unmeasured:
        unmeasured = format_count(advice.unmeasured, "more event")
        print_line(
            f"Lateness was not measured for {unmeasured}, so corrections may be more frequent than shown.", "yellow"
        )
    curve = advice.curve
    if not curve["first_scopes"].sum():
        print_line("No scope has had a result yet, so there is too little evidence to advise from.", "yellow")
        return
    _print_curve(advice, curve.unique("watermark_delay_s", maintain_order=True), "first", ["watermark_delay"])
    stable_curve = curve if include_all_delays else curve.filter(watermark_delay_s=advice.watermark_delay_s)
    _print_curve(advice, stable_curve, "stable", ["watermark_delay", "allowed_lateness"])
    print_line()
    if advice.recommendation:
        _print_recommendation(advice.recommendation, advice.watermark_delay_s)
    elif target is None:
        print_line("--target 0.999 recommends the shortest wait after which that share of results holds.")


def _print_curve(advice: "Advice", curve: pl.DataFrame, result_type: str, policy_keys: list[str]) -> None:
    """Print the corrections of `result_type` ("first" or "stable") in `curve`, by the values of `policy_keys`."""
    wait_columns = [f"{key}_s" for key in policy_keys]
    rows = []
    for row in curve.iter_rows(named=True):
        share = row[f"{result_type}_share"]
        is_configured = all(row[column] == getattr(advice, column) for column in wait_columns)
        rows.append(
            (
                *(_format_wait(row[column]) for column in wait_columns),
                row[f"{result_type}_scopes"],
                row[f"{result_type}_corrected"],
                None if share is None else f"{share:8.3%}",
                "this policy" if is_configured else "",
            )
        )
    print_line()
    print_table([*policy_keys, f"{result_type} results", "corrected later", "share", ""], rows)


def _format_corrections(wait: "RecommendedWait") -> str:
    """Return the correction count of `wait` as text, such as "2 of 100 scopes corrected later"."""
    return f"{wait.corrected:,} of {format_count(wait.scopes, 'scope')} corrected later"


def _print_recommendation(recommendation: "Recommendation", watermark_delay_seconds: int) -> None:
    """Print `recommendation`. Its `allowed_lateness` is relative to the policy's `watermark_delay_seconds`."""
    first, stable = recommendation.first, recommendation.stable
    allowed_lateness = _format_wait(max(0, stable.seconds - watermark_delay_seconds))
    print_line(f"For {recommendation.target * 100:.10g}% of results to hold:")
    print_line(f'  first results:  watermark_delay = "{_format_wait(first.seconds)}" ({_format_corrections(first)})')
    print_line(
        f'  stable results: allowed_lateness = "{allowed_lateness}" '
        f'after watermark_delay = "{_format_wait(watermark_delay_seconds)}" ({_format_corrections(stable)})'
    )
    if not recommendation.has_enough_evidence:
        min_scopes = format_count(recommendation.scopes_needed, "scope")
        print_line(
            f"That is too little evidence: this target takes {min_scopes}. Treat these waits as lower bounds.", "yellow"
        )
