"""The benchmark's inputs, generated from a seed: events and their policy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from coverage_engine import Ledger

START_MS = 1_767_225_600_000  # 2026-01-01T00:00:00Z
MINUTE_MS = 60_000
RESEND_PROBABILITY, LOSS_PROBABILITY, LATE_PROBABILITY = 0.01, 0.005, 0.02
BATCH_SIZE = 1_000
BATCH_INTERVAL_MS = 12_000
DEVICE_COUNT = 10_000

RECEIPTS_POLICY = """\
[policy]
id = "receipts"
version = 1

[[contract]]
id = "receipts"
kind = "population"
declared_by = "BatchDeclared"
group_by = "correlationId"
allowed_lateness = "20m"
stages = { generated = "DocumentGenerated" }
outcomes = { accepted = "ReceiptVerified", rejected = "ReceiptRejected" }
"""

TELEMETRY_POLICY = """\
[policy]
id = "telemetry"
version = 1

[[contract]]
id = "readings"
kind = "cadence"
expected = "roster.csv"
window = "15m"
every = "1m"
allowed_lateness = "20m"
values = ["value"]
"""


@dataclass(frozen=True)
class Workload:
    name: str
    policy: Path
    events: Path
    record_count: int


def format_padded_id(prefix: str, number: pl.Expr, width: int) -> pl.Expr:
    return pl.lit(prefix) + number.cast(pl.String).str.zfill(width)


def format_timestamps(milliseconds: pl.Expr) -> pl.Expr:
    return milliseconds.cast(pl.Datetime("ms")).dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")


def simulate_delivery(events: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Return `events` with an `observed` time in milliseconds. Some are dropped, some delayed and some duplicated."""
    count = events.height
    late_delay = (rng.random(count) < LATE_PROBABILITY) * rng.integers(MINUTE_MS, 18 * MINUTE_MS, count)
    delay = rng.integers(50, 2_000, count) + late_delay
    delivered = events.with_columns(observed=pl.col("occurred") + pl.Series(delay))
    delivered = delivered.filter(pl.Series(rng.random(count) >= LOSS_PROBABILITY))
    resent = delivered.filter(pl.Series(rng.random(delivered.height) < RESEND_PROBABILITY))
    resend_delay = pl.Series(rng.integers(1_000, MINUTE_MS, resent.height))
    return pl.concat([delivered, resent.with_columns(pl.col("observed") + resend_delay)])


def encode_json_lines(events: pl.DataFrame) -> pl.DataFrame:
    """Return the columns `observed` and `line`, which is the event as JSON."""
    record = pl.struct(
        pl.exclude("occurred", "observed"),
        occurredAt=format_timestamps(pl.col("occurred")),
        observedAt=format_timestamps(pl.col("observed")),
    )
    return events.select("observed", line=record.struct.json_encode())


def _generate_receipts(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    documents = pl.select(number=pl.int_range(count // 2)).with_columns(
        batch=pl.col("number") // BATCH_SIZE, subject=format_padded_id("doc-", pl.col("number"), 8)
    )
    declared_at = START_MS + pl.col("batch") * BATCH_INTERVAL_MS
    batch_name = format_padded_id("batch-", pl.col("batch"), 6)
    generation_time = declared_at + pl.Series(rng.integers(1_000, 4 * MINUTE_MS, documents.height))
    receipt_time = generation_time + pl.Series(rng.integers(1_000, 5 * MINUTE_MS, documents.height))
    is_rejected = pl.Series(rng.random(documents.height) < 0.01)
    receipt_type = pl.when(is_rejected).then(pl.lit("ReceiptRejected")).otherwise(pl.lit("ReceiptVerified"))

    def build_events(prefix: str, type_: pl.Expr, occurred: pl.Expr) -> pl.DataFrame:
        return documents.select(
            id=format_padded_id(prefix, pl.col("number"), 8),
            source=pl.lit("document-service"),
            type=type_,
            subject="subject",
            correlationId=batch_name,
            occurred=occurred,
        )

    sent = pl.concat(
        [
            build_events("generated-", pl.lit("DocumentGenerated"), generation_time),
            build_events("receipt-", receipt_type, receipt_time),
        ]
    )
    batches = documents.group_by("batch", maintain_order=True).agg(subjects="subject")
    declarations = batches.select(
        id=batch_name,
        source=pl.lit("document-service"),
        type=pl.lit("BatchDeclared"),
        correlationId=batch_name,
        deadline=format_timestamps(declared_at + 10 * MINUTE_MS),
        subjects="subjects",
        occurred=declared_at,
        observed=declared_at + 100,
    )
    (directory / "policy.toml").write_text(RECEIPTS_POLICY)
    return pl.concat([encode_json_lines(declarations), encode_json_lines(simulate_delivery(sent, rng))])


def _generate_telemetry(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    devices = min(DEVICE_COUNT, max(1, count // 60))
    number = pl.col("number")
    readings = pl.select(number=pl.int_range(count)).select(
        id=format_padded_id("reading-", number, 9),
        source=pl.lit("metering-gateway"),
        type=pl.lit("VoltageReading"),
        subject=format_padded_id("device-", number % devices, 6),
        unit=pl.lit("volt"),
        value=pl.Series(rng.normal(230, 3, count).round(2)),
        occurred=START_MS + number // devices * MINUTE_MS + pl.Series(rng.integers(0, 58_000, count)),
    )
    readings.head(devices).select("subject").write_csv(directory / "roster.csv")
    (directory / "policy.toml").write_text(TELEMETRY_POLICY)
    return encode_json_lines(simulate_delivery(readings, rng))


def check_missing_total(workload: Workload, generated_count: int, ledger: Path) -> int:
    """Return the total of `missing` in `ledger`, the sealed replay of a telemetry `workload`.

    Exits unless that is the number of the `generated_count` readings that the generator dropped.
    """
    delivered_count = pl.scan_ndjson(workload.events).select(pl.col("id").n_unique()).collect().item()
    device_count = pl.read_csv(workload.policy.parent / "roster.csv").height
    last_minute_shortfall = -generated_count % device_count  # expected, and never generated
    dropped_count = generated_count + last_minute_shortfall - delivered_count
    with Ledger(ledger) as reader:
        missing_count = reader.scope_counts()["missing"].sum()
    if missing_count != dropped_count:
        raise SystemExit(f"The engine reports {missing_count:,} missing, but the generator dropped {dropped_count:,}.")
    return missing_count


GENERATORS = {"receipts": _generate_receipts, "telemetry": _generate_telemetry}


def generate_workload(name: str, count: int, seed: int, root: Path, generators: dict = GENERATORS) -> Workload:
    """Write about `count` events of the workload `name` under `root`, unless they are already there."""
    directory = root / f"{name}-{count}-{seed}"
    events = directory / "events.jsonl"
    if not events.exists():
        directory.mkdir(parents=True, exist_ok=True)
        lines = generators[name](count, np.random.default_rng(seed), directory)
        partial_path = directory / "events.partial"
        lines.sort("observed", maintain_order=True).select("line").write_csv(
            partial_path, include_header=False, quote_style="never"
        )
        partial_path.rename(events)
    record_count = pl.scan_lines(events).select(pl.len()).collect().item()
    return Workload(name, directory / "policy.toml", events, record_count)
