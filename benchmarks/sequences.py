"""Frame counters and jittery senders, beside plain receipts. See docs/benchmark.md."""

from pathlib import Path

import numpy as np
import polars as pl

from .workloads import (
    DEVICE_COUNT,
    MINUTE_MS,
    START_MS,
    TELEMETRY_POLICY,
    encode_json_lines,
    format_padded_id,
    simulate_delivery,
)

JITTER_MS = 5_000
MODULUS = 2**16
RESTART_PROBABILITY = 0.02  # per device, which restarts at most once

SEQUENCE_POLICY = f"""\
[policy]
id = "sequence"
version = 1

[[contract]]
id = "frames"
kind = "sequence"
window = "15m"
modulus = {MODULUS}
allowed_lateness = "20m"
"""


def _generate_periodic_readings(count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return one reading per device and minute, at a phase per device, with the columns `device` and `minute`."""
    devices, number = min(DEVICE_COUNT, max(1, count // 60)), pl.col("number")
    readings = pl.select(number=pl.int_range(count)).with_columns(device=number % devices, minute=number // devices)
    offset = rng.integers(0, MINUTE_MS, devices)[readings["device"]] + rng.integers(-JITTER_MS, JITTER_MS, count)
    return readings.select(
        "device",
        "minute",
        id=format_padded_id("reading-", number, 9),
        source=pl.lit("metering-gateway"),
        type=pl.lit("VoltageReading"),
        subject=format_padded_id("device-", pl.col("device"), 6),
        unit=pl.lit("volt"),
        value=pl.Series(rng.normal(230, 3, count).round(2)),
        occurred=START_MS + pl.col("minute") * MINUTE_MS + pl.Series(offset),
    )


def _generate_sequences(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    """Return numbered readings. Counters start at random values, so some wrap; some also restart."""
    readings = _generate_periodic_readings(count, rng)
    device, minute = readings["device"].to_numpy(), readings["minute"].to_numpy()
    devices = device.max() + 1
    restarts = np.where(rng.random(devices) < RESTART_PROBABILITY, rng.integers(0, minute.max() + 1, devices), count)[
        device
    ]
    numbers = np.where(minute < restarts, rng.integers(0, MODULUS, devices)[device] + minute, minute - restarts)
    (directory / "policy.toml").write_text(SEQUENCE_POLICY)
    return encode_json_lines(
        simulate_delivery(readings.drop("device", "minute").with_columns(sequence=numbers % MODULUS), rng)
    )


def _generate_jittered_readings(count: int, rng: np.random.Generator, directory: Path) -> pl.DataFrame:
    readings = _generate_periodic_readings(count, rng)
    readings.filter(minute=0).select("subject").write_csv(directory / "roster.csv")
    (directory / "policy.toml").write_text(TELEMETRY_POLICY + f'jitter = "{JITTER_MS}ms"\n')
    return encode_json_lines(simulate_delivery(readings.drop("device", "minute"), rng))


GENERATORS = {"sequence": _generate_sequences, "jitter": _generate_jittered_readings}
