"""The inputs of `shapes`, generated from a seed, each with the counts that a replay of it must end on."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import polars as pl
from polars import col

from .workloads import MINUTE_MS, START_MS, encode_json_lines, format_padded_id, format_timestamps, simulate_delivery

HOUR_MS, DAY_MS = 60 * MINUTE_MS, 24 * 60 * MINUTE_MS
_EARLY_START_MS = START_MS - 3 * 365 * DAY_MS  # so that three years end in the past
Random = np.random.Generator

_POLICY = '[policy]\nid = "shape"\nversion = 1\n'
_BATCH_CONTRACT = """[[contract]]\nid = "{id}"\nkind = "population"\n{declared}\ngroup_by = "correlationId"
allowed_lateness = "20m"\noutcomes = {{ accepted = "{type}" }}\n"""
_CADENCE_CONTRACT = """[[contract]]\nid = "{id}"\nkind = "cadence"\ntypes = "{type}"\nexpected = "{roster}"
window = "{window}m"\nevery = "{every}m"\nallowed_lateness = "20m"\nvalues = ["value"]\n"""


@dataclass(frozen=True)
class ExpectedTotals:
    """Sums over every scope's last revision."""

    scopes: int
    expected: int
    observed: int
    events: int


@dataclass(frozen=True)
class GeneratedInput:
    lines: pl.DataFrame
    """In order of observation."""
    expected_totals: ExpectedTotals


def _deliver_receipts(documents: pl.DataFrame, rng: Random) -> pl.DataFrame:
    """Return the delivered receipts of `documents`, which has the columns number, subject, group and occurred."""
    sent = documents.select(
        id=format_padded_id("receipt-", col("number"), 8),
        source=pl.lit("document-service"),
        type=pl.lit("ReceiptVerified"),
        subject="subject",
        correlationId="group",
        occurred="occurred",
    )
    return simulate_delivery(sent, rng)


def generate_one_batch(size: int, rng: Random, directory: Path) -> GeneratedInput:
    """Generate a batch of `size` documents, declared in a file. The receipts arrive within two hours, in any order."""
    documents = pl.select(number=pl.int_range(size)).with_columns(
        subject=format_padded_id("doc-", col("number"), 8),
        group=pl.lit("batch"),
        occurred=START_MS + pl.Series(rng.integers(0, 2 * HOUR_MS, size)),
    )
    deadline = pl.select(format_timestamps(pl.lit(START_MS + 2 * HOUR_MS))).item()
    documents.select("subject", "group", deadline=pl.lit(deadline)).write_csv(directory / "batch.csv")
    contract = _BATCH_CONTRACT.format(id="receipts", declared='expected = "batch.csv"', type="ReceiptVerified")
    (directory / "policy.toml").write_text(_POLICY + contract)
    delivered = _deliver_receipts(documents, rng)
    unique_count = delivered["id"].n_unique()
    return GeneratedInput(
        encode_json_lines(delivered.sort("observed")), ExpectedTotals(1, size, unique_count, unique_count)
    )


def generate_small_batches(count: int, rng: Random, directory: Path) -> GeneratedInput:
    """Generate `count` batches of three documents. A hundred are declared each second."""
    batch = col("number") // 3
    documents = pl.select(number=pl.int_range(3 * count)).with_columns(
        subject=format_padded_id("doc-", col("number"), 8),
        group=format_padded_id("batch-", batch, 7),
        occurred=START_MS + batch * 10 + pl.Series(rng.integers(1_000, 5 * MINUTE_MS, 3 * count)),
    )
    declared_at, name = START_MS + col("number") * 10, format_padded_id("batch-", col("number"), 7)
    declarations = pl.select(number=pl.int_range(count)).select(
        id=name,
        source=pl.lit("document-service"),
        type=pl.lit("BatchDeclared"),
        correlationId=name,
        deadline=format_timestamps(declared_at + 10 * MINUTE_MS),
        subjects=documents["subject"].reshape((count, 3)).arr.to_list(),
        occurred=declared_at,
        observed=declared_at + 100,
    )
    contract = _BATCH_CONTRACT.format(id="receipts", declared='declared_by = "BatchDeclared"', type="ReceiptVerified")
    (directory / "policy.toml").write_text(_POLICY + contract)
    delivered = _deliver_receipts(documents, rng)
    unique_count = delivered["id"].n_unique()
    return GeneratedInput(
        pl.concat([encode_json_lines(declarations), encode_json_lines(delivered)]).sort("observed"),
        ExpectedTotals(count, 3 * count, unique_count, unique_count),
    )


