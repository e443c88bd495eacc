"""Two more workloads: orders against their settlements, and shops that report every hour.

`python -m benchmarks.lifecycles` measures what a stream of single-use subjects leaves in memory.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from coverage_engine import load_policy, replay
from coverage_engine.core.assessor import Assessor
from coverage_engine.timestamps import DAY, MINUTE, format_timestamp

from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, measure_command, reset_ledger
from .workloads import (
    MINUTE_MS,
    START_MS,
    Workload,
    encode_json_lines,
    format_padded_id,
    generate_workload,
    simulate_delivery,
)

ORDER_INTERVAL_MS = 12
EVENTS_PER_ORDER = 2.1
SHOP_COUNT = 10_000
HOUR_MS = 60 * MINUTE_MS

LIFECYCLE_POLICY = """\
[policy]
id = "orders"
version = 1

[[contract]]
id = "settlement"
kind = "lifecycle"
starts = "OrderPlaced"
outcomes = { settled = "PaymentSettled", cancelled = "OrderCancelled" }
match = { value = "amount" }
window = "15m"
within = "10m"
allowed_lateness = "20m"
"""

ROSTER_POLICY = """\
[policy]
id = "shops"
version = 1

[[contract]]
id = "reports"
kind = "population"
expected = "roster.csv"
window = "1h"
due = "10m"
allowed_lateness = "20m"
outcomes = { reported = "SalesReported" }
"""


def _generate_orders(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    """Each order is a subject of its own, named at random as a UUID would be. One in ten is paid in two parts."""
    size, number = round(count / EVENTS_PER_ORDER), pl.col("number")
    orders = pl.select(number=pl.int_range(size)).with_columns(
        subject=format_padded_id("order-", pl.Series(rng.choice(10**12, size, replace=False)), 12),
        placed=START_MS + number * ORDER_INTERVAL_MS,
        cents=pl.Series(rng.integers(200, 50_000, size)),
        is_cancelled=pl.Series(rng.random(size) < 0.01),
    )
    first_part = pl.when(number % 10 == 0).then(pl.col("cents") // 3).otherwise(0)

    def build_events(
        rows: pl.DataFrame, prefix: str, type_: str, cents: pl.Expr | None, max_delay_ms: int
    ) -> pl.DataFrame:
        return rows.select(
            id=format_padded_id(prefix, number, 8),
            source=pl.lit("order-service"),
            type=pl.lit(type_),
            subject="subject",
            amount=pl.lit(None, pl.Float64) if cents is None else (cents / 100).round(2),
            occurred=pl.col("placed") + pl.Series(rng.integers(0, max_delay_ms, rows.height)),
        )

    paid, max_payment_delay_ms = orders.filter(~pl.col("is_cancelled")), 5 * MINUTE_MS
    sent = [
        build_events(orders, "placed-", "OrderPlaced", pl.col("cents"), 1),
        build_events(orders.filter("is_cancelled"), "cancelled-", "OrderCancelled", None, max_payment_delay_ms),
        build_events(paid.filter(first_part > 0), "part-", "PaymentSettled", first_part, max_payment_delay_ms),
        build_events(paid, "payment-", "PaymentSettled", pl.col("cents") - first_part, max_payment_delay_ms),
    ]
    (directory / "policy.toml").write_text(LIFECYCLE_POLICY)
    return encode_json_lines(simulate_delivery(pl.concat(sent), rng))


def _generate_shop_reports(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    shops, number = min(SHOP_COUNT, max(1, count // 24)), pl.col("number")
    reports = pl.select(number=pl.int_range(count)).select(
        id=format_padded_id("report-", number, 9),
        source=pl.lit("point-of-sale"),
        type=pl.lit("SalesReported"),
        subject=format_padded_id("shop-", number % shops, 6),
        currency=pl.lit("SEK"),
        total=pl.Series(rng.gamma(4, 900, count).round(2)),
        occurred=START_MS + number // shops * HOUR_MS + pl.Series(rng.integers(0, HOUR_MS, count)),
    )
    reports.head(shops).select("subject").write_csv(directory / "roster.csv")
    (directory / "policy.toml").write_text(ROSTER_POLICY)
    return encode_json_lines(simulate_delivery(reports, rng))


GENERATORS = {"lifecycle": _generate_orders, "roster": _generate_shop_reports}


def _count_cached_rows(workload: Workload, ledger: Path, until: int) -> list[int]:
    """Return the number of rows in memory after each step of a replay to `until`, and after one more idle step."""
    row_counts, last, process_step = [], {}, Assessor.process_step

    def record_row_count(assessor, step, records):
        output = process_step(assessor, step, records)
        row_counts.append(assessor.cached_row_count)
        last.update(assessor=assessor, step=step)
        return output

    with patch.object(Assessor, "process_step", record_row_count):
        replay(load_policy(workload.policy), [workload.events], ledger=ledger, until=format_timestamp(until))
        idle = replace(last["step"], after=until, until=until + MINUTE, committed=until)
        last["assessor"].process_step(idle, pl.DataFrame())
    return row_counts


def _measure_state(subjects: int, seed: int) -> None:
    workload = generate_workload("lifecycle", round(subjects * EVENTS_PER_ORDER), seed, WORK_DIRECTORY, GENERATORS)
    # An hour after the last order all are stable. Two days on, they are past the identity horizon too.
    stable_at = (START_MS + subjects * ORDER_INTERVAL_MS + HOUR_MS) // MINUTE_MS * MINUTE
    ledger, empty_input = reset_ledger("lifecycles.db"), WORK_DIRECTORY / "nothing.jsonl"
    running, restarted = (_count_cached_rows(workload, ledger, stable_at + days * DAY) for days in (0, 2))
    empty_input.write_text("")
    until = format_timestamp(stable_at + 3 * DAY)
    restart = measure_command(
        ENGINE_EXECUTABLE, "replay", workload.policy, empty_input, "--ledger", ledger, "--until", until
    )
    print(
        f"| {subjects:,} | {max(running):,} | {running[-1]:,} | {max(restarted):,} "
        f"| {restart.peak_megabytes:,.0f} MB, {restart.seconds:.1f} s |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="What single-use subjects leave in memory once they are stable.")
    parser.add_argument("--subjects", type=int, nargs="+", default=[1_000, 1_000_000])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| subjects | max rows in memory | once stable | after a restart | a restart, as a process |")
    print("| --- | --- | --- | --- | --- |")
    for size in options.subjects:
        _measure_state(size, options.seed)