@dataclass(frozen=True)
class FleetGenerator:
    """Devices on a roster. Times are in minutes."""

    devices: int
    windows: int
    window: int = 15
    every: int = 1
    contracts: int = 1
    """Each has its own type of reading, and its own share of the devices."""
    late_fraction: float = 0
    """The fraction of readings that come one to three days late."""
    start: int = START_MS
    padding: int = 0
    """Bytes of text that no contract reads."""

    def generate_readings(self, numbers: range, rng: Random) -> pl.DataFrame:
        number, every, count = col("number"), self.every * MINUTE_MS, len(numbers)
        return pl.select(number=pl.int_range(numbers.start, numbers.stop)).select(
            id=format_padded_id("reading-", number, 9),
            source=pl.lit("metering-gateway"),
            type=format_padded_id("Reading", number % self.devices % self.contracts, 3),
            subject=format_padded_id("device-", number % self.devices, 7),
            unit=pl.lit("volt"),
            value=pl.Series(rng.normal(230, 3, count).round(2)),
            occurred=self.start + number // self.devices * every + pl.Series(rng.integers(0, every, count)),
        )

    def __call__(self, rng: Random, directory: Path) -> GeneratedInput:
        count = self.devices * self.windows * self.window // self.every
        sent = self.generate_readings(range(count), rng)
        if self.padding:
            texts = pl.Series([rng.bytes(self.padding // 2).hex() for _ in range(100)])
            sent = sent.with_columns(payload=texts.gather(rng.integers(0, 100, count)))
        self.write_policy(directory)
        delivered = simulate_delivery(sent, rng)
        is_late = rng.random(delivered.height) < self.late_fraction
        delivered = delivered.with_columns(
            col("observed") + is_late * rng.integers(DAY_MS, 3 * DAY_MS, delivered.height)
        )
        # A later observation would open one more window.
        delivered = delivered.filter(col("observed") < self.start + self.windows * self.window * MINUTE_MS).sort(
            "observed"
        )
        unique_count = delivered["id"].n_unique()
        return GeneratedInput(
            encode_json_lines(delivered), ExpectedTotals(self.devices * self.windows, count, unique_count, unique_count)
        )

    def write_policy(self, directory: Path, settings: str = "") -> None:
        contracts, devices = [], self.generate_readings(range(self.devices), np.random.default_rng(0))
        for (type_,), roster in devices.partition_by("type", as_dict=True).items():
            roster.select("subject").write_csv(directory / f"{type_}.csv")
            names = {"id": type_.lower(), "type": type_, "roster": f"{type_}.csv"}
            contracts.append(_CADENCE_CONTRACT.format(**names, window=self.window, every=self.every))
        (directory / "policy.toml").write_text(_POLICY + settings + "".join(contracts))


@dataclass(frozen=True)
class InputShape:
    generator: Callable[[Random, Path], GeneratedInput]
    file_count: int = 1
    is_reversed: bool = False
    start: int = START_MS

    def write_files(self, directory: Path, seed: int) -> ExpectedTotals:
        """Write policy.toml and events/*.jsonl in `directory`, unless they are there already."""
        if not (totals_path := directory / "truth.json").exists():
            (directory / "events").mkdir(parents=True, exist_ok=True)
            generated = self.generator(np.random.default_rng(seed), directory)
            lines = generated.lines.select("line").reverse() if self.is_reversed else generated.lines.select("line")
            boundaries = np.linspace(0, lines.height, self.file_count + 1, dtype=int)
            for number in range(self.file_count):
                part = lines[boundaries[number] : boundaries[number + 1]]
                part.write_csv(directory / "events" / f"{number:05}.jsonl", include_header=False, quote_style="never")
            totals_path.write_text(json.dumps(asdict(generated.expected_totals)))
        return ExpectedTotals(**json.loads(totals_path.read_text()))


def build_shapes(scale: float) -> dict[str, InputShape]:
    def scale_count(count: int) -> int:
        return max(1, round(count * scale))

    return {
        "one-batch": InputShape(lambda rng, directory: generate_one_batch(scale_count(5_000_000), rng, directory)),
        "small-batches": InputShape(
            lambda rng, directory: generate_small_batches(scale_count(1_000_000), rng, directory)
        ),
        "devices": InputShape(FleetGenerator(scale_count(1_000_000), windows=1, every=5)),
        "contracts": InputShape(FleetGenerator(10_000, windows=scale_count(10), contracts=200)),
        "days-late": InputShape(
            FleetGenerator(scale_count(1_500), windows=7 * 24, window=60, every=5, late_fraction=0.3)
        ),
        "large-records": InputShape(FleetGenerator(scale_count(1_000), windows=2, padding=20_000)),
        "one-sensor": InputShape(
            FleetGenerator(1, windows=scale_count(3 * 365 * 24), window=60, start=_EARLY_START_MS),
            start=_EARLY_START_MS,
        ),
        "small-files": InputShape(FleetGenerator(scale_count(10_000), windows=7), file_count=scale_count(10_000)),
        "reversed": InputShape(FleetGenerator(scale_count(10_000), windows=10), is_reversed=True),
    }
